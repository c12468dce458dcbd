"""Shows every node's state and health, the troubled ones first, and one of them in detail."""

from collections import Counter
from collections.abc import Callable

from elasticboard import events as ev
from elasticboard.events.text import format_ranks, plural
from elasticboard.state import RUNNING, HealthReading, hardware_faults, latest_health
from elasticboard.views.charts import slot
from elasticboard.views.controls import button
from elasticboard.views.markup import Content, Html, join, tag
from elasticboard.views.node_charts import charts_of
from elasticboard.views.node_detail import meter, percent, reading_detail
from elasticboard.views.node_status import NODE_TONES, NodeStatus, chosen_node, node_statuses
from elasticboard.views.parts import card, empty, goes_to, link, page_start, pager, pill, sign, table, when
from elasticboard.views.queue import queue
from elasticboard.views.scene import Scene
from elasticboard.views.still_charts import still_charts

ROWS = 10  # nodes on one page
ROWS_REPORTED = 200  # in a report, which cannot page
DETAILS_REPORTED = 4  # troubled nodes whose readings a report shows
FAULTS = 50  # the latest, in a list
NAMED = 4  # spares that are named
_MARKS = (("fault", "●", "fault"), ("wait", "■", "excluded or readmitted"), ("meet", "▼", "restart"))


def _memory(health: ev.NodeHealth) -> Content:
    host = health.host
    return None if host.memory_used is None else meter(host.memory_used, host.memory_limit)


def _cpu_pressure(health: ev.NodeHealth) -> Content:
    return None if health.host.cpu_pressure is None else percent(health.host.cpu_pressure)


def _gpu_use(health: ev.NodeHealth) -> Content:
    """Returns the mean use of the GPUs that the job's ranks use, or of all while there are none."""
    gpus = [gpu for gpu in health.gpus if gpu.ranks] or health.gpus
    uses = [gpu.utilization for gpu in gpus if gpu.utilization is not None]
    return f"{sum(uses) / len(uses):.0f}%" if uses else None


def _hottest(health: ev.NodeHealth) -> Content:
    degrees = [gpu.temperature for gpu in health.gpus if gpu.temperature is not None]
    return f"{max(degrees)} °C" if degrees else None


def _ports_up(health: ev.NodeHealth) -> Content:
    up = sum(port.state == "ACTIVE" for port in health.ports)
    return f"{up} of {len(health.ports)}" if health.ports else None


# A column is shown if some node of the page has a figure for it.
_COLUMNS: dict[str, Callable[[ev.NodeHealth], Content]] = {
    "Host memory": _memory,
    ">CPU pressure": _cpu_pressure,
    ">GPU use": _gpu_use,
    ">Hottest GPU": _hottest,
    ">Ports up": _ports_up,
}


def _reading(scene: Scene, node: str) -> HealthReading | None:
    """Returns a node's latest reading. A replay of a large job may have to look for it in the log."""
    if (reading := latest_health(scene.job, node)) or not scene.replaying:
        return reading
    return next(reversed(scene.moment.health_history(node)), None)


def _action(scene: Scene, status: NodeStatus) -> Html:
    """Returns the button that takes a node out or lets it back in, where a job can do that."""
    if not scene.interactive or scene.job.mode != "run" or scene.present.finished or scene.job.imported:
        return Html()
    if status.held_against:
        return button(scene, "Readmit", "readmit", status.name, style="small")
    return button(scene, "Exclude", "exclude", status.name, style="small")


def _troubles(status: NodeStatus) -> Html:
    return join(tag("p.trouble", sign(item.tone), tag("span", item.text)) for item in status.troubles)


def _state(status: NodeStatus) -> Html:
    return pill(NODE_TONES[status.state], "spare, waiting" if status.state == "spare" else status.state)


def _table(scene: Scene, page: list[NodeStatus], chosen: NodeStatus | None) -> Html:
    job = scene.job
    # While the job goes on, the last figures of a node that has gone would pass for present ones.
    states = job.node_states(scene.now)
    readings = [
        _reading(scene, status.name) if scene.over or states[status.name] in RUNNING else None
        for status in page
    ]
    columns = {}
    for heading, cell in _COLUMNS.items():
        cells = [cell(reading.health) if reading else None for reading in readings]
        if any(cells):
            columns[heading] = cells
    ranks = {item.node: item.ranks for item in job.round.placements.values()} if job.round else {}
    rows = (
        tag(
            "tr.chosen" if status is chosen and scene.interactive else "tr",
            tag("td.node", link(scene, status.name, node=status.name)),
            tag("td", _state(status)),
            tag("td", format_ranks(ranks[status.name]) if ranks.get(status.name) else "–"),
            (
                tag("td.number.reading" if heading[0] == ">" else "td.reading", cells[row] or "–")
                for heading, cells in columns.items()
            ),
            tag("td.wide", _troubles(status)),
            tag("td", _action(scene, status)),
            data_key=status.name,
            **goes_to(scene, node=status.name),
        )
        for row, status in enumerate(page)
    )
    return table(("Node", "State", "Runs", *columns, "Trouble", ""), rows)


def _spares_line(scene: Scene) -> Html:
    """Returns a line that names the spares, or nothing if none waits."""
    waiting = [name for name, state in scene.job.node_states(scene.now).items() if state == "spare"]
    if not waiting or scene.over:
        return Html()
    names = (
        (", " if index else ": ", link(scene, name, view="nodes", node=name))
        for index, name in enumerate(waiting[:NAMED])
    )
    text = f"{plural(len(waiting), 'spare')} waiting to step in", names, len(waiting) > NAMED and ", …"
    return tag("div.trouble", sign("start"), tag("span", text))


def _list(scene: Scene, statuses: list[NodeStatus]) -> Html:
    size = ROWS if scene.interactive else ROWS_REPORTED
    first = page_start(scene.focus.offset, size, len(statuses))
    counts = Counter(status.state for status in statuses)
    tally = ", ".join(f"{counts[state]:,} {state}" for state in NODE_TONES if counts[state])
    field = tag("input", type="search", value=scene.focus.node, data_field="node", aria_label="Node")
    finder = scene.interactive and len(statuses) > size and tag("label.muted", "Show node ", field)
    return card(
        "nodes",
        ("Nodes", tag("small", tally)),
        _table(scene, statuses[first : first + size], chosen_node(statuses, scene.focus.node)),
        len(statuses) > size and _spares_line(scene),
        tools=(finder, pager(scene, "offset", first, size, len(statuses), "nodes")),
    )


def _why_no_health(scene: Scene) -> str:
    if scene.job.imported:
        return "The files hold no health readings."
    if scene.job.mode == "attach":
        return "`elasticboard attach` reads no health. `run` and `watch` do."
    if scene.replaying or not (scene.over or scene.job.round):
        return "This node has logged no health reading yet."
    return "The log has no health readings of this node. Earlier versions of elasticboard took none."


def _detail(scene: Scene, status: NodeStatus) -> Html:
    job = scene.job
    started, reading = job.nodes[status.name].started, _reading(scene, status.name)
    host = tag("small", f"on {started.host}") if started and started.host != status.name else None
    return card(
        "detail",
        (status.name, _state(status), host),
        reading_detail(job, reading) if reading else empty(_why_no_health(scene)),
        tools=tag("span.muted", "Read at ", when(reading.time, scene.now)) if reading else None,
    )


def _history(scene: Scene, status: NodeStatus) -> Html:
    if len(scene.moment.health_history(status.name)) < 2:  # a line needs two
        return Html()
    legend = (tag("span", tag(f"i.symbol.{tone}", symbol), text) for tone, symbol, text in _MARKS)
    hint = scene.interactive and tag("small", "drag to zoom, double-click to zoom out")
    charts = slot() if scene.interactive else still_charts(charts_of(scene.moment, status.name), scene.now)
    return card("history", (f"{status.name} over time", hint), charts, tools=tag("div.legend", legend))


def _faults(scene: Scene) -> Html:
    """Returns the list of hardware faults, exclusions and readmissions, the newest first."""
    job = scene.job
    events: list[ev.Event] = [*hardware_faults(job), *job.all(ev.NodeExcluded), *job.all(ev.NodeKept)]
    events += job.all(ev.NodeReadmitted)
    if not events:
        return Html()
    rows = (
        tag("tr", tag("td", when(event.time, scene.now)), tag("td.wide", event.describe()))
        for event in sorted(events, key=ev.order, reverse=True)[:FAULTS]
    )
    more = len(events) > FAULTS and tag("span.muted", f"the latest {FAULTS} of {len(events):,}")
    return card("faults", "Faults and exclusions", table(("When", "What"), rows), tools=more)


def nodes(scene: Scene) -> Html:
    """Returns the table of nodes, the one in focus with its charts, and the faults so far."""
    statuses = node_statuses(scene.moment)
    if not statuses:
        return join(card("nodes", "Nodes", empty("No node has started yet.")), queue(scene))
    details: Content
    if not scene.interactive:
        troubled = [status for status in statuses if status.troubles][:DETAILS_REPORTED]
        read = [status for status in troubled or statuses[:1] if _reading(scene, status.name)]
        details = [(_detail(scene, status), _history(scene, status)) for status in read]
    elif chosen := chosen_node(statuses, scene.focus.node):
        details = _detail(scene, chosen), _history(scene, chosen)
    else:
        details = card("detail", scene.focus.node, empty("The job has no node of this name."))
    return join(_list(scene, statuses), queue(scene), details, _faults(scene))


def spares(scene: Scene) -> Html:
    """Returns the overview's card on spares, or nothing if none waits."""
    line = _spares_line(scene)
    return line and tag("section.card", line, data_key="spares")
