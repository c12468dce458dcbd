"""Finds the frozen nodes of an embedded cluster."""

from elasticboard import events as ev
from elasticboard.state.job import Job


def frozen_nodes(job: Job) -> dict[str, ev.NodeFrozen]:
    """Returns the nodes that the launcher has stopped or found stopped, until they wake or end."""
    changes: list[tuple[ev.Event, str, ev.NodeFrozen | None]] = []
    changes += [(event, event.target, event) for event in job.all(ev.NodeFrozen)]
    changes += [(event, event.target, None) for event in job.all(ev.NodeThawed)]
    # A peer calls a frozen node lost. Only the launcher sees its processes end.
    changes += [(event, event.target, None) for event in job.all(ev.NodeLost) if not event.node]
    for result in job.all(ev.CommandResult):
        name = result.command.node
        if result.done and result.command.verb == "freeze":
            changes.append((result, name, ev.NodeFrozen(name, time=result.time, round=result.round)))
        elif result.done and result.command.verb == "thaw":
            changes.append((result, name, None))
    latest = {name: freeze for _, name, freeze in sorted(changes, key=lambda change: change[0].order)}
    return {
        name: freeze
        for name, freeze in latest.items()
        if freeze and (name not in job.nodes or job.nodes[name].heard <= freeze.time)
    }
