"""The pieces that findings are written from."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import TypeVar

from elasticboard.events import Collective, Frame, Location
from elasticboard.events.text import format_ranks

K = TypeVar("K", bound=Hashable)

MOST_PLACES = 6  # of one role, in a finding
MOST_SIDES = 4


def sides_by(ranks: Iterable[int], key: Callable[[int], K]) -> dict[K, list[int]]:
    """Ranks grouped by what they have in common, the smallest side first."""
    sides: dict[K, list[int]] = defaultdict(list)
    for rank in sorted(ranks):
        sides[key(rank)].append(rank)
    return dict(sorted(sides.items(), key=lambda side: len(side[1])))


def locations(frames: Mapping[int, Frame | None], note: str = "") -> list[Location]:
    known = {rank: frame for rank, frame in frames.items() if frame}
    found = []
    for ranks in sides_by(known, lambda rank: (known[rank].file, known[rank].line)).values():
        frame = known[ranks[0]]
        found.append(Location(ranks, frame.file, frame.line, frame.function, frame.source, note))
    return found[:MOST_PLACES]


def subject(ranks: Collection[int], singular: str, plural: str | None = None) -> str:
    """`rank 1 is`, `ranks 0, 2 are`."""
    return f"{format_ranks(ranks)} {singular if len(ranks) == 1 else plural or singular}"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + ("" if text.endswith((".", "?", "!")) else ".")


def clauses(parts: Iterable[str]) -> str:
    listed = list(parts)
    more = f"; and {len(listed) - MOST_SIDES} more" if len(listed) > MOST_SIDES else ""
    return "; ".join(listed[:MOST_SIDES]) + more


def at(frame: Frame | None) -> str:
    return f" ({frame.place})" if frame else ""


def group_name(group: str) -> str:
    return "the default group" if group == "0" else f"group {group}"


def operation(call: Collective) -> str:
    """What the script called, where torch made a different collective of it."""
    op = call.op.lstrip("_")
    if call.caller == "backward":
        return f"{op} in backward"
    return (
        call.caller
        if call.caller.startswith(("all_", "barrier", "broadcast_", "reduce", "gather", "scatter"))
        else op
    )


def some_but_not_all(ranks: Collection[int], world_size: int) -> list[int]:
    """What every rank does singles nobody out."""
    return [] if len(ranks) >= world_size > 1 else sorted(ranks)
