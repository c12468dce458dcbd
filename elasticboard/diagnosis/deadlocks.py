"""Ranks that wait for one another: in a cycle, over a group's members, or over a message's tag."""

from collections.abc import Iterator

from elasticboard.diagnosis.absences import timed_out
from elasticboard.diagnosis.blame import Blame, blame, checkpoint_differences, parting
from elasticboard.diagnosis.phrases import (
    CANNOT_TELL,
    ORDER_TRANSFERS,
    at,
    clauses,
    cycle_told,
    group_name,
    locations,
    sentence,
    sides_by,
    subject,
)
from elasticboard.diagnosis.scene import EVIDENCE_DUE, Scene
from elasticboard.diagnosis.waits import Point, Waits
from elasticboard.events import Finding, GroupCall, Severity, Snapshot
from elasticboard.events.text import format_ranks

LONGEST_TESTED = 16  # ranks of a cycle; in a longer one, no single rank is looked for


def _finding(
    scene: Scene,
    waits: Waits,
    kind: str,
    ranks: set[int],
    verdict: Blame,
    summary: str,
    severity: Severity = "error",
) -> Finding:
    where = {rank: waits.of[rank].where if rank in waits.of else scene.stuck[rank].where for rank in ranks}
    others = sorted(ranks - set(verdict.culprits))
    return Finding(
        kind=kind,
        severity=severity,
        culprits=verdict.culprits,
        waiting=others,
        locations=[
            *locations({rank: where[rank] for rank in verdict.culprits}),
            *verdict.origins,
            *locations({rank: where[rank] for rank in others}),
        ],
        summary=summary,
        evidence=verdict.evidence,
        advice=verdict.advice,
        time=min(map(scene.began, ranks)),
    )


def _all_heard(scene: Scene, waits: Waits, ranks: set[int]) -> bool:
    """A rank whose evidence is a moment late could change who is at fault."""
    awaited = {other for point in {waits.of[rank].point for rank in ranks} for other in point.awaits}
    settled = all(other in scene.stuck and scene.stuck[other].repeats for other in awaited)
    return settled or max(map(scene.idle, ranks)) >= EVIDENCE_DUE / 2


def disputed_groups(scene: Scene, waits: Waits) -> Iterator[Finding]:
    """Groups are named by counting calls, so one that a rank leaves out shifts all later names."""
    for point in waits.points:
        if point.op != "new_group":
            continue
        blocked = {rank for rank in point.arrived if waits.of[rank].blocked}
        if not blocked or not _all_heard(scene, waits, blocked):
            continue
        members = scene.unpack(scene.stuck[point.arrived[0]].group_calls[-1].members)
        named: dict[int, GroupCall] = {
            rank: call
            for rank, seen in scene.stuck.items()
            for call in seen.group_calls
            if call.name == point.group
        }
        disputed = {named[rank].members for rank in members if rank in named}
        calls = {rank: call for rank, call in named.items() if call.members in disputed}
        sides = sides_by(calls, lambda rank: calls[rank].members)  # noqa: B023
        if len(sides) < 2:
            continue
        counts = sides_by(calls, lambda rank: scene.stuck[rank].group_call_count - 1)
        verdict = blame(scene.stuck, list(sides.values()))
        views = [
            f"for {format_ranks(ranks)} it has "
            f"{format_ranks(scene.unpack(packed))}{at(calls[ranks[0]].where)}"
            for packed, ranks in sides.items()
        ]
        facts = [
            sentence(
                clauses(f"{subject(ranks, 'called')} new_group {count}×" for count, ranks in counts.items())
            )
        ]
        earlier = {rank: call.where for rank, call in calls.items() if call.done and call.member}
        yield _finding(
            scene,
            waits,
            "group_mismatch",
            set(calls),
            Blame(
                verdict.culprits,
                (facts if len(counts) > 1 else []) + verdict.evidence,
                "Every rank must call new_group for every group, in the same order and with the same list, "
                "also for groups that it is not in.",
                locations(earlier, f"created group {point.group} here"),
            ),
            f"Deadlock in new_group: the ranks disagree on group {point.group}: "
            f"{clauses(views)}.{verdict.headline}",
        )
        return


def _stray(scene: Scene, waits: Waits, ranks: set[int], cycle: list[int]) -> list[int]:
    """Ranks that follow one program cannot wait in a circle, so every cycle has the stray one."""
    if len(cycle) > LONGEST_TESTED:
        return []
    pivots = [rank for rank in cycle if not waits.cycle(ranks - {rank})]
    if len(pivots) == 1:
        return pivots
    if all(waits.of[rank].point.position for rank in cycle):
        return []
    # Of the two ends of a send or receive, it is the one that stands alone. A rank in its usual exchange
    # never does: its partner may just as well have left that out.
    usual = {rank for rank in ranks if _in_usual_exchange(scene.stuck[rank], waits.of[rank].point)}
    camps = list(sides_by(ranks, lambda rank: rank in usual or waits.of[rank].where).values())
    if len(camps) != 2 or len(camps[0]) != 1 or len(camps[1]) < 2:
        return []
    return [rank for rank in camps[0] if rank in pivots and rank not in usual]


def _in_usual_exchange(snapshot: Snapshot, point: Point) -> bool:
    counts = (max(item.sent, item.received) for item in snapshot.transfers if item.peer in point.missing)
    return point.op.startswith(("send", "recv")) and max(counts, default=0) > 1


def _has_helpers(snapshot: Snapshot) -> bool:
    """Another thread of the script may yet make the call that the others wait for."""
    return any(frame.user for stack in snapshot.stacks[1:] for frame in stack.frames)


def wait_cycles(scene: Scene, waits: Waits) -> Iterator[Finding]:
    """Each rank is blocked in an operation that another of them has yet to issue."""
    ranks, proven = waits.deadlocked, True
    # A GPU's queue, a wait on one of several operations, or a second thread makes it likely, not certain.
    if not ranks or any(_has_helpers(scene.stuck[rank]) for rank in waits.cycle(ranks)):
        if waits.roots:  # the wait for those may yet end
            return
        ranks = {
            rank for rank in waits.of if scene.stuck[rank].repeats and scene.idle(rank) >= EVIDENCE_DUE / 2
        }
        proven = False
    if not (cycle := waits.cycle(ranks)) or not _all_heard(scene, waits, ranks):
        return
    met = {waits.of[rank].point for rank in cycle}
    inner = {rank for point in met for rank in point.arrived}
    inner |= {rank for point in met for rank in point.awaits if rank in ranks}
    sides = sides_by(inner, lambda rank: waits.of[rank].point)
    verdict = blame(scene.stuck, list(sides.values()), _stray(scene, waits, ranks, cycle))
    parts = [
        f"{subject(side, 'is', 'are')} in {point.op}"
        + (f" of {group_name(point.group)}" if point.position or point.op == "new_group" else "")
        + at(waits.of[side[0]].where)
        for point, side in sorted(sides.items(), key=lambda item: item[1][0] not in verdict.culprits)
    ]
    involved = {rank: scene.stuck[rank] for rank in inner}
    if all(point.op.startswith(("send", "recv")) for point in sides):
        advice = ORDER_TRANSFERS
    elif any(point.op == "new_group" for point in sides):
        advice = "Every rank must call new_group for every group, at the same point of the program."
    else:
        advice = "Use the groups in the same order on every rank, and make sure that no rank skips a call."
    evidence = [
        cycle_told(cycle),
        *verdict.evidence,
        *checkpoint_differences(scene.round, involved),
        *parting(involved),
    ]
    finding = _finding(
        scene,
        waits,
        "wait_cycle",
        ranks | inner,
        Blame(verdict.culprits, evidence, verdict.advice or advice, verdict.origins),
        f"{'Deadlock' if proven else 'Likely deadlock'}: {clauses(parts)}.{verdict.headline}",
        "error" if proven else "warning",
    )
    yield finding if proven else timed_out(scene, finding, cycle, min(map(scene.idle, cycle)))


def mismatched_tags(scene: Scene, waits: Waits) -> Iterator[Finding]:
    """A blocking send and the receive that should take it carry different tags."""
    inside = {
        rank: last
        for rank, wait in waits.of.items()
        if wait.blocked
        and (last := scene.stuck[rank].transfer)
        and scene.stuck[rank].frames[0].function == last.op
    }
    for rank, send in inside.items():
        receive = inside.get(peer := scene.launcher_rank(send.peer))
        if (
            send.op != "send"
            or not receive
            or receive.op != "recv"
            or scene.launcher_rank(receive.peer) != rank
        ):
            continue
        if send.group == receive.group and send.tag != receive.tag and not waits.of[rank].point.missing:
            verdict = Blame(
                [],
                [CANNOT_TELL],
                "Give the send and its receive the same tag.",
            )
            summary = (
                f"Deadlock: rank {rank} sends with tag {send.tag}{at(waits.of[rank].where)}, "
                f"and rank {peer} receives with tag {receive.tag}{at(waits.of[peer].where)}."
            )
            yield _finding(scene, waits, "tag_mismatch", {rank, peer}, verdict, summary)
            return
