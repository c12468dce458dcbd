"""Infers how a watched round or job ended from what its launcher did next."""

from collections.abc import Collection

from agent_plugin.monitor.evidence import signal_name
from elasticboard import events as ev
from elasticboard.diagnosis import is_effect
from elasticboard.state import Job

SILENT_NODE = 3.0  # seconds without a pulse, for a node that the launcher has gone on without


def first_failure(errors: dict[int, ev.Error], exits: Collection[ev.WorkerExited]) -> str:
    """Returns a sentence on the first failure of this node's ranks.

    It is empty where this node's ranks only suffered from a failure elsewhere.
    """
    raised = (
        f"rank {rank} raised {error.headline}" for rank, error in errors.items() if not is_effect(error)
    )
    died = (f"rank {end.rank} {end.how}" for end in exits if end.failed and end.rank not in errors)
    return next(raised, "") or next(died, "")


def restarted(
    job: Job | None,
    node: str,
    failure: str,
    exits: Collection[ev.WorkerExited],
    before: ev.RoundStarted,
    after: ev.RoundStarted,
) -> ev.RoundEnded:
    """Returns why the round `before` ended, now that the launcher has started `after`.

    `job` is None where there are no other nodes, or no log to ask.
    """
    spent, growth = after.restarts > before.restarts, after.world_size - before.world_size
    reason: ev.Reason = "worker_failed"
    detail = failure or "the launcher restarted the workers"
    if not failure and all(end.succeeded for end in exits):
        return ev.RoundEnded("finished", "succeed", "the workers finished, and the command started others")
    if not failure and growth:
        reason = "node_joined" if growth > 0 else "node_left"
        detail = f"the launcher went from {before.world_size} to {after.world_size} ranks"
    if not failure and growth < 0 and job:
        silent = tuple(
            name
            for name, agent in job.nodes.items()
            if name != node and agent.round == before.round and not agent.exited
            if job.heard - agent.heard > SILENT_NODE
        )
        if silent:
            detail = f"{', '.join(silent)} went silent, and {detail}"
            return ev.RoundEnded("node_lost", "restart", detail, spent, after.restarts, silent)
    return ev.RoundEnded(reason, "restart", detail, spent, after.restarts)


def how(returncode: int) -> str:
    """Returns a sentence on how the watched command ended."""
    if returncode < 0:
        return f"the command was killed by {signal_name(-returncode)}"
    return f"the command exited with code {returncode}"


def last_to_leave(job: Job, node: str, now: float) -> bool:
    """Whether no other node is still in the job."""
    gone = {(name, end.round) for end in job.all(ev.RoundEnded) for name in end.gone}
    present = (name for name, state in job.node_states(now).items() if state in ("active", "waiting"))
    return all(name == node or (name, job.nodes[name].round) in gone for name in present)


def joint_outcome(job: Job, own: ev.Outcome) -> ev.Outcome:
    """Returns the job's outcome, from this node's and those of the others in the last round.

    A node that left earlier does not count.
    """
    placements = job.round.placements.values() if job.round else ()
    reasons = {exited.reason for placement in placements if (exited := job.writers[placement.writer].exited)}
    return "failed" if own == "succeeded" and "failed" in reasons else own
