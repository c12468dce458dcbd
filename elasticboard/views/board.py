"""Puts the views together, as the whole board or as one view alone."""

from collections.abc import Callable

from elasticboard.views.charts import Charts
from elasticboard.views.checkpoints import checkpoints, last_good
from elasticboard.views.controls import controls, own_result
from elasticboard.views.events import events
from elasticboard.views.hang import hang
from elasticboard.views.header import header, notices
from elasticboard.views.markup import Content, Html, join, tag
from elasticboard.views.node_charts import node_charts
from elasticboard.views.nodes import nodes, spares
from elasticboard.views.output import output
from elasticboard.views.parts import goes_to, link
from elasticboard.views.profiles import profiles
from elasticboard.views.queue import queue
from elasticboard.views.rank_detail import rank_detail
from elasticboard.views.rank_grid import rank_grid
from elasticboard.views.rank_table import rank_table
from elasticboard.views.rendezvous import rendezvous
from elasticboard.views.replay import replay
from elasticboard.views.scene import Scene, View
from elasticboard.views.time_split import time_split
from elasticboard.views.timeline import timeline
from elasticboard.views.training.charts import CurveCharts
from elasticboard.views.training.selection import training_charts
from elasticboard.views.training.view import training
from elasticboard.views.verdict import alarm, past_incidents, verdict

TABS: tuple[View, ...] = (
    "overview",
    "training",
    "hang",
    "ranks",
    "nodes",
    "rendezvous",
    "checkpoints",
    "events",
    "output",
    "jobs",
)
RESULT_SHOWN = 15.0  # seconds for which a view without the controls shows what became of a click


def logo() -> Html:
    bars = ((3, 18, "good"), (9.5, 11, "fault"), (16, 18, "good"))
    shapes = (tag(f"rect.{tone}", x=3, y=y, width=width, height=5, rx=1.5) for y, width, tone in bars)
    return tag("svg.logo", shapes, viewBox="0 0 24 24", role="img", aria_label="elasticboard")


def _overview(scene: Scene) -> Html:
    return tag(
        "div.columns",
        tag(
            "div.column",
            verdict(scene),
            queue(scene),
            spares(scene),
            not scene.job.imported and timeline(scene),
            past_incidents(scene),
        ),
        tag(
            "div.column",
            rank_grid(scene),
            controls(scene),
            not scene.job.imported and last_good(scene),
            time_split(scene),
            profiles(scene),
        ),
    )


def _ranks(scene: Scene) -> Html:
    return tag(
        "div.columns.even",
        tag("div.column", rank_grid(scene), rank_table(scene), profiles(scene)),
        tag("div.column", rank_detail(scene)),
    )


VIEWS: dict[View, Callable[[Scene], Html]] = {
    "overview": _overview,
    "training": training,
    "hang": hang,
    "ranks": _ranks,
    "nodes": nodes,
    "rendezvous": rendezvous,
    "checkpoints": checkpoints,
    "events": events,
    "output": output,
    "header": lambda scene: tag("div.card", header(scene)),
    "verdict": lambda scene: join(verdict(scene), queue(scene), spares(scene), past_incidents(scene)),
    "timeline": timeline,
    "controls": lambda scene: join(controls(scene), profiles(scene)),
    "replay": lambda scene: join(tag("div.card", replay(scene)), verdict(scene), timeline(scene)),
}
CHARTS: dict[View, Callable[[Scene], Charts | CurveCharts]] = {
    "nodes": node_charts,
    "training": training_charts,
}


def _latest_result(scene: Scene) -> Html:
    """Returns a toast on this person's latest click, for the views that have no controls."""
    recent = scene.attempts and scene.present.now - scene.attempts[-1].time < RESULT_SHOWN
    if not recent or scene.focus.view in ("overview", "controls"):
        return Html()
    return tag("div.card.toast", own_result(scene), data_key="toast")


def top_bar(*content: Content) -> Html:
    """Returns the bar with the logo, `content` and the theme switch."""
    theme = tag("button.small.theme", "◐", data_theme_switch=True, aria_label="Switch between light and dark")
    return tag("div.top", logo(), *content, theme, data_key="top")


def board(scene: Scene, content: Html, warnings: Html) -> Html:
    """Returns the whole board: `content` under the header and the tabs."""
    view = scene.focus.view
    tabs = (
        tag(
            "button",
            name.capitalize(),
            role="tab",
            aria_selected=str(name == view).lower(),
            **goes_to(scene, view=name, round=None),
        )
        for name in TABS
    )
    locked = scene.locked and tag("span.lock", "view only", data_tip=scene.locked)
    return join(
        top_bar(header(scene)),
        tag("nav", tag("div.tabs", tabs, role="tablist"), locked, replay(scene), data_key="nav"),
        tag("div.notices", warnings, notices(scene), view != "overview" and alarm(scene), data_key="notices"),
        tag("main", content, data_key=f"{scene.job.id} {view}"),
        _latest_result(scene),
    )


def single_view(scene: Scene, content: Html, warnings: Html, home: View) -> Html:
    """Returns one view with no frame. A link in it may lead to another, and then there is a way back."""
    back = scene.focus.view != home and tag("div", link(scene, f"← Back to the {home}", view=home))
    return join(
        tag("div.notices", warnings, notices(scene), data_key="notices"),
        tag("main", back, content, data_key=f"{scene.job.id} {scene.focus.view}"),
        _latest_result(scene),
    )
