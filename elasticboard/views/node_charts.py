"""Charts one node's health over time."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from elasticboard import events as ev
from elasticboard.reading.feed import Moment
from elasticboard.state import Job, gpu_devices, hardware_faults
from elasticboard.views.charts import Chart, Charts, Line, Mark, thinned
from elasticboard.views.health_values import health_values
from elasticboard.views.node_status import chosen_node, node_statuses
from elasticboard.views.scene import Scene

MARKS = 100  # of each kind, the latest; more would hide the lines
GIB = 1 / (1 << 30)
PERCENT = 100.0


@dataclass(frozen=True)
class _Plan:
    """Which values a chart shows."""

    title: str
    unit: str
    scale: float  # from the value's unit to the chart's
    labels: dict[str, str]  # by the value's name; an empty one stands for the device
    limit: str = ""  # the name of the value that bounds the others
    top: float | None = None
    low_is_bad: bool = False


_CPU_LABELS = {
    "cpu_throttled_ratio": "throttled",
    "cpu_pressure_ratio": "CPU",
    "memory_pressure_ratio": "memory",
    "io_pressure_ratio": "I/O",
}
_PLANS = (
    _Plan("GPU use", "%", PERCENT, {"gpu_utilization_ratio": ""}, top=100),
    _Plan("GPU memory", "GiB", GIB, {"gpu_memory_used_bytes": ""}, limit="gpu_memory_size_bytes"),
    _Plan("GPU power", "W", 1, {"gpu_power_watts": ""}),
    _Plan("GPU temperature", "°C", 1, {"gpu_temperature_celsius": ""}),
    _Plan("Host memory", "GiB", GIB, {"host_memory_used_bytes": "used"}, limit="host_memory_limit_bytes"),
    _Plan("CPU throttling and pressure", "%", PERCENT, _CPU_LABELS, top=100),
    _Plan("Port errors", "", 1, {"port_errors_total": ""}),
)
_DISK = _Plan("Free on", "GiB", GIB, {"disk_free_bytes": "free"}, low_is_bad=True)

# A value's name -> its device -> its value in each reading.
_Series = dict[str, dict[str, list[float | None]]]


def _chart(plan: _Plan, times: tuple[float, ...], series: _Series) -> Chart | None:
    def scaled(values: list[float | None]) -> tuple[float | None, ...]:
        return tuple(None if value is None else round(value * plan.scale, 3) for value in values)

    lines: list[Line] = []
    for name, label in plan.labels.items():
        for device, values in series.get(name, {}).items():
            number = device.removeprefix("GPU ")
            colour = int(number) if name.startswith("gpu_") else len(lines)
            lines.append(Line(label or device, scaled(values), colour=colour))
    if not lines:
        return None
    if limits := list(series.get(plan.limit, {}).values()):
        highest = max(limits, key=lambda values: values[-1] or 0)
        lines.append(Line("limit", scaled(highest), is_limit=True))
    chart = Chart(plan.title, plan.unit, times, tuple(lines), plan.top)
    return thinned(chart, min if plan.low_is_bad else max)


def _charts(times: tuple[float, ...], series: _Series) -> Iterator[Chart | None]:
    yield from (_chart(plan, times, series) for plan in _PLANS)
    # Each disk has its own, since one may be a thousand times the size of another.
    for path, free in series.get("disk_free_bytes", {}).items():
        yield _chart(replace(_DISK, title=f"Free on {path}"), times, {"disk_free_bytes": {path: free}})


def _marks(job: Job, node: str) -> Iterator[Mark]:
    """Yields the node's faults and exclusions, and the job's restarts."""
    for fault in hardware_faults(job, node)[-MARKS:]:
        yield Mark(fault.time, "fault", fault.describe())
    for end in [end for end in job.all(ev.WorkerExited) if end.node == node and end.failed][-MARKS:]:
        yield Mark(end.time, "fault", end.describe())
    events: list[ev.NodeExcluded | ev.NodeReadmitted]
    events = [*job.all(ev.NodeExcluded), *job.all(ev.NodeReadmitted)]
    for event in [event for event in events if event.target == node][-MARKS:]:
        yield Mark(event.time, "exclusion", event.describe())
    for round in job.rounds[1:][-MARKS:]:
        yield Mark(round.started, "restart", f"Workers restarted in rendezvous version {round.number}")


def node_charts(scene: Scene) -> Charts:
    """Returns the charts of the node in focus."""
    status = chosen_node(node_statuses(scene.moment), scene.focus.node)
    return charts_of(scene.moment, status.name) if status else Charts()


def charts_of(moment: Moment, node: str) -> Charts:
    """Returns a chart for each kind of figure that a node has reported."""
    job = moment.job
    readings, devices = moment.health_history(node), gpu_devices(job, node)
    if len(readings) < 2:
        return Charts()
    series: _Series = defaultdict(dict)
    for row, reading in enumerate(readings):
        for device, _, name, value in health_values(reading.health, devices):
            if device not in series[name]:
                series[name][device] = [None] * len(readings)
            series[name][device][row] = value
    times = tuple(reading.time for reading in readings)
    # The job is the subject, so that the same stretch of time can be compared from node to node.
    return Charts(job.id, tuple(filter(None, _charts(times, series))), tuple(_marks(job, node)))
