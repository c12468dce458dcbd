"""Which side of a disagreement left the common path, and where the ranks parted.

Neither "the minority" nor "the lowest counter" is always right, so direct evidence comes first. Where
nothing decides, nobody is named.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from elasticboard.diagnosis.effects import is_effect
from elasticboard.diagnosis.phrases import (
    CANNOT_TELL,
    at,
    clauses,
    group_name,
    locations,
    outvoted,
    sentence,
    sides_by,
    subject,
)
from elasticboard.events import Collective, Error, Location, Snapshot, user_frame
from elasticboard.events.text import format_ranks, plural
from elasticboard.state import Round

EXITS = ("exit", "Exit", "quit")
_CONTROL_FLOW = ("StopIteration", "GeneratorExit")


@dataclass(frozen=True)
class Blame:
    culprits: list[int]
    evidence: list[str]
    advice: str = ""
    origins: list[Location] = field(default_factory=list)
    headline: str = ""  # belongs in the summary


def hidden_error(snapshot: Snapshot) -> Error | None:
    error = snapshot.error
    return error if error and error.type not in _CONTROL_FLOW and not is_effect(error) else None


def detours(snapshots: Mapping[int, Snapshot], ranks: list[int], words: tuple[str, ...]) -> list[Location]:
    """The statements by which these ranks may have left the training loop. No trace shows which one did."""
    jumps = snapshots[ranks[0]].jumps if ranks[0] in snapshots else ()
    note = "read from the source: a way out of the training step"
    return [
        place
        for jump in jumps
        if any(word in jump.source for word in words)
        for place in locations(dict.fromkeys(ranks, jump), note)
    ][:2]


def _unwinding(snapshots: Mapping[int, Snapshot]) -> Blame | None:
    errors = {rank: error for rank, snapshot in snapshots.items() if (error := hidden_error(snapshot))}
    if not 0 < len(errors) < len(snapshots):
        return None
    first = errors[min(errors)]
    return Blame(
        sorted(errors),
        [],
        "Fix that exception. Then take the collective out of the `finally` or `except` block: "
        "one rank alone gets there.",
        locations({rank: user_frame(error.frames) for rank, error in errors.items()}, f"raised {first.type}"),
        " "
        + sentence(
            f"{subject(errors, 'raised')} {first.type}{at(user_frame(first.frames))}, "
            f"which has not been printed: {first.gist}".removesuffix(": ")
        ),
    )


def _in_backward(snapshot: Snapshot) -> bool:
    return any(frame.function == "backward" for frame in snapshot.frames)


def _skipped_backward(snapshots: Mapping[int, Snapshot], camps: list[list[int]]) -> Blame | None:
    """With equally many reductions behind them, a rank that has run more forward passes has dropped one."""
    if not any(map(_in_backward, snapshots.values())) or len({item.step for item in snapshots.values()}) > 1:
        return None
    sides = sides_by(snapshots, lambda rank: snapshots[rank].forwards - _in_backward(snapshots[rank]))
    if len(sides) < 2 or min(sides) <= 0:
        return None
    culprits = sorted(rank for count, ranks in sides.items() if count > min(sides) for rank in ranks)
    # A rank whose companions have dropped none made a harmless forward pass at some time.
    if culprits not in camps or any(_in_backward(snapshots[rank]) for rank in culprits):
        return None
    return Blame(
        culprits,
        [
            sentence(
                f"{subject(culprits, 'ran')} {max(sides)} forward passes but backward for only {min(sides)}"
            )
        ],
        "Every rank must call backward() equally often. "
        "Look for a `continue` or `except` that only some ranks take.",
        detours(snapshots, culprits, ("continue",)),
    )


def _guarded(snapshots: Mapping[int, Snapshot], sides: list[list[int]]) -> tuple[list[int], str] | None:
    """The one side that is inside a branch that depends on the rank."""
    guards = [{frame.guard for frame in snapshots[side[0]].frames if frame.guard} for side in sides]
    shared = set.intersection(*guards)
    inside = [(side, min(own - shared)) for side, own in zip(sides, guards, strict=True) if own - shared]
    return inside[0] if len(inside) == 1 else None


def blame(
    snapshots: Mapping[int, Snapshot], sides: list[list[int]], suspects: list[int] | None = None
) -> Blame:
    """`suspects` replaces the minority, where the shape of the waits says more than numbers do."""
    sides = sorted(sides, key=len)
    involved = {rank: snapshots[rank] for side in sides for rank in side}
    if direct := _unwinding(involved) or _skipped_backward(involved, sides):
        return direct
    if suspects is None:
        suspects = outvoted(sides)
    guarded = _guarded(involved, sides) if len(sides) > 1 else None
    facts = [sentence(f"{subject(guarded[0], 'is', 'are')} inside `if {guarded[1]}`")] if guarded else []
    advice = "Every rank of a group must make the call. Move it out of that branch." if guarded else ""
    if not suspects and guarded and len(guarded[0]) == len(sides[0]):
        suspects = guarded[0]
    if not suspects:
        facts.append(CANNOT_TELL)
    return Blame(suspects, facts, advice)


def parting(snapshots: Mapping[int, Snapshot], before: Collective | None = None) -> list[str]:
    """What step counts and recent calls show of where the ranks' paths split."""
    facts = []
    steps = sides_by(snapshots, lambda rank: snapshots[rank].step)
    if len(steps) > 1:
        facts.append(
            sentence(
                clauses(
                    f"{subject(ranks, 'made')} {plural(count, 'optimizer step')}"
                    for count, ranks in steps.items()
                )
            )
        )
    calls: dict[tuple[str, str, int], dict[int, Collective]] = {}
    for rank, snapshot in snapshots.items():
        for call in snapshot.collectives:
            if call.position and not call.pending:
                calls.setdefault((call.backend, call.group, call.position), {})[rank] = call
    for (_, group, position), made in calls.items():
        if before and group == before.group and position >= before.position:
            continue
        places = sides_by(made, lambda rank: at(made[rank].where))  # noqa: B023
        if len(places) > 1:
            sides = clauses(f"{format_ranks(ranks)}{place}" for place, ranks in places.items())
            facts.append(
                f"Collective {position} of {group_name(group)} already came from different lines: {sides}."
            )
            break
    return facts


def checkpoint_differences(round: Round, snapshots: Mapping[int, Snapshot]) -> list[str]:
    """What each rank last did with a checkpoint, at this step or at its start, if that is not the same."""
    latest = dict.fromkeys(snapshots, "")
    for (rank, _), item in sorted(round.checkpoints.items()):
        if rank in snapshots and item.path and item.began.step in (0, snapshots[rank].step):
            verb = {"ok": "saved" if item.is_save else "loaded"}.get(
                item.outcome, f"began to {item.began.op}"
            )
            latest[rank] = f"{verb} {item.path}"
    sides = sides_by(latest, latest.__getitem__)
    if len(sides) < 2:
        return []
    return [
        sentence(
            clauses(f"{format_ranks(ranks)} {did or 'touched no checkpoint'}" for did, ranks in sides.items())
        )
    ]
