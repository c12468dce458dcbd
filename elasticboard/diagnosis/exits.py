"""Some ranks have come to the end of the script, and others still need them."""

from collections.abc import Iterator, Mapping

from elasticboard.diagnosis.blame import detours, parting
from elasticboard.diagnosis.phrases import at, locations, sentence, subject
from elasticboard.diagnosis.scene import Scene
from elasticboard.diagnosis.waits import Waits
from elasticboard.events import Finding, Frame, user_frame
from elasticboard.events.text import format_ranks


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
    on_purpose = bool(place and (place.guard or "exit" in place.source))
    guarded = any(frame.guard for frame in first)
    ended = locations({rank: scene.exit_place(rank) for rank in left}, "ended here")
    stranded = locations({rank: user_frame(frames) for rank, frames in needing.items()})
    # Where most ranks have simply come to the end, the odd one is the rank that wants one more collective.
    if not on_purpose and (len(left) > len(rest) or (len(left) == len(rest) and guarded)):
        culprits, places = rest, stranded + ended
        summary = (
            f"{subject(rest, 'still communicates', 'still communicate')}{at(user_frame(first))} after "
            f"{format_ranks(left)} finished"
        )
    else:
        jumps = [] if on_purpose else detours(snapshots, left, ("break", "return"))
        culprits, places = left, ended + jumps + stranded
        summary = (
            f"{subject(left, 'exited')} without an error{at(place)} while {format_ranks(rest)} still needed "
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
