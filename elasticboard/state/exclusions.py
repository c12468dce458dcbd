"""Finds the nodes that are excluded, and those that stay in the job in spite of a fault."""

from elasticboard import events as ev
from elasticboard.state.job import Job


def _latest(job: Job) -> dict[str, ev.NodeExcluded | ev.NodeKept]:
    """Returns the latest event on each node that has not been readmitted since."""
    events: list[ev.NodeExcluded | ev.NodeKept | ev.NodeReadmitted]
    events = [*job.all(ev.NodeExcluded), *job.all(ev.NodeKept), *job.all(ev.NodeReadmitted)]
    latest = {event.target: event for event in sorted(events, key=ev.order)}
    return {name: event for name, event in latest.items() if not isinstance(event, ev.NodeReadmitted)}


def excluded_nodes(job: Job) -> dict[str, ev.NodeExcluded]:
    """Returns why each excluded node is out, by name. Its agent need not be running."""
    return {name: event for name, event in _latest(job).items() if isinstance(event, ev.NodeExcluded)}


def kept_nodes(job: Job) -> dict[str, ev.NodeKept]:
    """Returns the nodes that would be excluded if they could be, by name."""
    return {name: event for name, event in _latest(job).items() if isinstance(event, ev.NodeKept)}
