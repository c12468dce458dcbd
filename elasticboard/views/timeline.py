"""Shows a lane for each node, with the step rate and the world size on the same time axis."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from elasticboard.events.text import format_duration, plural
from elasticboard.state.timeline import (
    Level,
    Marker,
    Phase,
    Segment,
    lanes,
    last_time,
    markers,
    step_rates,
    world_sizes,
)
from elasticboard.views.header import format_rate
from elasticboard.views.markup import Content, Html, tag
from elasticboard.views.parts import Tone, card, clock, empty, link, page_start, pager
from elasticboard.views.scene import Scene

LANES = 12  # on one page
COLUMNS = 250  # what is closer than this part of the width is drawn once
CROWDED = 80  # bars in a lane
PHASES: dict[Phase, tuple[Tone, str]] = {
    "rendezvous": ("meet", "rendezvous"),
    "startup": ("start", "start-up"),
    "training": ("good", "training"),
    "stall": ("wait", "stall"),
    "save": ("save", "save"),
    "down": ("idle", "down"),
    "parked": ("idle", "parked"),
    "spare": ("idle", "spare"),
    "excluded": ("idle", "excluded"),
}
_LIKE_DOWN = ("parked", "spare", "excluded")  # they differ only by the word on the bar
_MARKS = {"fault": "✕", "command": "▼"}
_TICKS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200, 86_400)


@dataclass(frozen=True)
class _Axis:
    """The span of time that is shown."""

    start: float
    end: float

    def share(self, moment: float) -> float:
        """Returns where a time lies, in percent of the width."""
        return min(100.0, max(0.0, 100 * (moment - self.start) / (self.end - self.start)))

    def column(self, moment: float) -> int:
        return int(self.share(moment) * COLUMNS / 100)

    def left(self, moment: float) -> str:
        return f"left:{self.share(moment):.2f}%"

    def ticks(self) -> Iterator[tuple[float, str]]:
        """Yields round times along the axis, with their labels."""
        least = (self.end - self.start) / 7
        step = next((size for size in _TICKS if size >= least), 86_400 * math.ceil(least / 86_400))
        shift = time.localtime(self.start).tm_gmtoff
        if step < 60:
            pattern = "%H:%M:%S"
        elif step < 10_800:
            pattern = "%H:%M"
        else:
            pattern = "%b %d %H:%M"
        for count in range(math.ceil((self.start + shift) / step), int((self.end + shift) / step) + 1):
            yield count * step - shift, time.strftime(pattern, time.localtime(count * step - shift))


def _visible(axis: _Axis, segments: Sequence[Segment]) -> list[Segment]:
    return [item for item in segments if item.end >= axis.start and item.start <= axis.end]


def _visible_segments(axis: _Axis, segments: Sequence[Segment]) -> list[Segment]:
    """Returns the segments to draw.

    Where there are too many to see, each column gets the phase that fills most of it.
    """
    segments = _visible(axis, segments)
    if len(segments) <= CROWDED:
        return segments
    width = (axis.end - axis.start) / COLUMNS
    columns: defaultdict[int, defaultdict[Phase, float]] = defaultdict(lambda: defaultdict(float))
    for item in segments:
        first, last = (item.start - axis.start) / width, (item.end - axis.start) / width
        for column in range(max(0, int(first)), min(COLUMNS, int(last) + 1)):
            columns[column][item.phase] += min(last, column + 1) - max(first, column)
    found = []
    for phase, run in groupby(columns, key=lambda at: max(columns[at], key=columns[at].__getitem__)):
        covered = list(run)
        start, end = (axis.start + width * column for column in (covered[0], covered[-1] + 1))
        found.append(Segment(phase, start, end, detail="Mostly: zoom in for what is shorter."))
    return found


def _visible_overlays(axis: _Axis, overlays: Sequence[Segment]) -> list[Segment]:
    """Returns the overlays to draw.

    Where there are too many, the longest of each kind stands for its neighbours.
    """
    overlays = _visible(axis, overlays)
    if len(overlays) <= CROWDED:
        return overlays
    by_length = sorted(overlays, key=lambda item: item.end - item.start)
    return list({(item.phase, axis.share(item.start) * CROWDED // 200): item for item in by_length}.values())


def _bars(axis: _Axis, segments: Sequence[Segment]) -> Iterator[Html]:
    drawn = set()
    for item in segments:
        place = (item.phase, axis.column(item.start), axis.column(item.end))
        if place in drawn:
            continue
        drawn.add(place)
        tone, name = PHASES[item.phase]
        width = axis.share(item.end) - axis.share(item.start)
        tip = f"{name} for {format_duration(item.end - item.start)}, from {clock(item.start)}"
        yield tag(
            f"div.bar.{tone}",
            width > 3 and item.phase != "save" and tag("span", name),
            style=f"{axis.left(item.start)};width:{width:.2f}%",
            data_tip=f"{tip}\n{item.detail}".strip(),
            data_phase=item.phase,
        )


def _marks(axis: _Axis, found: Sequence[Marker]) -> Iterator[Html]:
    close: dict[tuple[str, int], list[Marker]] = {}
    for marker in found:
        if axis.start <= marker.time <= axis.end:
            close.setdefault((marker.kind, axis.column(marker.time) // 2), []).append(marker)
    for (kind, _), group in close.items():
        lines = [f"{clock(marker.time)} {marker.text}" for marker in group[:4]]
        if len(group) > 4:
            lines.append(f"and {len(group) - 4:,} more")
        tip = "\n".join(lines)
        yield tag(f"i.mark.is-{kind}", _MARKS[kind], style=axis.left(group[0].time), data_tip=tip)


def _chart(axis: _Axis, levels: Sequence[Level], tone: Tone, label: str) -> Html:
    top = max((level.value for level in levels), default=0) or 1
    outline, edge = [], None
    for level in levels:
        left, right = axis.share(level.start), axis.share(level.end)
        if edge is None or left - edge > 0.01:
            outline.append(f"{'' if edge is None else 'V100'}M{left:.2f} 100")
        outline.append(f"V{100 - 88 * level.value / top:.1f}H{right:.2f}")
        edge = right
    path = tag("path", d="".join(outline) + "V100") if outline else None
    return tag(f"svg.{tone}", path, viewBox="0 0 100 100", preserveAspectRatio="none", aria_label=label)


def _row(label: Content, *content: Content, spec: str = "", key: str) -> Html:
    return tag(f"div.lane.{spec}", tag("div.name", label), tag("div.track", *content), data_key=key)


def _charts(scene: Scene, axis: _Axis) -> Iterator[Html]:
    def visible(levels: list[Level]) -> list[Level]:
        return [level for level in levels if level.end >= axis.start and level.start <= axis.end]

    rates = visible(step_rates(scene.job, axis.start, axis.end))
    peak = f"peak {format_rate(max(level.value for level in rates))}" if rates else "no steps"
    yield _row(
        ("step rate", tag("small", peak)), _chart(axis, rates, "good", peak), spec="chart", key=" rate"
    )
    sizes = visible(world_sizes(scene.job, scene.now))
    labels = (
        tag("span.level", int(level.value), style=axis.left(level.start))
        for level in sizes
        if axis.share(level.end) - axis.share(level.start) > 4
    )
    chart = _chart(axis, sizes, "idle", "world size")
    yield _row("world size", chart, labels, spec="chart.low", key=" size")


def _versions(scene: Scene, axis: _Axis) -> Iterator[Html]:
    taken, room = -100.0, max(3, 2 + len(str(scene.job.round_number)))
    for round in scene.job.rounds:
        if axis.start <= round.started <= axis.end and axis.share(round.started) - taken > room:
            taken = axis.share(round.started)
            tip = f"Rendezvous version {round.number}: {plural(round.world_size, 'rank')}"
            yield tag("span.version", f"v{round.number}", style=axis.left(round.started), data_tip=tip)


def _legend() -> Html:
    phases = (
        tag("span", tag(f"i.bar.{tone}"), name) for tone, name in PHASES.values() if name not in _LIKE_DOWN
    )
    marks = (tag("span", tag(f"i.mark.is-{kind}", sign), kind) for kind, sign in _MARKS.items())
    return tag("div.legend", phases, marks)


def timeline(scene: Scene) -> Html:
    """Returns the timeline's card."""
    job, focus, findings = scene.job, scene.focus, scene.moment.findings
    if not job.nodes:
        return card("timeline", "Timeline", empty("No node has started yet."))
    zoom = focus.zoom if focus.zoom and focus.zoom[1] - focus.zoom[0] >= 0.01 else None
    axis = _Axis(*zoom) if zoom else _Axis(job.started, max(last_time(job, scene.now), job.started + 1))
    found = markers(job, findings)
    names = list(job.nodes)
    size = LANES if scene.interactive else 4 * LANES
    if len(names) > size:  # the first page should have the nodes that matter
        accused = {node for finding in scene.active for node in finding.nodes}
        faulty = {marker.node for marker in found if marker.kind == "fault"}
        names.sort(key=lambda name: (name not in accused, name not in faulty))
    first = page_start(focus.lanes, size, len(names))
    rows = (
        _row(
            tag("span", lane.node, data_tip=lane.node),
            _bars(axis, _visible_segments(axis, lane.segments)),
            _bars(axis, _visible_overlays(axis, lane.overlays)),
            _marks(axis, [marker for marker in found if marker.node == lane.node and marker.kind == "fault"]),
            key=lane.node,
        )
        for lane in lanes(job, scene.now, names[first : first + size], findings)
    )
    general = [marker for marker in found if marker.kind == "command" or not marker.node]
    ticks = (
        tag("span.tick", text, style=axis.left(at)) for at, text in axis.ticks() if 3 < axis.share(at) < 97
    )
    plot = tag(
        "div.plot",
        _row("", _versions(scene, axis), _marks(axis, general), spec="events", key=" events"),
        rows,
        _charts(scene, axis),
        _row(time.strftime("%Z", time.localtime(axis.start)), ticks, spec="axis", key=" axis"),
        data_start=f"{axis.start:.3f}",
        data_end=f"{axis.end:.3f}",
    )
    hint = link(scene, "Reset zoom", "small", zoom=None) if zoom else tag("span.muted", "drag to zoom")
    footer = pager(scene, "lanes", first, size, len(names), "nodes")
    return card("timeline", ("Timeline", scene.interactive and hint), plot, footer, tools=_legend())
