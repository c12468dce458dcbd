"""Exports the live and the newest jobs of the logs as Prometheus metrics."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from elasticboard.diagnosis import JobState
from elasticboard.events import NodeExcluded, Severity
from elasticboard.events.exclusions import Grounds
from elasticboard.events.health import Proof, Topic
from elasticboard.listing.summary import RECENT_FAILURE_FOR, Summary
from elasticboard.reading.feed import Moment
from elasticboard.state import (
    RUNNING,
    NodeState,
    current_step,
    excluded_nodes,
    goodput,
    gpu_devices,
    hardware_faults,
    last_good_checkpoint,
    latest_health,
    open_notices,
    skipped_steps,
    step_rate,
    work_at_risk,
)
from elasticboard.views.catalog import Catalog
from elasticboard.views.health_values import MEANINGS, health_values
from elasticboard.views.node_status import node_statuses

JOBS = 20  # besides the live ones; older ones would only be series that never change
ENDED_FOR = 120.0  # seconds for which an older job stays after its end, so that a scrape sees how it ended
NODES = 32  # of a job, the troubled ones first, whose devices get series; 8 GPUs and ports make 120
FRESH = 1.0  # seconds
_LABELS = ("job_id", "name")  # Prometheus keeps `job` for itself


def _checkpoint_time(moment: Moment) -> float | None:
    good = last_good_checkpoint(moment.job)
    return good[0].finished if good else None


def _rate(moment: Moment) -> float:
    return 0.0 if moment.finished or moment.state == "lost" else step_rate(moment.job)


_GAUGES: tuple[tuple[str, str, Callable[[Moment], float | None]], ...] = (
    ("rendezvous_version", "The latest completed rendezvous.", lambda at: at.job.round_number),
    ("world_size", "Ranks in the latest rendezvous.", lambda at: at.job.world_size),
    ("restarts", "Restarts used of the budget.", lambda at: at.job.restarts),
    ("restart_budget", "--max-restarts.", lambda at: at.job.config.max_restarts if at.job.config else None),
    ("step", "The script's step, counted across restarts.", lambda at: current_step(at.job)),
    ("steps_skipped", "Steps that GradScaler has skipped.", lambda at: skipped_steps(at.job)),
    ("steps_per_second", "The present step rate.", _rate),
    (
        "goodput_ratio",
        "The share of the job's life spent on steps that were kept.",
        lambda at: goodput(at.job),
    ),
    ("steps_at_risk", "Steps since the last good checkpoint.", lambda at: work_at_risk(at.job).steps),
    ("last_checkpoint_timestamp_seconds", "When the last good checkpoint was complete.", _checkpoint_time),
    ("last_heard_timestamp_seconds", "The time of the log's newest record.", lambda at: at.job.heard),
    ("excluded_nodes", "Nodes that are excluded, running or not.", lambda at: len(excluded_nodes(at.job))),
    ("damaged_lines", "Lines of the log that were skipped.", lambda at: at.job.damaged),
)
_TALLIES: tuple[tuple[str, str, str, tuple[str, ...], Callable[[Moment], Counter[str]]], ...] = (
    ("job_state", "1 for the job's state.", "state", get_args(JobState), lambda at: Counter([at.state])),
    (
        "nodes",
        "Nodes by state.",
        "state",
        get_args(NodeState),
        lambda at: Counter(at.job.node_states(at.now).values()),
    ),
    (
        "health_notices",
        "Open notices on the health of all nodes, by topic.",
        "topic",
        get_args(Topic),
        lambda at: Counter(notice.topic for own in open_notices(at.job).values() for notice in own),
    ),
    (
        "hardware_faults_total",
        "Proven faults of GPUs, by their proof.",
        "proof",
        get_args(Proof),
        lambda at: Counter(fault.proof for fault in hardware_faults(at.job)),
    ),
    (
        "exclusions_total",
        "Exclusions of nodes, by their grounds.",
        "grounds",
        get_args(Grounds),
        lambda at: Counter(event.grounds for event in at.job.all(NodeExcluded)),
    ),
)


def _family(name: str, text: str, *labels: str) -> GaugeMetricFamily | CounterMetricFamily:
    """Returns an empty counter for a name that ends in `_total`, as Prometheus has it, or else a gauge."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return kind(f"elasticboard_{name}", text, labels=(*_LABELS, *labels))


def _label(text: str) -> str:
    return text.encode(errors="replace").decode()  # a path need not be UTF-8


def _findings(moments: list[Moment]) -> Metric:
    """Returns the counts of active findings. A severity that has none gets a 0 with an empty kind."""
    gauge = _family("active_findings", "Active findings by severity and kind.", "severity", "kind")
    for moment in moments:
        for severity in get_args(Severity):
            kinds = Counter(
                item.kind for item in moment.findings if item.active and item.severity == severity
            )
            for kind, count in (kinds or {"": 0}).items():
                gauge.add_metric((moment.job.id, moment.job.name, severity, kind), count)
    return gauge


def _health(moments: list[Moment]) -> Iterator[Metric]:
    """Yields the latest readings of the nodes whose agents run."""
    families = {name: _family(name, text, "node", "device") for name, text in MEANINGS.items()}
    for moment in moments:
        if moment.finished:
            continue
        job, states = moment.job, moment.job.node_states(moment.now)
        running = [status.name for status in node_statuses(moment) if states[status.name] in RUNNING]
        for node in running[:NODES]:
            if reading := latest_health(job, node):
                for device, _, name, value in health_values(reading.health, gpu_devices(job, node)):
                    families[name].add_metric((job.id, job.name, _label(node), _label(device)), value)
    yield from (family for family in families.values() if family.samples)


class _Jobs(Collector):
    """Turns moments into Prometheus's gauges and counters."""

    def __init__(self, moments: list[Moment]) -> None:
        self._moments = moments

    def collect(self) -> Iterator[Metric]:
        for name, text, read in _GAUGES:
            gauge = _family(name, text)
            for moment in self._moments:
                if (value := read(moment)) is not None:
                    gauge.add_metric((moment.job.id, moment.job.name), value)
            yield gauge
        for name, text, label, keys, count in _TALLIES:
            gauge = _family(name, text, label)
            for moment in self._moments:
                counts = count(moment)
                for key in keys:
                    gauge.add_metric((moment.job.id, moment.job.name, key), counts[key])
            yield gauge
        yield _findings(self._moments)
        yield from _health(self._moments)


def _is_current(job: Summary, now: float) -> bool:
    """Whether a job is live, has just ended, or has lately fallen silent: an alert on it must not vanish."""
    return job.live or now - job.heard < (RECENT_FAILURE_FOR if job.state == "lost" else ENDED_FOR)


def metrics(catalog: Catalog) -> bytes:
    """Returns the metrics in Prometheus's text format. Reads the log, and raises LogError if it cannot."""
    now = time.time()
    summaries, entries = catalog.listing.summaries(FRESH), catalog.entries()
    wanted = {entry.id for entry in entries[:JOBS]}
    wanted |= {item.job for item in summaries if _is_current(item, now)}
    wanted -= {item.job for item in summaries if item.state == "unreadable"}
    listed = catalog.listed([entry for entry in entries if entry.id in wanted], FRESH)
    return generate_latest(_Jobs([item.moment for item in listed if item.moment]))
