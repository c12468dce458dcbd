"""Shows each rendezvous version: why it happened, which nodes joined and left, and its rank map."""

from collections.abc import Iterator, Sequence

from elasticboard.events.text import format_duration, format_ranks
from elasticboard.state import Round
from elasticboard.views.markup import Html, join, tag
from elasticboard.views.parts import card, empty, goes_to, link, page_start, pager, pill, table, when
from elasticboard.views.scene import Scene
from elasticboard.views.verdict import reason_text

VERSIONS = 20  # shown around the one in focus
RANKS = 32  # on one page


def cause(before: Round | None) -> str:
    """Returns why the round after `before` was needed."""
    if before is None:
        return "The job started"
    if ending := before.ending:
        return reason_text(ending.reason, ending.detail)
    return "Every node of the version before was lost"


def _few(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def _changes(round: Round, before: Round | None) -> Iterator[Html]:
    """Yields the nodes that have joined, left, restarted or changed rank since the round before."""
    earlier, now = before.placements if before else {}, round.placements
    staying = [name for name in now if name in earlier]
    if joined := [name for name in round.members if name not in earlier]:
        yield tag("span.change", tag("b", "+ joined "), _few(joined))
    if left := [name for name in earlier if name not in {*round.members}]:
        yield tag("span.change", tag("b", "− left "), _few(left))
    if back := [name for name in staying if now[name].writer != earlier[name].writer]:
        yield tag("span.change", tag("b", "↻ restarted "), _few(back))
    moved = [
        f"{name} ({format_ranks(earlier[name].ranks)} → {format_ranks(now[name].ranks).partition(' ')[2]})"
        for name in sorted(staying)
        if now[name].ranks != earlier[name].ranks
    ]
    if moved:
        yield tag("span.change", tag("b", "⇄ changed rank "), _few(moved))


def _version(scene: Scene, round: Round, before: Round | None) -> Html:
    return tag(
        "tr.chosen" if round is scene.round and scene.interactive else "tr",
        tag("td", link(scene, f"v{round.number}", round=round.number, offset=0)),
        tag("td", when(round.started, scene.now)),
        tag("td.number", format_duration(round.duration)),
        tag("td.number", len(round.members)),
        tag("td.number", round.world_size),
        tag("td.wide", cause(before)),
        tag("td.wide", join(_changes(round, before)) or tag("span.muted", "same nodes, same ranks")),
        data_key=round.number,
        **goes_to(scene, round=round.number, offset=0),
    )


def rank_map(scene: Scene, round: Round) -> Html:
    """Returns the table of a round's ranks with their nodes and processes."""
    placements = sorted(
        ((rank, placement) for placement in round.placements.values() for rank in placement.ranks),
        key=lambda pair: pair[0],
    )
    first = page_start(scene.focus.offset, RANKS, len(placements))
    rows = []
    for rank, placement in placements[first : first + RANKS]:
        worker, end = round.workers.get(rank), round.exits.get(rank)
        rows.append(
            tag(
                "tr",
                tag("td", link(scene, f"rank {rank}", view="ranks", rank=rank, round=round.number)),
                tag("td", placement.node),
                tag("td.number", placement.group_rank),
                tag("td", worker.host if worker else "–"),
                tag("td.number", worker.local_rank if worker else "–"),
                tag("td.number", str(worker.pid) if worker else "–"),
                tag("td.wide", (pill("fault", end.how) if end.failed else end.how) if end else None),
            )
        )
    headings = ("Rank", "Node", ">Node rank", "Host", ">Local rank", ">Process", "End")
    tools = pager(scene, "offset", first, RANKS, len(placements), "ranks")
    return card("map", f"Rank map of version {round.number}", table(headings, rows), tools=tools)


def _waiting(scene: Scene) -> Html:
    """Returns the card of the nodes that wait at the rendezvous, if any do."""
    states = scene.job.node_states(scene.now)
    agents = [
        agent
        for name, agent in scene.job.nodes.items()
        if agent.waiting and states[name] in ("waiting", "parked", "spare", "excluded")
    ]
    if not agents or scene.moment.finished:
        return Html()
    rows = (
        tag(
            "tr",
            tag("td", agent.node),
            tag("td.number", format_duration(scene.now - agent.waiting_since)),
            tag("td.wide", agent.waiting.describe() if agent.waiting else None),
        )
        for agent in agents[:RANKS]
    )
    return card("waiting", f"Waiting now: {len(agents):,}", table(("Node", ">For", "What for"), rows))


def rendezvous(scene: Scene) -> Html:
    """Returns the rendezvous view."""
    rounds = scene.job.rounds
    if not scene.round:
        return join(_waiting(scene), card("versions", "Rendezvous history", empty("None has completed yet.")))
    pairs = list(zip(rounds, [None, *rounds], strict=False))[::-1]
    chosen = next(index for index, (round, _) in enumerate(pairs) if round is scene.round)
    most = VERSIONS if scene.interactive else 10 * VERSIONS
    first = max(0, chosen - most // 2)
    headings = ("Version", "Completed", ">Took", ">Nodes", ">World size", "Why", "Changes")
    history = table(headings, (_version(scene, *pair) for pair in pairs[first : first + most]))
    more = len(pairs) > most and tag(
        "span.muted", f"{most} of {len(pairs):,}: pick one to see its neighbours"
    )
    return join(
        _waiting(scene),
        card("versions", "Rendezvous history", history, tools=more),
        rank_map(scene, scene.round),
    )
