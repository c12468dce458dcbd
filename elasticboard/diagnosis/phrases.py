"""The pieces that findings are written from."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import TypeVar

from elasticboard.events import Collective, Frame, Location
from elasticboard.events.text import format_ranks

K = TypeVar("K", bound=Hashable)

MOST_PLACES = 6  # of one role, in a finding
MOST_SIDES = 4
MOST_IN_CYCLE = 16
CANNOT_TELL = "Cannot tell which side is wrong from this evidence."
ORDER_TRANSFERS = (
    "A blocking send waits for its receive. Let even ranks send first and odd ranks receive first, "
    "or use batch_isend_irecv."
)


def sides_by(ranks: Iterable[int], key: Callable[[int], K]) -> dict[K, list[int]]:
    """Ranks grouped by what they have in common, the smallest side first."""
    sides: dict[K, list[int]] = defaultdict(list)
    for rank in sorted(ranks):
        sides[key(rank)].append(rank)
    return dict(sorted(sides.items(), key=lambda side: len(side[1])))


def outvoted(sides: Iterable[list[int]]) -> list[int]:
    """Everyone but the largest side. Nobody where two are the largest."""
    *smaller, largest = sorted(sides, key=len) or [[]]
    decided = smaller and len(largest) > len(smaller[-1])
    return sorted(rank for side in smaller for rank in side) if decided else []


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


def names(nodes: list[str]) -> str:
    return ", ".join(nodes[:4]) + (f" and {len(nodes) - 4} more" if len(nodes) > 4 else "")


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + ("" if text.endswith((".", "?", "!")) else ".")


def clauses(parts: Iterable[str]) -> str:
    listed = list(parts)
    more = f"; and {len(listed) - MOST_SIDES} more" if len(listed) > MOST_SIDES else ""
    return "; ".join(listed[:MOST_SIDES]) + more


def doings(ranks: Iterable[int], doing: Callable[[int], tuple[str, Frame | None]]) -> str:
    """`rank 1 is sleeping (a.py:3); ranks 0, 2: each is computing (a.py:9)`"""
    return clauses(
        f"{format_ranks(side)}{'' if len(side) == 1 else ': each'} {what}{at(where)}"
        for (what, where), side in sides_by(ranks, doing).items()
    )


def cycle_told(cycle: list[int]) -> str:
    shown = [*cycle[:MOST_IN_CYCLE], *["…"] * (len(cycle) > MOST_IN_CYCLE), cycle[0]]
    return f"The waits form a cycle of ranks: {' → '.join(map(str, shown))}."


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
