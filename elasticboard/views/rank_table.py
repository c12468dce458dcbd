"""Shows the numbers behind the rank grid, with the ranks that stand out first."""

from elasticboard.events.text import format_bytes, format_duration
from elasticboard.state import Round
from elasticboard.views.markup import Html, tag
from elasticboard.views.parts import card, goes_to, link, page_start, pager, pill, table
from elasticboard.views.rank_status import RANK_TONES, RankStatus, rank_statuses, suspects
from elasticboard.views.scene import Scene
from elasticboard.views.stack import with_final_stacks

ROWS = 16


def _row(scene: Scene, round: Round, item: RankStatus) -> Html:
    pulse, seen = item.pulse, round.snapshots.get(item.rank)
    numbers = ["–"] * 4
    if pulse:
        step_time = format_duration(pulse.step_time) if pulse.step_time else "–"
        numbers = [f"{item.lag:,}", step_time, f"{pulse.cpu:.2f}", format_bytes(pulse.memory)]
    return tag(
        "tr.chosen" if item.rank == scene.focus.rank else "tr",
        tag("td", link(scene, str(item.rank), rank=item.rank)),
        tag("td", item.node),
        tag("td", pill(RANK_TONES[item.state], item.state)),
        (tag("td.number", text) for text in numbers),
        tag("td.file", seen.where.place if seen and seen.where else None),
        data_key=item.rank,
        **goes_to(scene, rank=item.rank),
    )


def rank_table(scene: Scene) -> Html:
    """Returns one page of the table of ranks."""
    if not (round := scene.round):
        return Html()
    statuses = rank_statuses(scene, round)
    if len(statuses) > ROWS:
        first_of_all = set(suspects(statuses))
        statuses.sort(key=lambda item: item.rank not in first_of_all)
    first = page_start(scene.focus.offset, ROWS, len(statuses))
    headings = ("Rank", "Node", "State", ">Lag", ">Step time", ">Cores", ">Memory", "Last seen at")
    evidence = with_final_stacks(round)
    rows = (_row(scene, evidence, item) for item in statuses[first : first + ROWS])
    tools = pager(scene, "offset", first, ROWS, len(statuses), "ranks")
    return card("numbers", "By rank", table(headings, rows), tools=tools)
