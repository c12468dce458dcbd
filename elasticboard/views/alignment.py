"""Lines up the ranks' recent collectives by process group and position, and finds where they part."""

from dataclasses import dataclass

from elasticboard.diagnosis.evidence.build import job_evidence, round_evidence
from elasticboard.diagnosis.evidence.mismatches import Mismatch, mismatches
from elasticboard.diagnosis.evidence.model import RoundEvidence
from elasticboard.events import Collective
from elasticboard.state import Job, Round

_Calls = dict[int, Collective]  # one rank's in one group, by position
_GroupKey = tuple[str, str, str]  # backend, name and members: a name alone may stand for several groups


@dataclass(frozen=True)
class Side:
    """Ranks whose records of a group agree."""

    ranks: list[int]
    calls: _Calls  # the lowest rank's
    reached: int  # the position of the latest collective that they have issued
    whole: bool  # False: their records were cut short, or say nothing of other groups


@dataclass(frozen=True)
class Alignment:
    backend: str
    group: str
    members: str  # see `pack_ranks`; empty where they are unknown
    sides: list[Side]  # the smallest first
    difference: int | None  # the first position at which the sides part

    @property
    def recorded(self) -> list[int]:
        return sorted({position for side in self.sides for position in side.calls})

    @property
    def pending(self) -> list[int]:
        return sorted({at for side in self.sides for at, call in side.calls.items() if call.pending})


def _sides(
    evidence: RoundEvidence, key: _GroupKey, calls: dict[int, _Calls], mismatch: Mismatch | None
) -> list[Side]:
    backend, group, members = key
    snapshots = evidence.round.snapshots
    party = {rank: index for index, ranks in enumerate(mismatch.sides) for rank in ranks} if mismatch else {}
    sides: dict[tuple[object, ...], Side] = {}
    for rank in sorted({*calls, *evidence.members(members)} & snapshots.keys()):
        own, seen = calls.get(rank, {}), snapshots[rank]
        reached = max(seen.positions.get(f"{backend}:{group}", 0), max(own, default=0))
        whole = seen.via not in ("cut-dump", "text")
        record = (reached, whole, party.get(rank), *((at, call.op, call.pending) for at, call in own.items()))
        sides.setdefault(record, Side([], own, reached, whole)).ranks.append(rank)
    return sorted(sides.values(), key=lambda side: (len(side.ranks), side.ranks[0]))


def _first_not_reached(sides: list[Side]) -> int | None:
    least = min((side.reached for side in sides if side.whole), default=None)
    if least is None:
        return None
    return min((position for side in sides for position in side.calls if position > least), default=None)


def _align(
    evidence: RoundEvidence, key: _GroupKey, calls: dict[int, _Calls], mismatch: Mismatch | None
) -> Alignment:
    round, sides = evidence.round, _sides(evidence, key, calls, mismatch)
    # Ranks that are moving are sampled at different positions, and that is no difference.
    stuck = round.open_stall or any(
        round.snapshots[rank].reason == "stall" for side in sides for rank in side.ranks
    )
    if mismatch:
        return Alignment(*key, sides, mismatch.first.position)
    return Alignment(*key, sides, _first_not_reached(sides) if stuck else None)


def _alignments(evidence: RoundEvidence) -> list[Alignment]:
    round = evidence.round

    def key_of(rank: int, call: Collective) -> _GroupKey:
        return call.backend, call.group, round.snapshots[rank].groups.get(call.group, "")

    groups: dict[_GroupKey, dict[int, _Calls]] = {}
    for rank, snapshot in round.snapshots.items():
        for call in snapshot.collectives:
            if call.position:
                groups.setdefault(key_of(rank, call), {}).setdefault(rank, {})[call.position] = call
    found = mismatches(evidence, round.snapshots, _aborted(round))
    disputed = {key_of(item.sides[0][0], item.first): item for item in found}
    aligned = (_align(evidence, key, calls, disputed.get(key)) for key, calls in groups.items())
    return sorted(
        aligned, key=lambda item: (item.difference is None, not item.pending, len(item.group), item.group)
    )


def _aborted(round: Round) -> bool:
    return any(end.signal == "SIGABRT" for end in round.exits.values())


def alignments(job: Job, round: Round) -> list[Alignment]:
    """Returns an alignment for each process group, those with a difference or a pending operation first."""
    key = f"alignments {bool(round.open_stall)} {_aborted(round)}"
    if key not in round.evidence_memo:
        round.evidence_memo[key] = _alignments(round_evidence(job_evidence(job, job.heard), round))
    found: list[Alignment] = round.evidence_memo[key]
    return found
