"""Builds the evidence from a job. No other part of diagnosis asks how a job was observed."""

from dataclasses import fields
from operator import itemgetter

from elasticboard.diagnosis import thresholds
from elasticboard.diagnosis.evidence.errors import is_effect
from elasticboard.diagnosis.evidence.model import (
    Capability,
    Coverage,
    JobEvidence,
    RankEvidence,
    RoundEvidence,
)
from elasticboard.diagnosis.evidence.storage import unheard_ranks
from elasticboard.events import DEFAULT_HANG_TIMEOUT, Collective, Snapshot, user_frame
from elasticboard.events.backends import is_asynchronous
from elasticboard.state import Job, Round

MOST_UNSEEN = 1 << 16  # ranks; a process may claim any world size

_PROBED = Capability.QUEUES | Capability.STACKS | Capability.PROGRESS | Capability.AGENTS
_ATTACHED = Capability.STACKS | Capability.AGENTS
_IMPORTED = Capability.QUEUES | Capability.MESSAGES
_COVERAGE = {
    "probe": Coverage.WHOLE,
    "dump": Coverage.WHOLE,
    "text": Coverage.ONE_GROUP,
    "cut-dump": Coverage.CUT,
}
_WITHOUT_STACK = ("dump", "cut-dump", "text")


def job_evidence(job: Job, now: float) -> JobEvidence:
    """Returns what holds for all rounds of a job."""
    files, config = job.imported, job.config
    observed = _ATTACHED if job.mode == "attach" else _PROBED
    return JobEvidence(
        job=job,
        now=now,
        capabilities=_IMPORTED if files else observed,
        final=bool(files),
        own_agents=not files and job.mode == "run",
        from_dumps=bool(files and files.way == "dumps"),
        logged_timeout=bool(files and files.timed_out),
        world_size_stated=not files or files.sized,
        counters_frozen=bool(config and config.env.get("TORCH_NCCL_BLOCKING_WAIT") == "1"),
        hang_timeout=config.hang_timeout if config else DEFAULT_HANG_TIMEOUT,
    )


def round_evidence(whole: JobEvidence, round: Round) -> RoundEvidence:
    """Returns the evidence of one of the job's rounds."""
    vanished, unseen = _out_of_sight(whole.job, round) if whole.capabilities == _ATTACHED else ([], [])
    outlived = _outlived_their_round(round)
    hidden = {*vanished, *unseen, *unheard_ranks(whole.job, round), *outlived}
    left = {rank for rank, exited in round.exits.items() if exited.succeeded}
    left |= {rank for rank, snapshot in round.snapshots.items() if snapshot.reason == "exit"}
    left -= outlived
    reader = _RankReader(round)
    return RoundEvidence(
        **{item.name: getattr(whole, item.name) for item in fields(JobEvidence)},
        round=round,
        stalled={
            rank: reader.read(snapshot)
            for rank, snapshot in sorted(round.stalled.items(), key=itemgetter(0))
            if rank not in hidden and _still_holds(round, snapshot)
        },
        left=left,
        ended={rank: reader.read(round.snapshots[rank]) for rank in sorted(left & round.snapshots.keys())},
        vanished=vanished,
        unseen=unseen,
    )


def _out_of_sight(job: Job, round: Round) -> tuple[list[int], list[int]]:
    """Returns the ranks that `attach` has seen vanish, and those on hosts where it does not run."""
    observed: set[int] = set()
    for node, placement in round.placements.items():
        lag = job.heard - job.writers[placement.writer].heard
        if node in round.pulses and (job.detached or lag < thresholds.DETACHED_AFTER):
            observed.update(placement.ranks)
    everyone = range(min(round.world_size, len(observed) + MOST_UNSEEN))
    return sorted(observed - round.rank_pulses.keys()), sorted(set(everyone) - observed)


def _outlived_their_round(round: Round) -> set[int]:
    """Returns the ranks of lost nodes that have moved or ended since the job went on without them.

    A node that was frozen or cut off comes back to find its peers gone. Whatever its workers do then is an
    effect of that, and says nothing of why the round ended.
    """
    ending = round.ending
    if not ending or ending.reason != "node_lost":
        return set()
    lost = [rank for rank, worker in round.workers.items() if worker.node in ending.gone]
    return {rank for rank in lost if _last_change(round, rank) > ending.time}


def _last_change(round: Round, rank: int) -> float:
    """Returns when a rank last raised, ended its script or came to a standstill; 0 if it never did."""
    raised, exited, latest = round.raised.get(rank), round.exits.get(rank), round.snapshots.get(rank)
    times = [raised.time if raised else 0.0, exited.time if exited and exited.succeeded else 0.0]
    if latest:
        times.append(latest.time if latest.reason == "exit" else latest.time - latest.idle)
    return max(times)


def _still_holds(round: Round, snapshot: Snapshot) -> bool:
    """Whether a rank has not moved since this stall snapshot."""
    rank = snapshot.rank
    latest, raised, exited = round.snapshots[rank], round.raised.get(rank), round.exits.get(rank)
    if raised and raised.seq > snapshot.seq:  # it holds only if the wait itself failed, as on a time-out
        same_call = user_frame(raised.error.frames) == snapshot.where and latest.step == snapshot.step
        return is_effect(raised.error) and same_call
    if latest.reason == "exit" or (exited and exited.succeeded):
        return False
    if latest.issued != snapshot.issued or (latest.completed != snapshot.completed and not exited):
        return False
    node_pulse, pulse = round.pulses.get(snapshot.node), round.rank_pulses.get(rank)
    if not node_pulse or not pulse or node_pulse.seq < snapshot.seq:
        return True
    return pulse.issued == snapshot.issued and (pulse.completed == snapshot.completed or bool(exited))


class _RankReader:
    """Turns snapshots into `RankEvidence`. A list of operations that several ranks share is read once."""

    def __init__(self, round: Round) -> None:
        self._pulses = round.rank_pulses
        self._queues: dict[int, tuple[list[Collective], bool]] = {}  # by the identity of the operations

    def read(self, snapshot: Snapshot) -> RankEvidence:
        calls = snapshot.collectives
        if not (known := self._queues.get(id(calls))):
            pending = [call for call in calls if call.pending]
            asynchronous = bool(calls) and (
                is_asynchronous(calls[-1].backend) or any(is_asynchronous(call.backend) for call in pending)
            )
            known = self._queues[id(calls)] = pending, asynchronous
        queue, asynchronous = known
        if not calls and snapshot.init:
            asynchronous = is_asynchronous(snapshot.init.backend)
        idle, pulse = snapshot.idle, self._pulses.get(snapshot.rank)
        if pulse and pulse.issued == snapshot.issued and pulse.idle > idle:
            idle = pulse.idle
        return RankEvidence(
            snapshot.rank,
            snapshot,
            queue,
            Coverage.NONE if snapshot.withheld else _COVERAGE.get(snapshot.via, Coverage.NONE),
            snapshot.via not in _WITHOUT_STACK,
            asynchronous or snapshot.asynchronous,
            idle,
            snapshot.repeats > 0,
        )


def is_last_known_place(snapshot: Snapshot) -> bool:
    """Whether no stack could be taken, so that the snapshot shows only where the rank was last sampled."""
    return snapshot.via == "sample"


def has_probed_stack(snapshot: Snapshot) -> bool:
    """Whether the probe took the stack, which shows that the training thread had released the GIL."""
    return snapshot.via == "probe" and bool(snapshot.frames)
