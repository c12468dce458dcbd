"""Chooses the curves for the screen, names them, and puts their lines and marks together."""

from dataclasses import replace
from typing import NamedTuple

from elasticboard.events.measurements import AVERAGED
from elasticboard.views.parts import page_start
from elasticboard.views.scene import Scene
from elasticboard.views.training.charts import CurveChart, CurveCharts
from elasticboard.views.training.lines import Lines, thinned
from elasticboard.views.training.marks import marks, redone
from elasticboard.views.training.phase_bars import PHASES
from elasticboard.views.training.reuse import reused

PAGE = 10  # curves; each figure takes the browser about a tenth of a second to set up
REPORTED = 31  # in a report, which cannot page
FIRST_POINTS = 1_000  # of the wide chart's lines: about one for each pixel
POINTS = 400
MEMORY_SPAN = 0.1  # of its value, at least, on the axis; otherwise a few pages more would look like a leak
GIB = 1 / (1 << 30)


class _Known(NamedTuple):
    title: str
    unit: str = ""
    scale: float = 1.0  # from the measurement's unit to the chart's


# In the order of the screen. The script's own values come after the first of them.
_KNOWN = {
    "loss": _Known("Loss"),
    "grad_norm": _Known("Gradient norm"),
    "shard_grad_norm": _Known("Gradient norm of a shard"),
    "lr": _Known("Learning rate"),
    "step_time": _Known("Step time", "s"),
    "gpu_memory": _Known("GPU memory", "GiB", GIB),
    "gpu_memory_peak": _Known("Peak GPU memory", "GiB", GIB),
    "memory": _Known("Host memory", "GiB", GIB),
    **{AVERAGED + phase: _Known(f"Phase: {label}", "s") for phase, (label, _) in PHASES.items()},
}
_ORDER = list(_KNOWN)


def _known(name: str) -> _Known:
    """Returns how a name is shown. `lr/1` is a step's second learning rate."""
    first, _, index = name.rpartition("/")
    if first in _KNOWN and index.isdecimal() and len(index) == 1:
        return _KNOWN[first]._replace(title=f"{_KNOWN[first].title} {int(index) + 1}")
    return _KNOWN.get(name, _Known(name))


def _place(name: str) -> tuple[int, float, str]:
    """Returns a name's place. The first of each kind comes before the rest, so that one page has them all."""
    if name in _KNOWN:
        return 0, _ORDER.index(name), name
    return 2 if _known(name).title != name else 1, 0, name


def matching_names(scene: Scene) -> list[str]:
    """Returns the names of the curves that fit the search, in order. Phases are shown only when asked for."""
    search = scene.focus.curves.strip().lower()
    names = sorted(scene.moment.curves().by_name, key=_place)
    if not search:
        return [name for name in names if not name.startswith(AVERAGED)]
    return [name for name in names if search in name.lower() or search in _known(name).title.lower()]


def page_of(scene: Scene, count: int) -> tuple[int, int]:
    """Returns the index of the page's first curve, and the size of a page."""
    size = PAGE if scene.interactive else REPORTED
    return page_start(scene.focus.offset, size, count), size


@reused
def training_charts(scene: Scene) -> CurveCharts:
    """Returns the charts of the Training view."""
    focus, by_time = scene.focus, scene.focus.axis == "time"
    zoom = focus.span if focus.span and focus.span[0] < focus.span[1] else None
    lines = Lines(scene.moment, by_time)
    rank = Lines(scene.moment, by_time, [focus.rank]) if focus.rank is not None else None
    other = Lines(scene.versus, by_time) if scene.versus else None
    delay = lines.first_time - other.first_time if other else 0.0  # so that both jobs begin together
    if zoom:
        lines.read_finer(zoom)
        if rank:
            rank.read_finer(zoom)
        if other:
            other.read_finer((zoom[0] - delay, zoom[1] - delay) if by_time else zoom)

    def chart(name: str, most: int) -> CurveChart:
        title, unit, scale = _known(name)
        kept, discarded = lines.of(name, scale)
        rank_kept, rank_discarded = rank.of(name, scale) if rank else ([], [])
        beside = other.of(name, scale, delay)[0] if other else []
        return CurveChart(
            name,
            title,
            unit,
            kept=thinned(kept, most, zoom),
            discarded=thinned(discarded, most, zoom),
            rank=thinned(rank_kept, most, zoom),
            rank_discarded=thinned(rank_discarded, most, zoom),
            other=thinned(beside, most, zoom),
            latest=kept[-1] if kept else None,
            least_span=MEMORY_SPAN if unit == "GiB" else CurveChart.least_span,
        )

    names = matching_names(scene)
    first, size = page_of(scene, len(names))
    page = names[first : first + size]
    charts = CurveCharts(
        scene.job.id,
        tuple(chart(name, FIRST_POINTS if name == page[0] else POINTS) for name in page),
        by_time=by_time,
        log_scale=focus.scale == "log",
        zoom=zoom,
        zoomed_by_hand=focus.dragged,
        rank_label=f"Rank {focus.rank}" if rank else "",
        other_label=scene.versus.job.id if scene.versus else "",
    )
    return replace(charts, marks=marks(lines, charts.extent, zoom), redone=redone(lines))
