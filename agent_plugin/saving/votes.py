"""Defines what ranks and nodes answer at each stage of a save, and combines their answers."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

MAX_FILES = 64  # that are remembered of a save


class Vote(Struct, frozen=True, omit_defaults=True):
    """The answer of one rank, of one node, or of all."""

    trouble: str = ""  # a clause on why the save cannot go on
    broken: bool = False  # the trouble is that a worker or a node is gone
    stuck: bool = False  # a rank has not returned from the save function
    overdue: bool = False  # the trouble is that it has outlasted --save-timeout
    node: int = 0  # the voter's group rank
    rank: int = 0
    count: int = 0  # of steps in this round
    start: tuple[int, int] = (0, 0)  # a `numbering.Start`
    survivor_saves: bool = False
    duration: float = 0.0  # seconds in the save function
    # Those that were loaded, or after a call those that were written, as in `requests.LastSave`.
    files: dict[str, tuple[float, float]] = {}


def _files_of(votes: Sequence[Vote]) -> dict[str, tuple[float, float]]:
    files: dict[str, tuple[float, float]] = {}
    for vote in votes:
        for path, times in vote.files.items():
            if path in files or len(files) < MAX_FILES:
                seen = (*times, *files.get(path, ()))
                files[path] = min(seen), max(seen)
    return files


def of_all(votes: Sequence[Vote]) -> Vote:
    """Combines the votes of a stage that needs every rank. A lost rank comes first, as it causes the rest."""
    worst = max(votes, key=lambda vote: (vote.broken, bool(vote.trouble) and not vote.stuck, vote.stuck))
    return Vote(
        trouble=worst.trouble,
        broken=worst.broken,
        overdue=worst.overdue,
        stuck=any(vote.stuck for vote in votes),
        count=max(vote.count for vote in votes),
        start=max(vote.start for vote in votes),
        survivor_saves=all(vote.survivor_saves for vote in votes),
        duration=max(vote.duration for vote in votes),
        files=_files_of(votes),
    )


def at_one_step(votes: Sequence[Vote]) -> Vote:
    """Like `of_all`, for ranks that must all have stopped after the same step."""
    total, least = of_all(votes), min(vote.count for vote in votes)
    if total.trouble or least == total.count:
        return total
    return replace(total, trouble=f"the ranks stopped after different steps, {least:,} and {total.count:,}")


def best_offer(votes: Sequence[Vote]) -> Vote:
    """Chooses the survivor with the most steps, and among those the lowest rank."""
    able = [vote for vote in votes if not vote.trouble]
    if not able:
        return min(votes, key=lambda vote: (vote.broken, vote.rank))
    best = max(able, key=lambda vote: (vote.count, -vote.rank))
    return replace(best, start=max(vote.start for vote in able), files=_files_of(able))
