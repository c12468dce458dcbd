"""Waits that may yet end: for a rank that does not arrive, or a transport that does not deliver."""

from collections.abc import Iterator

from msgspec.structs import replace

from elasticboard.diagnosis.activity import Activity, activity
from elasticboard.diagnosis.phrases import (
    at,
    doings,
    group_name,
    locations,
    sentence,
    subject,
)
from elasticboard.diagnosis.scene import EVIDENCE_DUE, Scene
from elasticboard.diagnosis.waits import Waits, in_distributed
from elasticboard.events import Finding, Severity
from elasticboard.events.text import format_duration, format_ranks

WARN_AFTER = 2.0  # seconds of waiting, and at least two steps' worth
WARN_AFTER_AT_START = 6.0  # ranks do not start in step
WARN_AFTER_EXPECTED = 600.0  # even a compilation or a save is worth a look by then
TRANSPORT_AFTER = 5.0  # a large collective takes time
NO_PROGRESS_AFTER = 30.0


def _patience(scene: Scene) -> float:
    if not scene.round.warmed_up:
        return WARN_AFTER_AT_START
    return max(WARN_AFTER, 2 * max((pulse.step_time for pulse in scene.pulses.values()), default=0.0))


def timed_out(scene: Scene, finding: Finding, ranks: list[int], waited: float) -> Finding:
    """The one error that is policy."""
    still = min((scene.pulses[rank].still if rank in scene.pulses else 0.0 for rank in ranks), default=0.0)
    if min(waited, still) < scene.hang_timeout:
        return finding
    policy = (
        f"No change of stack and no I/O for {format_duration(still)}. That is past --hang-timeout "
        f"({scene.hang_timeout:g} s), so it counts as a hang by policy, not by proof."
    )
    return replace(finding, kind="hang_timeout", severity="error", evidence=[policy, *finding.evidence])


def missing_ranks(scene: Scene, waits: Waits) -> Iterator[Finding]:
    """Follows the waits back to the ranks that wait for nobody."""
    if not waits.roots:
        return
    roots = set(waits.roots)
    point = max(
        (point for point in waits.points if roots.intersection(point.awaits)),
        key=lambda point: len(point.arrived),
    )
    waited = max(map(scene.idle, point.arrived))
    known: dict[int, Activity] = {rank: doing for rank in waits.roots if (doing := activity(scene, rank))}
    unknown = sorted(roots - known.keys())
    # Ranks that only wait for a save must not be named along with one that is really stuck.
    named = {rank: doing for rank, doing in known.items() if not doing.expected} or known
    expected = bool(named) and all(doing.expected for doing in named.values())
    confirmed = any(scene.stuck[rank].repeats for rank in point.arrived)
    patience = WARN_AFTER if any(doing.plain for doing in named.values()) else _patience(scene)
    if any(rank not in scene.stuck and not doing.dead for rank, doing in named.items()):
        patience = max(patience, EVIDENCE_DUE / 2)
    if unknown:
        patience = max(patience, EVIDENCE_DUE if scene.round.warmed_up else NO_PROGRESS_AFTER)
    settled = all(
        scene.idle(rank) >= min(patience, WARN_AFTER) - 0.5 for rank in named if rank in scene.stuck
    )
    severity: Severity = "info"
    if any(doing.dead for doing in named.values()) and any(waits.of[rank].blocked for rank in point.arrived):
        severity, named = "error", {rank: doing for rank, doing in named.items() if doing.dead}
    elif confirmed and settled and waited >= (WARN_AFTER_EXPECTED if expected else patience):
        severity = "warning"
    parts = doings(named, lambda rank: (named[rank].doing, named[rank].where))
    first = named[min(named)] if named else None
    waiting = (
        f"{subject(point.arrived, 'has', 'have')} waited {format_duration(waited)} in "
        f"{point.op}{at(waits.of[point.arrived[0]].where)}"
    )
    evidence = [fact for doing in list(named.values())[:2] for fact in doing.evidence]
    if point.position:
        evidence.append(
            sentence(
                f"{subject(point.awaits, 'has', 'have')} not reached collective {point.position} of "
                f"{group_name(point.group)}"
            )
        )
    if behind := sorted(waits.of.keys() - set(point.arrived)):
        evidence.append(sentence(f"{subject(behind, 'waits', 'wait')} in other operations"))
    if unknown:
        evidence.append(f"There is no evidence from {format_ranks(unknown)}.")
    finding = Finding(
        kind="worker_exception" if severity == "error" else "missing_rank",
        severity=severity,
        culprits=sorted(named),
        waiting=sorted(waits.of),
        locations=[
            *locations({rank: doing.where for rank, doing in named.items()}),
            *(first.more if first else ()),
            *locations({rank: wait.where for rank, wait in waits.of.items()}, "waiting"),
        ],
        summary=sentence(f"{parts}; {waiting}" if parts else f"{waiting}; cannot tell yet for whom"),
        evidence=evidence,
        advice=first.advice
        if first
        else "Check that every node writes to the same log, and that its workers are Python.",
        time=min(map(scene.began, point.arrived)),
    )
    exempt = severity == "error" or unknown or any(doing.exempt for doing in named.values())
    yield finding if exempt else timed_out(scene, finding, sorted(named), waited)


def stalled_transport(scene: Scene, waits: Waits) -> Iterator[Finding]:
    """Everyone has arrived and nothing completes."""
    for point in waits.points:
        if point.awaits or not all(scene.stuck[rank].repeats for rank in point.arrived):
            continue
        waited = min(map(scene.idle, point.arrived))
        working = any(scene.stuck[rank].cpu > 0.2 and not _on_gpu(scene, rank) for rank in point.arrived)
        if waited < (NO_PROGRESS_AFTER if working else max(TRANSPORT_AFTER, _patience(scene))):
            continue
        place = at(waits.of[point.arrived[0]].where)
        advice = (
            "Suspect the network or a GPU, not a rank: check links, firewalls, "
            "GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME, and `dmesg`."
        )
        if point.op in ("broadcast", "reduce", "gather", "scatter"):
            advice = "Check that every rank passes the same `src` or `dst`. Else: " + advice
        if point.op == "init_process_group" and scene.job.mode == "watch" and scene.round.number > 1:
            advice = (
                "After a restart, torchrun's workers can read the last round's addresses from its store. "
                "Set TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1, or launch with `elasticboard run`."
            )
        summary = (
            f"Every rank has arrived in {point.op}{place}, "
            f"and it has not completed for {format_duration(waited)}."
        )
        if point.op.startswith(("send", "recv")):
            summary = sentence(
                f"{subject(point.arrived, 'has', 'have')} been in {point.op}{place} for "
                f"{format_duration(waited)}"
            )
        finding = Finding(
            kind="transport_stall",
            severity="warning",
            waiting=sorted(waits.of),
            locations=locations({rank: wait.where for rank, wait in waits.of.items()}, "waiting"),
            summary=summary,
            evidence=[
                f"No rank of {group_name(point.group)} is missing, "
                "and the calls agree as far as they are recorded."
            ],
            advice=advice,
            time=min(map(scene.began, point.arrived)),
        )
        yield timed_out(scene, finding, point.arrived, waited)
        return


def _on_gpu(scene: Scene, rank: int) -> bool:
    """There a spinning CPU is no sign of life."""
    return any(call.backend == "nccl" for call in scene.stuck[rank].collectives)


def no_progress(scene: Scene, waits: Waits) -> Iterator[Finding]:
    """All ranks stand still, and no recorded operation says why: a store, a CUDA graph, or a common lock."""
    live = [rank for rank in scene.round.workers if not scene.has_left(rank)]
    if waits.of or not live or any(rank not in scene.stuck for rank in live):
        return
    doing = {rank: found for rank in live if (found := activity(scene, rank))}
    blocked = [rank for rank in live if in_distributed(scene.stuck[rank]) and scene.stuck[rank].repeats]
    others = [rank for rank in live if rank not in blocked]
    waited = min(map(scene.idle, live))
    still = min(scene.pulses[rank].still if rank in scene.pulses else 0.0 for rank in live)
    if blocked:
        due = waited >= max(TRANSPORT_AFTER, _patience(scene))
    else:
        due = scene.round.warmed_up and still >= min(
            max(NO_PROGRESS_AFTER, _patience(scene)), scene.hang_timeout
        )
    if not due or any(doing[rank].expected for rank in others):
        return
    parts = doings(
        live,
        lambda rank: (
            "is inside torch.distributed" if rank in blocked else doing[rank].doing,
            scene.stuck[rank].where,
        ),
    )
    culprits = others if blocked else []
    finding = Finding(
        kind="no_progress",
        severity="warning",
        culprits=culprits,
        waiting=blocked,
        locations=[
            *locations({rank: scene.stuck[rank].where for rank in others}),
            *locations({rank: scene.stuck[rank].where for rank in blocked}, "waiting"),
        ],
        summary=f"No rank has made progress for {format_duration(waited)}: {parts}.",
        evidence=[
            "No recorded operation is pending, so the stacks are all the evidence."
            + ("" if culprits else " Cannot tell who is at fault.")
        ],
        advice=doing[others[0]].advice if others else "Compare the stacks with `elasticboard stacks`.",
        time=min(map(scene.began, live)),
    )
    yield (
        finding
        if any(item.exempt for item in doing.values())
        else timed_out(scene, finding, others or live, waited)
    )
