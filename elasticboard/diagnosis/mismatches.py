"""Ranks that disagree on what a group's next collective is."""

import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from elasticboard.diagnosis.blame import blame, checkpoint_differences, parting
from elasticboard.diagnosis.phrases import (
    at,
    clauses,
    group_name,
    locations,
    operation,
    sentence,
    sides_by,
    subject,
)
from elasticboard.diagnosis.scene import EVIDENCE_DUE, Scene
from elasticboard.diagnosis.waits import Waits
from elasticboard.events import Collective, Finding, Severity, Snapshot
from elasticboard.events.imports import UNNAMED
from elasticboard.events.text import plural

# Sizes may rightly differ in all_to_all, scatter, gather and sparse reductions.
_EQUAL_INPUTS = frozenset(
    ("all_reduce", "broadcast", "reduce", "all_gather", "_all_gather_base", "_reduce_scatter_base")
)
_signature = operator.attrgetter("op", "sizes", "dtypes", "root")
LATECOMERS = 3.0  # seconds to wait for the rest of a group, whose choice may decide who is at fault
_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "Long": "int64",
    "Int": "int32",
    "Byte": "uint8",
}


def _payload(call: Collective, aborted: bool = False) -> tuple[int, tuple[str, ...]] | None:
    return (
        (sum(map(math.prod, call.sizes)), call.dtypes)
        if call.op in _EQUAL_INPUTS or (aborted and call.op == "gather")
        else None
    )


def _tensor(call: Collective) -> str:
    if call.sizes and not call.dtypes:  # a watchdog tells only the count
        return plural(math.prod(call.sizes[0]), "element")
    dtype = _DTYPES.get(call.dtypes[0], call.dtypes[0].lower()) if call.dtypes else "nothing"
    return f"{dtype} {list(call.sizes[0])}" if call.sizes else dtype


@dataclass(frozen=True)
class Mismatch:
    calls: dict[int, Collective]
    members: list[int]
    sides: list[list[int]]

    @property
    def first(self) -> Collective:
        return self.calls[self.sides[0][0]]

    @property
    def of_operations(self) -> bool:
        return len({call.op for call in self.calls.values()}) > 1


def _disputed_groups(snapshots: Iterable[Snapshot]) -> set[str]:
    """A quick look that clears nearly every group of a large job."""
    disputed = set()
    first: dict[tuple[str, int], Collective] = {}
    for calls in {id(snapshot.collectives): snapshot.collectives for snapshot in snapshots}.values():
        for call in calls:
            other = first.setdefault((call.group, call.position), call)
            if other is not call and call.position and _signature(call) != _signature(other):
                disputed.add(call.group)
    return disputed


def mismatches(scene: Scene, snapshots: Mapping[int, Snapshot], aborted: bool = False) -> Iterator[Mismatch]:
    """The first one in each group; what follows it is its effect."""
    calls: dict[tuple[str, str, str, int], dict[int, Collective]] = {}
    disputed = _disputed_groups(snapshots.values())
    for rank, snapshot in snapshots.items() if disputed and scene.one_world else ():
        for call in snapshot.collectives:
            if call.group in disputed and call.position and call.group and call.op != UNNAMED:
                key = call.backend, call.group, snapshot.groups.get(call.group, ""), call.position
                calls.setdefault(key, {}).setdefault(rank, call)
    reported = set()
    for (backend, group, members, _), made in sorted(calls.items(), key=lambda item: item[0]):
        sides = sides_by(made, lambda rank: (made[rank].op, _payload(made[rank], aborted)))  # noqa: B023
        if len(sides) == 1:
            rooted = [rank for rank, call in made.items() if call.root is not None]
            sides = sides_by(rooted, lambda rank: (made[rank].op, (made[rank].root or 0, ())))  # noqa: B023
        if len(sides) > 1 and (backend, group, members) not in reported:
            reported.add((backend, group, members))
            yield Mismatch(made, scene.unpack(members), list(sides.values()))


def describe(
    scene: Scene, snapshots: Mapping[int, Snapshot], mismatch: Mismatch, lead: str, severity: Severity
) -> Finding:
    calls, first = mismatch.calls, mismatch.first
    involved = {rank: snapshots[rank] for rank in calls}
    where = {rank: call.where or snapshots[rank].where for rank, call in calls.items()}
    verdict = blame(involved, mismatch.sides)
    sides = sorted(mismatch.sides, key=lambda side: side[0] not in verdict.culprits)
    same_line = len(set(where.values())) == 1
    roots = not mismatch.of_operations and len({_payload(call, True) for call in calls.values()}) == 1
    if roots:
        parts = [
            f"{subject(side, 'takes', 'take')} the group's rank {calls[side[0]].root} as the root of "
            f"{operation(first)}{at(where[side[0]])}"
            for side in sides
        ]
        advice = "Pass the same `src` or `dst` on every rank."
    elif mismatch.of_operations or not same_line:
        verbs = ("is in", "are in") if any(call.pending for call in calls.values()) else ("called",)
        parts = [f"{subject(side, *verbs)} {operation(calls[side[0]])}{at(where[side[0]])}" for side in sides]
        advice = (
            "All ranks of a group must call the same collectives in the same order. "
            "Look for a branch or a loop count that differs between ranks."
        )
    else:
        parts = [f"{subject(side, 'passes', 'pass')} {_tensor(calls[side[0]])}" for side in sides]
        parts[-1] += f" to the same {operation(first)}{at(where[sides[0][0]])}"
        advice = (
            "Give the tensor the same shape and dtype on every rank, for example with an explicit `dtype=`."
        )
    evidence = [f"Collective {first.position} of {group_name(first.group)} differs between ranks."]
    if not (mismatch.of_operations or same_line or roots):
        evidence.append(
            sentence(
                clauses(f"{subject(side, 'passes', 'pass')} {_tensor(calls[side[0]])}" for side in sides)
            )
        )
    files = checkpoint_differences(scene.round, involved)
    if files and not verdict.headline:
        advice = (
            "If ranks decide by looking at the file system, let rank 0 look and broadcast the answer. "
            + advice
        )
    others = [rank for rank in calls if rank not in verdict.culprits]
    return Finding(
        kind="collective_mismatch",
        severity=severity,
        culprits=verdict.culprits,
        waiting=sorted(others),
        locations=[
            *locations({rank: where[rank] for rank in verdict.culprits}),
            *verdict.origins,
            *locations({rank: where[rank] for rank in others}),
        ],
        summary=f"{lead}: {clauses(parts)}.{verdict.headline}",
        evidence=evidence + verdict.evidence + files + parting(involved, first),
        advice=verdict.advice or advice,
        time=min(snapshot.time - snapshot.idle for snapshot in involved.values()),
    )


def deadlocked_by_mismatch(scene: Scene, waits: Waits) -> Iterator[Finding]:
    """Ranks are blocked in a group in which they have issued different operations at one position."""
    snapshots = {rank: scene.round.snapshots[rank] for rank in scene.left & scene.round.snapshots.keys()}
    snapshots |= scene.stuck
    held = {
        point.group for wait in waits.of.values() if wait.blocked for point in wait.points if point.position
    }
    members = {
        rank: seen for rank, seen in snapshots.items() if not seen.groups or not held.isdisjoint(seen.groups)
    }
    for mismatch in mismatches(scene, members):
        group, position = mismatch.first.group, mismatch.first.position
        blocked = [
            rank
            for rank in mismatch.calls
            if (wait := waits.of.get(rank))
            and wait.blocked
            and any(point.group == group and point.position >= position for point in wait.points)
        ]
        if not blocked:
            continue
        waited = max(map(scene.idle, blocked))
        unheard = any(rank not in snapshots for rank in mismatch.members)
        if len(mismatch.calls) >= len(mismatch.members) or waited >= (
            EVIDENCE_DUE if unheard else LATECOMERS
        ):
            yield describe(scene, snapshots, mismatch, "Deadlock", "error")


def silent_mismatch(scene: Scene) -> Iterator[Finding]:
    """gloo lets tensors of equal size and different dtype through. Only the last collectives are seen."""
    snapshots = scene.round.snapshots
    if snapshots and all(map(scene.has_left, snapshots)):
        for mismatch in mismatches(scene, snapshots):
            if len(mismatch.calls) >= len(mismatch.members):
                yield describe(
                    scene, snapshots, mismatch, "A collective completed with wrong data", "warning"
                )
