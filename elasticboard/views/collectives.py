"""Shows recent collectives in a table, with a row for each position and a column for ranks that agree."""

from collections.abc import Iterator, Sequence

from elasticboard.events import Collective, Finding
from elasticboard.events.text import format_ranks, plural, unpack_ranks
from elasticboard.state import Round
from elasticboard.views.alignment import Alignment, Side, alignments
from elasticboard.views.markup import Content, Html, join, tag
from elasticboard.views.parts import capital, card, empty, page_start, pager, ranks_link, sign
from elasticboard.views.scene import Scene

ROWS = 5
COLUMNS = 5
GROUPS = 3  # on one page
REPORTED = 30  # groups in a report, which cannot page
LISTED = 200  # groups in the menu; the pages reach the rest


def signature(call: Collective) -> str:
    """Returns the types and shapes of a collective's tensors."""
    shapes = ["×".join(map(str, size)) for size in call.sizes[:2]]
    kinds = [*call.dtypes, "", ""]
    more = ", …" if len(call.sizes) > 2 else ""
    return ", ".join(f"{kind.lower()}[{shape}]" for kind, shape in zip(kinds, shapes, strict=False)) + more


def _name(group: str) -> str:
    return "The default group" if group in ("0", "default_pg") else capital(f"group {group}")


def _difference(item: Alignment, cited: int | None) -> int | None:
    """Returns the position of the first difference, or None if it follows the one that the verdict cites."""
    return None if cited and item.difference and item.difference > cited else item.difference


def _positions(item: Alignment, cited: int | None) -> list[int]:
    """Returns the positions to show: those around the most relevant one, and the first difference."""
    recorded = item.recorded
    centre = cited or item.difference or next(iter(item.pending), recorded[-1])
    before = [position for position in recorded if position < centre][2 - ROWS :]
    after = [position for position in recorded if position > centre][: ROWS - 1 - len(before)]
    return sorted({*before, centre, *after, _difference(item, cited) or centre})


def _unrecorded(side: Side, position: int) -> str:
    """Returns the state of a collective that a rank has no entry for, judged by its other entries."""
    if not side.whole:
        return "not recorded"
    if position > side.reached:
        return "not reached"
    first_pending = min((at for at, call in side.calls.items() if call.pending), default=side.reached + 1)
    return "finished" if side.calls and position < first_pending else "not recorded"


def _cell(side: Side, position: int) -> Html:
    if not (call := side.calls.get(position)):
        return tag("td.muted", _unrecorded(side, position))
    return tag(
        "td",
        tag("b", call.op),
        " ",
        tag("span.muted", signature(call)),
        call.root is not None and tag("span.muted", f" root {call.root}"),
        call.pending and tag("span.pending", sign("wait"), "pending"),
        tag("span.file", call.where.place, data_tip=call.where.source or None) if call.where else None,
    )


def _row(item: Alignment, sides: list[Side], position: int, cited: int | None) -> Html:
    differs = position == _difference(item, cited)
    flags = (
        differs and tag("b.flag", " ≠ first difference"),
        position == cited and tag("b.flag", " ◂ in the verdict"),
    )
    cells = (_cell(side, position) for side in sides)
    return tag("tr.differs" if differs or position == cited else "tr", tag("td", str(position), flags), cells)


def _table(
    scene: Scene, round: Round, item: Alignment, cited: int | None, culprits: set[int]
) -> Iterator[Content]:
    sides = sorted(item.sides, key=lambda side: culprits.isdisjoint(side.ranks))
    if len(sides) > COLUMNS:
        sides = [*sides[: COLUMNS - 1], sides[-1]]
    names = (
        tag(
            "th",
            culprits.issuperset(side.ranks) and sign("fault"),
            ranks_link(scene, side.ranks, round.number),
        )
        for side in sides
    )
    head = tag("tr", tag("th", "No."), names)
    rows = (_row(item, sides, position, cited) for position in _positions(item, cited))
    members = item.members and f", {format_ranks(unpack_ranks(item.members), most=4)}"
    yield tag("h3", _name(item.group), tag("small", f" {item.backend}{members}"))
    yield tag("div.scroll", tag("table.aligned", tag("thead", head), tag("tbody", rows)))
    if hidden := len(item.sides) - len(sides):
        yield tag("p.muted", f"{plural(hidden, 'more set')} of ranks not shown.")


def _group_picker(scene: Scene, found: list[Alignment]) -> Html:
    groups = list(dict.fromkeys(item.group for item in found))[:LISTED]
    options = (tag("option", _name(name), value=name, selected=name == scene.focus.group) for name in groups)
    everything = tag("option", "All groups", value="")
    return tag("select", everything, options, data_field="group", aria_label="Process group")


def _cited_position(item: Alignment, cited: dict[str, int | None]) -> int | None:
    """Returns the position that a finding cites, or None if it is in another group of the same name."""
    position = cited.get(item.group)
    return position if position in item.recorded else None


def collectives(scene: Scene, round: Round, findings: Sequence[Finding]) -> Html:
    """Returns the groups' tables. Those that `findings` name come first, then those of their culprits."""
    cited: dict[str, int | None] = {}
    for finding in findings:
        for group, position in finding.groups.items():
            cited.setdefault(group, position)
    culprits = {rank for finding in findings for rank in finding.culprits}
    order = {group: index for index, group in enumerate(cited)}

    def relevance(item: Alignment) -> tuple[int, bool]:
        troubled = item.difference or item.pending
        of_culprit = troubled and any(not culprits.isdisjoint(side.ranks) for side in item.sides)
        return order.get(item.group, len(order)), not of_culprit

    found = sorted(alignments(scene.job, round), key=relevance)
    chosen = [item for item in found if item.group == scene.focus.group] or found
    size = GROUPS if scene.interactive else REPORTED
    first = page_start(scene.focus.groups, size, len(chosen))
    tables = join(
        _table(scene, round, item, _cited_position(item, cited), culprits)
        for item in chosen[first : first + size]
    )
    tools = (
        pager(scene, "groups", first, size, len(chosen), "groups"),
        scene.interactive and len(found) > GROUPS and _group_picker(scene, found),
    )
    return card(
        "collectives", "Recent collectives", tables or empty("No collective was recorded."), tools=tools
    )
