"""Some ranks have come to the end of the script, and others still need them."""

import re
from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from elasticboard.diagnosis.blame import EXITS, detours, parting
from elasticboard.diagnosis.effects import is_effect
from elasticboard.diagnosis.phrases import at, locations, sentence, subject
from elasticboard.diagnosis.scene import Scene
from elasticboard.diagnosis.waits import Waits
from elasticboard.events import Error, Finding, Frame, Severity, user_frame
from elasticboard.events.text import format_ranks

_LITERAL_EXIT = re.compile(r"exit\((\d*|f?[\"'].*)\)")  # not `sys.exit(main())`, which every rank reaches


def _caught(scene: Scene, ranks: Iterable[int]) -> dict[int, tuple[Error, float]]:
    last = (scene.round.snapshots[rank] for rank in ranks if rank in scene.round.snapshots)
    return {
        item.rank: (item.printed, item.time) for item in last if item.printed and not is_effect(item.printed)
    }


def _swallowed(caught: dict[int, tuple[Error, float]], severity: Severity) -> Finding:
    error, time = caught[min(caught)]
    return Finding(
        kind="worker_exception",
        severity=severity,
        culprits=sorted(caught),
        locations=locations({rank: user_frame(own.frames) for rank, (own, _) in caught.items()}),
        summary=sentence(
            f"{subject(caught, 'caught')} {error.type}{at(user_frame(error.frames))} and exited: {error.gist}"
        ),
        evidence=["The exception was printed, no step followed, and the other ranks were not done."],
        advice=(
            "Fix that line, and raise the exception again after logging it, "
            "so that the job fails or restarts."
        ),
        time=time,
    )


def swallowed_failure(scene: Scene) -> Iterator[Finding]:
    """Every rank caught its error, so the job looks like a success."""
    cut_off = any(item.printed and is_effect(item.printed) for item in scene.round.snapshots.values())
    if cut_off and (caught := _caught(scene, filter(scene.has_left, scene.round.snapshots))):
        yield _swallowed(caught, "warning")


def uneven_end(scene: Scene, needing: Mapping[int, tuple[Frame, ...]]) -> Finding | None:
    """`needing` has the stacks of the ranks that wait, or that failed for want of a peer."""
    snapshots, ranks = scene.round.snapshots, sorted(scene.round.workers)
    left = [
        rank
        for rank in ranks
        if rank not in needing and (scene.has_left(rank) or (rank in snapshots and snapshots[rank].left_at))
    ]
    if not left:
        return None
    rest = sorted(set(ranks) - set(left))
    place, first = scene.exit_place(left[0]), needing[min(needing)]
    caught = _caught(scene, left)
    literal = bool(place and _LITERAL_EXIT.search(place.source)) and not any(
        snapshots[rank].left_at for rank in left if rank in snapshots
    )
    on_purpose = literal or bool(place and place.guard)
    guarded = any(frame.guard for frame in first)
    ended = locations({rank: scene.exit_place(rank) for rank in left}, "ended here")
    stranded = locations({rank: user_frame(frames) for rank, frames in needing.items()})
    if caught:
        return replace(_swallowed(caught, "error"), waiting=rest)
    # Where most ranks have simply come to the end, the odd one is the rank that wants one more collective.
    if not on_purpose and (len(left) > len(rest) or (len(left) == len(rest) and guarded)):
        culprits, places = rest, stranded + ended
        summary = (
            f"{subject(rest, 'still communicates', 'still communicate')}{at(user_frame(first))} "
            f"after {format_ranks(left)} finished"
        )
    else:
        jumps = [] if literal else detours(snapshots, left, ("break", "return", *EXITS))
        culprits, places = left, ended + jumps + stranded
        summary = (
            f"{subject(left, 'exited')} early{at(place)}, while {format_ranks(rest)} still needed "
            f"{'it' if len(left) == 1 else 'them'}"
        )
    return Finding(
        kind="rank_exited",
        severity="error",
        culprits=culprits,
        waiting=[rank for rank in rest if rank not in culprits],
        locations=places,
        summary=sentence(summary),
        evidence=([f"That line is inside `if {place.guard}`."] if place and place.guard else [])
        + parting(snapshots),
        advice="Ranks must finish together: broadcast the decision to stop, or use Join for uneven inputs.",
        time=min(
            (snapshots[rank].time for rank in left if rank in snapshots), default=scene.round.last_progress
        ),
    )


def waiting_for_the_departed(scene: Scene, waits: Waits) -> Iterator[Finding]:
    """NCCL, and a group that is still forming, do not notice that a peer has gone."""
    departed = {rank for rank in waits.roots if scene.has_left(rank)}
    hopeless = any(
        waits.of[rank].blocked
        for point in waits.points
        if departed.intersection(point.awaits)
        for rank in point.arrived
    )
    if hopeless and (finding := uneven_end(scene, {rank: scene.stuck[rank].frames for rank in waits.of})):
        yield finding
