"""Compares a job's log with what benchmarks.chaos did to it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from benchmarks.injected import Hit
from elasticboard import events as ev
from elasticboard.state import Job
from elasticboard.state.nodes import WriterState


@dataclass
class Deeds:
    """What was done to the job from outside."""

    commands: list[ev.CommandResult] = field(default_factory=list)
    killed_workers: list[ev.WorkerStarted] = field(default_factory=list)
    broken: dict[int, tuple[str, float]] = field(default_factory=dict)  # each GPU's fault, and its time


def gpu_of(agent: WriterState) -> int:
    return int(agent.started.env["CUDA_VISIBLE_DEVICES"])


def _unlogged_faults(job: Job, deeds: Deeds) -> Iterator[str]:
    losses = job.all(ev.NodeLost)
    for result in deeds.commands:
        name = result.command.node
        if result.command.verb == "kill" and not any(
            loss.target == name and abs(loss.time - result.time) < 5 for loss in losses
        ):
            yield f"no loss is logged for {result.describe()}"
    rounds = {round.number: round for round in job.rounds}
    for worker in deeds.killed_workers:
        if worker.rank not in rounds[worker.round].exits and job.writers[worker.writer].exited:
            yield f"no exit is logged for rank {worker.rank} of version {worker.round}"


def _unexplained_rounds(job: Job) -> Iterator[str]:
    lost = {(loss.target, loss.pid) for loss in job.all(ev.NodeLost)}
    for round in job.rounds:
        placements = round.placements.values()
        if len({placement.world_size for placement in placements}) > 1 or len(
            {placement.ranks for placement in placements}
        ) < len(placements):
            yield f"the nodes of version {round.number} disagree"
        lives = [job.writers[placement.writer] for placement in placements]
        if not round.ending and not all(
            life.exited or (life.node, life.started.pid) in lost for life in lives
        ):
            yield f"nothing says why version {round.number} ended"


def _needless_restarts(job: Job, deeds: Deeds, hits: list[Hit]) -> Iterator[str]:
    """A proven fault of a GPU may cost a restart only where its node had to stay."""
    costly = {worker.pid for worker in deeds.killed_workers}
    costly |= {hit.pid for hit in hits if hit.fault not in ("xid", "ecc")}
    kept = {event.writer for event in job.all(ev.NodeKept)}
    for round in job.rounds:
        explained = any(worker.pid in costly or worker.writer in kept for worker in round.workers.values())
        if round.ending and round.ending.spent and not explained:
            yield f"version {round.number} spent a restart: {round.ending.detail}"


def _wrong_exclusions(job: Job, deeds: Deeds) -> Iterator[str]:
    for event in (*job.all(ev.NodeExcluded), *job.all(ev.NodeKept)):
        fault = deeds.broken.get(gpu_of(job.writers[event.writer]))
        if not fault or event.time < fault[1]:
            yield f"a healthy node was blamed: {event.describe()}"
    for event in job.all(ev.NodeExcluded):
        for round in job.rounds:
            if event.target in round.placements and round.started > event.time:
                yield f"{event.target} was excluded, and is in version {round.number}"


def audit(job: Job, deeds: Deeds, hits: list[Hit]) -> list[str]:
    """Returns what the job did wrong, and what its log fails to explain."""
    return [
        *_wrong_exclusions(job, deeds),
        *_needless_restarts(job, deeds, hits),
        *_unlogged_faults(job, deeds),
        *_unexplained_rounds(job),
    ]
