"""The Training view's HTML: its controls, its legend, and the cards around the curves."""

import math
from collections.abc import Iterator

from elasticboard.events.text import plural
from elasticboard.views.charts import slot
from elasticboard.views.markup import Content, Html, join, tag
from elasticboard.views.parts import card, choice, empty, facts, link, pager
from elasticboard.views.scene import Scene
from elasticboard.views.training import charts
from elasticboard.views.training.charts import CurveChart, CurveCharts, format_value
from elasticboard.views.training.comparison import comparison
from elasticboard.views.training.phases import phases
from elasticboard.views.training.restart_table import restart_table
from elasticboard.views.training.selection import matching_names, page_of, training_charts
from elasticboard.views.training.still import still_curves

JOBS_OFFERED = 100  # the newest, in the menu; the address can name any other
_MARKS: dict[charts.MarkKind, tuple[str, str]] = {
    "restart": ("▼", "restart"), "save": ("▲", "save"), "error": ("●", "error"), "warning": ("■", "warning"),
}  # fmt: skip


def _why_no_curves(scene: Scene) -> str:
    job = scene.job
    if job.imported:
        return "Dumps and text logs hold no curves. `elasticboard run` and `watch` record them."
    if job.mode == "attach":
        return "`elasticboard attach` cannot measure the training. `run` and `watch` do."
    if any(round.steps > 1 for round in job.rounds) and not scene.present.curves().by_name:
        return (
            "The job has made steps, but its log has no measurements. "
            "It was started with --no-metrics, or by an earlier version of elasticboard."
        )
    if scene.over:
        return "The job made no optimizer step and did not call eb.log(), so nothing was measured."
    return "Curves begin with the first optimizer step, or with the script's first call of eb.log()."


def _band_label(scene: Scene) -> str:
    """Says which ranks the line and its band stand for."""
    read = len(scene.moment.curves().ranks)
    world_size = max(round.world_size for round in scene.job.rounds)
    if read == 1:
        return f"rank {min(scene.moment.curves().ranks)}"
    ranks = f"{read:,} of {world_size:,} ranks" if read < world_size else plural(read, "rank")
    return f"mean and range of {'the ranks' if read >= world_size else ranks}"


def _legend(scene: Scene, shown: CurveCharts) -> Iterator[Html]:
    """Yields a key for each thing that is in the charts."""

    def key(spec: str, colour: str, label: str, symbol: str = "") -> Html:
        return tag("span", tag(f"i.{spec}", symbol, style=f"--tone:{colour}"), label)

    yield key("stroke.banded", charts.MEAN_COLOUR, _band_label(scene))
    if shown.rank_label:
        has_values = any(curve.rank or curve.rank_discarded for curve in shown.curves)
        yield key(
            "stroke", charts.RANK_COLOUR, shown.rank_label.lower() + ("" if has_values else " has no values")
        )
    if shown.other_label:
        has_values = any(curve.other for curve in shown.curves)
        yield key("stroke", charts.OTHER_COLOUR, shown.other_label + ("" if has_values else " has no curves"))
    if any(curve.discarded for curve in shown.curves):
        yield key("stroke", charts.DISCARDED_COLOUR, "lost in a restart")
    if any(curve.rank_discarded for curve in shown.curves):
        yield key("stroke", charts.RANK_DISCARDED_COLOUR, f"{shown.rank_label.lower()}, lost")
    if shown.redone:
        yield key("area", charts.REDONE_COLOUR, "redone")
    if any(point.not_finite for curve in shown.curves for point in curve.kept + curve.discarded):
        yield key("area", charts.NOT_FINITE_COLOUR, "NaN or infinite", "×")
    kinds = {mark.kind for mark in shown.marks}
    for kind, (symbol, label) in _MARKS.items():
        if kind in kinds:
            yield key("symbol", charts.MARK_COLOURS[kind], label, symbol if scene.interactive else "|")


def _latest(curve: CurveChart) -> Content:
    if not (point := curve.latest):
        return "–"
    if point.not_finite:
        return tag("span.not-finite", "not finite" if math.isnan(point.mean) else "partly not finite")
    return f"{format_value(point.mean)} {curve.unit}".strip()


def _job_menu(scene: Scene) -> Html:
    ids = dict.fromkeys(filter(None, (*scene.jobs[:JOBS_OFFERED], scene.focus.versus)))
    options = [
        tag("option", id, value=id, selected=id == scene.focus.versus) for id in ids if id != scene.job.id
    ]
    if not options:
        return Html()
    menu = tag("select", tag("option", "no other job", value=""), options, data_field="versus")
    return tag("label.muted", "Compare with ", menu)


def _controls(scene: Scene) -> Content:
    focus = scene.focus
    search = tag(
        "input", type="search", value=focus.curves, placeholder="Find a curve", data_field="curves",
        aria_label="Find a curve",
    )  # fmt: skip
    rank = tag("input", type="number", min=0, value=focus.rank, placeholder="all", data_field="rank")
    return (
        search,
        tag("label.muted", "Rank ", rank),
        _job_menu(scene),
        choice(scene, "axis", (("step", "Step"), ("time", "Time"))),
        choice(scene, "scale", (("linear", "Linear"), ("log", "Log"))),
    )


def _hint(scene: Scene) -> Html:
    if scene.focus.span:
        return link(scene, "Reset zoom", "small", span=None, dragged=False)
    return tag("small", "drag to zoom, double-click to zoom out")


def _curves(scene: Scene) -> Html:
    if not scene.moment.curves().by_name:
        return card("curves", "Curves", empty(_why_no_curves(scene)))
    shown, count = training_charts(scene), len(matching_names(scene))
    body: Content = empty(f"No curve has “{scene.focus.curves}” in its name.")
    if shown.curves:
        body = (
            tag(
                "div.above",
                facts((curve.title, _latest(curve)) for curve in shown.curves),
                tag("div.legend", _legend(scene, shown)),
            ),
            slot() if scene.interactive else still_curves(shown, scene.now),
            pager(scene, "offset", *page_of(scene, count), count, "curves"),
        )
    title = "Curves", scene.interactive and _hint(scene)
    return card("curves", title, body, tools=scene.interactive and _controls(scene))


def training(scene: Scene) -> Html:
    """Returns the curves, and below them the restarts and where a step's time goes."""
    return join(
        comparison(scene),
        _curves(scene),
        tag("div.beside", restart_table(scene), phases(scene), data_key="beside"),
    )
