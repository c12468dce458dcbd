"""Recent collectives side by side: a row for each position in a group, a column for ranks that agree."""

from collections.abc import Iterator
from dataclasses import dataclass

from elasticboard.events import Collective
from elasticboard.events.text import unpack_ranks
from elasticboard.state import Round
from elasticboard.views.markup import Content, Html, join, tag
from elasticboard.views.parts import capital, card, empty, ranks_link, sign
from elasticboard.views.scene import Scene

ROWS = 5
COLUMNS = 5
GROUPS = 3
_UNEVEN = ("all_to_all", "alltoall", "scatter", "gather")  # ranks rightly pass different shapes to these

_Identity = tuple[object, ...]


@dataclass(frozen=True)
class Side:
    ranks: list[int]
    calls: dict[int, Collective]  # the lowest rank's, by position
    reached: int


@dataclass(frozen=True)
class Alignment:
    backend: str
    group: str
    positions: range
    sides: list[Side]  # the smallest first
    difference: int | None  # the first position at which the sides part


def signature(call: Collective) -> str:
    """The types and shapes of its tensors."""
    shapes = ["×".join(map(str, size)) for size in call.sizes[:2]]
    kinds = [*call.dtypes, "", ""]
    more = ", …" if len(call.sizes) > 2 else ""
    return ", ".join(f"{kind.lower()}[{shape}]" for kind, shape in zip(kinds, shapes, strict=False)) + more


def _identity(call: Collective) -> _Identity:
    uneven = any(name in call.op for name in _UNEVEN)
    return (call.op,) if uneven else (call.op, call.sizes, call.dtypes)


def _first_difference(sides: list[Side], stuck: bool) -> int | None:
    """Ranks that are moving are sampled at different positions, and that is no difference."""
    for position in sorted({position for side in sides for position in side.calls}):
        if len({_identity(side.calls[position]) for side in sides if position in side.calls}) > 1:
            return position
        if stuck and any(side.reached < position for side in sides):
            return position
    return None


def _align(backend: str, group: str, calls: dict[int, dict[int, Collective]], round: Round) -> Alignment:
    sample = round.snapshots[next(iter(calls))]
    members = {
        *calls,
        *(rank for rank in unpack_ranks(sample.groups.get(group, "")) if rank in round.snapshots),
    }
    sides: dict[_Identity, Side] = {}
    for rank in sorted(members):
        own = calls.get(rank, {})
        reached = max(own, default=round.snapshots[rank].positions.get(f"{backend}:{group}", 0))
        key = (reached, *((at, call.pending, *_identity(call)) for at, call in own.items()))
        sides.setdefault(key, Side([], own, reached)).ranks.append(rank)
    ordered = sorted(sides.values(), key=lambda side: (len(side.ranks), side.ranks[0]))
    stuck = any(round.snapshots[rank].reason == "stall" or round.open_stall for rank in members)
    difference = _first_difference(ordered, stuck)
    recorded = [position for side in ordered for position in side.calls]
    last = min(max(recorded), difference + 1) if difference else max(recorded)
    return Alignment(
        backend, group, range(max(min(recorded), last - ROWS + 1), last + 1), ordered, difference
    )


def alignments(round: Round) -> list[Alignment]:
    """One for each process group, those with a difference or a pending operation first."""
    groups: dict[tuple[str, str], dict[int, dict[int, Collective]]] = {}
    for rank, snapshot in round.snapshots.items():
        for call in snapshot.collectives:
            if call.position:
                groups.setdefault((call.backend, call.group), {}).setdefault(rank, {})[call.position] = call

    def urgency(item: Alignment) -> tuple[bool, bool, str]:
        pending = any(call.pending for side in item.sides for call in side.calls.values())
        return item.difference is None, not pending, item.group

    return sorted((_align(*key, calls, round) for key, calls in groups.items()), key=urgency)


def _cell(side: Side, position: int) -> Html:
    if not (call := side.calls.get(position)):
        return tag("td.muted", "not reached" if position > side.reached else "not recorded")
    return tag(
        "td",
        tag("b", call.op),
        " ",
        tag("span.muted", signature(call)),
        call.pending and tag("span.pending", sign("wait"), "pending"),
        tag("span.file", call.where.place, data_tip=call.where.source or None) if call.where else None,
    )


def _table(scene: Scene, round: Round, item: Alignment) -> Iterator[Content]:
    sides = item.sides if len(item.sides) <= COLUMNS else [*item.sides[: COLUMNS - 1], item.sides[-1]]
    head = tag(
        "tr", tag("th", "No."), (tag("th", ranks_link(scene, side.ranks, round.number)) for side in sides)
    )
    rows = (
        tag(
            "tr.differs" if position == item.difference else "tr",
            tag("td", position, position == item.difference and tag("b.flag", " ≠ first difference")),
            (_cell(side, position) for side in sides),
        )
        for position in item.positions
    )
    name = "the default group" if item.group in ("0", "default_pg") else f"group {item.group}"
    yield tag("h3", capital(name), tag("small", f" {item.backend}"))
    yield tag("div.scroll", tag("table.aligned", tag("thead", head), tag("tbody", rows)))
    if hidden := len(item.sides) - len(sides):
        yield tag("p.muted", f"{hidden:,} more sets of ranks are not shown.")


def collectives(scene: Scene, round: Round) -> Html:
    key = f"alignments {bool(round.open_stall)}"
    if key not in round.evidence_memo:
        round.evidence_memo[key] = alignments(round)
    found = round.evidence_memo[key]
    tables = join(_table(scene, round, item) for item in found[:GROUPS])
    more = len(found) > GROUPS and tag("span.muted", f"{GROUPS} of {len(found):,} groups")
    return card(
        "collectives", "Recent collectives", tables or empty("No collective was recorded."), tools=more
    )
