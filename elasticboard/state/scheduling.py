"""Where each node stands with its scheduler: queued, running or ended."""

from elasticboard import events as ev
from elasticboard.state.job import Job

SchedulerWord = ev.NodeQueued | ev.NodeAllocated | ev.NodeEnded


def is_scheduled(job: Job) -> bool:
    """Whether a supervisor gets the job's nodes from a scheduler, such as Slurm or Kubernetes."""
    return bool(job.launcher and job.launcher.scheduler != "local")


def scheduled_nodes(job: Job) -> dict[str, SchedulerWord]:
    """Returns the scheduler's latest word on each node, by name. It includes nodes that have never run."""
    events: list[SchedulerWord]
    events = [*job.all(ev.NodeQueued), *job.all(ev.NodeAllocated), *job.all(ev.NodeEnded)]
    latest = {event.target: event for event in sorted(events, key=ev.order)}
    return dict(sorted(latest.items(), key=lambda item: (len(item[0]), item[0])))


def queued_nodes(job: Job) -> dict[str, ev.NodeQueued]:
    """Returns the nodes that wait in the scheduler's queue, by name."""
    nodes = {} if job.end else scheduled_nodes(job)
    return {name: event for name, event in nodes.items() if isinstance(event, ev.NodeQueued)}


def scheduler_outage(job: Job) -> ev.SchedulerUnreachable | None:
    """Returns the supervisor's word that the scheduler does not answer, unless it has answered since."""
    events = [*job.all(ev.SchedulerUnreachable), *job.all(ev.SchedulerRestored)]
    latest = max(events, key=ev.order, default=None)
    return latest if isinstance(latest, ev.SchedulerUnreachable) else None


def absent_nodes(job: Job) -> dict[str, ev.NodeQueued | ev.NodeEnded]:
    """Returns the nodes that are queued, or have ended against the job's wishes and not come back."""
    ended = {
        name: event
        for name, event in scheduled_nodes(job).items()
        if isinstance(event, ev.NodeEnded) and event.failed and not (job.end and job.end.time < event.time)
    }
    return {**ended, **queued_nodes(job)}


def has_supervisor(job: Job, now: float) -> bool:
    """Whether a supervisor has written to the log lately. A replay knows of one that wrote later."""
    supervisors = (state for state in job.writers.values() if not state.node)
    return any(state.unheard_for or not state.is_silent(now) for state in supervisors)
