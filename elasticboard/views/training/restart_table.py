"""The loss on either side of each restart, in figures."""

import math
from statistics import fmean

from elasticboard import state
from elasticboard.events.text import plural
from elasticboard.views.markup import Content, Html, tag
from elasticboard.views.parts import card, goes_to, link, table, when
from elasticboard.views.scene import Scene
from elasticboard.views.training.charts import format_value
from elasticboard.views.training.marks import Restart, restarts

ROWS = 8  # the latest restarts
COMPARED = 20  # steps on each side, at most: enough to even out the batches, too few for much learning
SAME_STEPS = 5  # that must have been made twice, for the two attempts to be compared
ZOOM_STEPS = 50  # on each side of the redone steps, at least

_Points = list[state.Point]


def _sides(item: Restart, before: state.Curve, after: state.Curve) -> tuple[_Points, _Points]:
    """Returns the points to compare: both attempts at the same steps, or else those around the restart.

    A job that starts again from step 0 repeats its first losses, and yet its loss has jumped.
    """
    count = max(1, COMPARED // after.stride)
    first = after.points[:count]
    again = [point for point in before.points if first[0].step <= point.step <= first[-1].step]
    if item.resumed and again and len(again) >= min(SAME_STEPS, count):
        return again, [point for point in first if point.step <= again[-1].step]
    return before.points[-count:], first


def _mean(points: _Points) -> float:
    return (
        math.nan if any(point.not_finite is not None for point in points) else fmean(p.mean for p in points)
    )


def _loss(points: _Points, stride: int) -> Html:
    first, last = points[0].step, points[-1].step + stride - 1
    steps = f"steps {first:,}–{last:,}" if last > first else f"step {first:,}"
    return tag("td.number", tag("b", format_value(_mean(points))), tag("small", steps))


def _percent(change: float) -> str:
    if not math.isfinite(change):
        return "–"
    return f"{change:+,.0%}" if round(change, 2) else "0%"


def _row(scene: Scene, item: Restart, losses: dict[int, state.Curve]) -> Html:
    cells: Content = [tag("td.number", "–")] * 3
    if (before := losses.get(item.before.number)) and (after := losses.get(item.round.number)):
        old, new = _sides(item, before, after)
        change = (_mean(new) - _mean(old)) / abs(_mean(old)) if _mean(old) else math.nan
        cells = _loss(old, before.stride), _loss(new, after.stride), tag("td.number", _percent(change))
    margin = max(ZOOM_STEPS, item.lost // 2)
    span = max(0, item.resumed - margin), item.resumed + item.lost + margin
    zoom = {"axis": "step", "span": span, "dragged": False}
    return tag(
        "tr",
        tag(
            "td.wide",
            link(scene, f"v{item.round.number} from step {item.resumed:,}", **zoom),
            tag(
                "small",
                when(item.round.started, scene.now),
                item.lost > 0 and f", {plural(item.lost, 'step')} lost",
            ),
        ),
        cells,
        data_key=item.round.number,
        **goes_to(scene, **zoom),
    )


def restart_table(scene: Scene) -> Html:
    """Returns the card, or nothing for a job that has no restart or no loss."""
    found = restarts(scene.job)
    curves = scene.moment.curves().by_name.get("loss", ())
    losses = {curve.round: curve for curve in curves if curve.points and not curve.own_steps}
    if not found or not losses:
        return Html()
    rows = (_row(scene, item, losses) for item in reversed(found[-ROWS:]))
    return card(
        "restarts",
        ("Loss across restarts", scene.interactive and tag("small", "click one to zoom in")),
        table(("Restart", ">Before", ">After", ">Change"), rows),
        tools=len(found) > ROWS and tag("span.muted", f"the latest {ROWS} of {len(found):,}"),
    )
