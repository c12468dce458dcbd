"""Hosts that disagree on the time."""

from collections.abc import Iterator

from elasticboard.events import ClockSkewed, Finding
from elasticboard.events.text import format_duration, plural
from elasticboard.state import Job

LISTED = 4
COMPARES_CLOCKS = ("c10d", "etcd3")


def skewed_clocks(job: Job) -> Iterator[Finding]:
    """Nothing shows which clock is right, so no rank is blamed."""
    told = {event.writer: event for event in job.all(ClockSkewed)}
    skewed = [told[life.writer] for life in job.nodes.values() if life.writer in told]
    skewed = sorted((event for event in skewed if event.ahead), key=lambda event: -abs(event.ahead))
    if not skewed:
        return
    offsets = [0.0, *(event.ahead for event in skewed)]
    config = job.config
    matters = config and config.backend in COMPARES_CLOCKS and config.min_nodes < config.max_nodes
    yield Finding(
        kind="clock_skew",
        severity="warning" if matters else "info",
        summary=f"The nodes' clocks are {format_duration(max(offsets) - min(offsets))} apart.",
        evidence=[
            *(
                f"{event.node} is {format_duration(abs(event.ahead))} "
                f"{'ahead of' if event.ahead > 0 else 'behind'} the job's first node."
                for event in skewed[:LISTED]
            ),
            *[f"So are {plural(len(skewed) - LISTED, 'more node')}."] * (len(skewed) > LISTED),
            "The log's times make up for it.",
            *["torch's rendezvous times its last call by the wall clock, so a round may form without a node."]
            * bool(matters),
        ],
        advice="Synchronise the hosts' clocks, with chrony or another NTP client.",
        round=job.round_number,
        nodes=sorted(event.node for event in skewed),
        time=min(event.time for event in skewed),
    )
