"""Finds the interruptions of a job's training, and splits each into detection, rendezvous and restart."""

from dataclasses import dataclass
from typing import Literal

from elasticboard import events as ev
from elasticboard.events.text import format_duration
from elasticboard.state.freezes import frozen_nodes
from elasticboard.state.job import Job
from elasticboard.state.round_time import stall_spans
from elasticboard.state.rounds import Round
from elasticboard.state.spans import merged
from elasticboard.state.steps import job_step, step_offsets

_PLANNED = ("node_joined", "node_left", "command")


@dataclass(frozen=True)
class Incident:
    """An interruption of training, from a fault to the next step, or to the next fault if that comes first.

    Times are in seconds.
    """

    round: int
    reason: ev.Reason | Literal["node_frozen"]
    detail: str
    spent: bool  # it cost one of --max-restarts
    time: float  # of the fault
    to_detect: float  # seconds; all of a freeze that ended no round
    to_rendezvous: float | None  # seconds from detection; None: there is no new round yet
    to_first_step: float | None  # seconds from the new round's start
    steps_lost: int | None

    @property
    def downtime(self) -> float | None:
        if self.to_rendezvous is None or self.to_first_step is None:
            return None
        return self.to_detect + self.to_rendezvous + self.to_first_step


def _detected_at(round: Round) -> float:
    """Returns when the reason for ending the round was detected."""
    return round.ending.time - round.ending.noticed_ago if round.ending else round.last_progress


def _first_failure(round: Round) -> float | None:
    """Returns when a worker first raised or died. A large job's old rounds are known by their pulses only."""
    times = [pulse.time - pulse.failed_ago for pulse in round.pulses.values() if pulse.failed_ago is not None]
    times += [event.time for event in round.raised.values()]
    times += [event.time for event in round.exits.values() if event.failed]
    return min(times, default=None)


def _fault_time(round: Round) -> float:
    """Returns when the trouble that ended the round began, which may be long before it was detected."""
    noticed, reason = _detected_at(round), round.ending.reason if round.ending else "node_lost"
    if reason in _PLANNED:
        return noticed
    failed = _first_failure(round)
    if reason in ("worker_failed", "node_excluded") and failed is not None:
        # A time-out is raised long after the hang that led to it.
        hangs = [start for start, end in stall_spans(round, noticed) if end >= min(failed, noticed)]
        return min(noticed, failed, *hangs)
    return min(noticed, round.last_progress) if round.steps else noticed


def _is_cut_short(job: Job, round: Round) -> bool:
    """Whether the round has ended before the job was done."""
    if round.ending:
        return round.ending.action not in ("succeed", "stop")
    if round is not job.round or any(event.time > round.started for event in job.all(ev.NoNodesLeft)):
        return True
    return bool(round.members) and set(round.members) <= {end.target for end in _requeues(job, round)}


def _requeues(job: Job, round: Round) -> list[ev.NodeEnded]:
    """Returns the ends of this round's nodes after which they went back into a scheduler's queue."""
    until = next((later.started for later in job.rounds if later.number > round.number), float("inf"))
    ends = (end for end in job.all(ev.NodeEnded) if round.started < end.time < until)
    return [end for end in ends if end.requeued and end.target in round.members]


def _why_without_ending(job: Job, round: Round) -> str:
    """Returns what has ended a round of which no node was left to tell."""
    if ends := [end for end in _requeues(job, round) if end.failed]:
        return f"no node was left after {ends[-1].target} {ends[-1].how}"
    return "every node of the round was lost"


def _ended_round(job: Job, index: int) -> Incident:
    """Returns the incident that ended the round at `index`."""
    round, later = job.rounds[index], job.rounds[index + 1 :]
    ending, noticed, fault = round.ending, _detected_at(round), _fault_time(round)
    to_first_step = steps_lost = None
    if later and later[0].first_step:
        to_first_step = max(0.0, later[0].first_step - later[0].started)
    elif later and _is_cut_short(job, later[0]):  # from there on, the outage is the next incident's
        to_first_step = max(0.0, _fault_time(later[0]) - later[0].started)
    elif later and (begun := later[0].under_way_since):
        to_first_step = begun - later[0].started
    if resumed := next((other for other in later if other.first_step), None):
        reached = job_step(job, round, round.steps) if round.steps else 0
        steps_lost = max(0, reached - step_offsets(job)[resumed.number])
    return Incident(
        round=round.number,
        reason=ending.reason if ending else "node_lost",
        detail=ending.detail if ending else _why_without_ending(job, round),
        spent=bool(ending and ending.spent),
        time=fault,
        to_detect=noticed - fault,
        to_rendezvous=max(0.0, later[0].started - noticed) if later else None,
        to_first_step=to_first_step,
        steps_lost=steps_lost,
    )


def _freezes(job: Job, round: Round, until: float) -> list[Incident]:
    """Returns an incident for each freeze of a node that the round has survived, or may yet survive."""
    if not round.is_under_way:
        return []
    began = round.first_step or round.started
    resumed = [
        (event.time - event.ago - event.lasted, event.time - event.ago, event.node)
        for event in job.all(ev.NodeResumed)
        if event.round == round.number and not event.workers_ran
    ]
    found = []
    for start, end in merged((start, min(end, until)) for start, end, _ in resumed if start > began):
        nodes = sorted({node for since, _, node in resumed if start <= since <= end})
        who = f"{nodes[0]} was" if len(nodes) == 1 else f"{len(nodes):,} nodes were"
        detail = f"{who} frozen for {format_duration(end - start)}"
        found.append(Incident(round.number, "node_frozen", detail, False, start, end - start, 0.0, 0.0, 0))
    if round is job.round and until == float("inf"):
        frozen = [item for item in frozen_nodes(job).values() if item.target in round.placements]
        if first := min((item for item in frozen if not item.workers_run), key=ev.order, default=None):
            detail = f"{first.target} is frozen"
            found.append(
                Incident(round.number, "node_frozen", detail, False, first.time, 0.0, None, None, None)
            )
    return found


def incidents(job: Job) -> list[Incident]:
    """Returns an incident for each round that ended before the job was done, and for each freeze.

    They never overlap.
    """
    if "incidents" not in job.memo:
        found = []
        for index, round in enumerate(job.rounds):
            if _is_cut_short(job, round):
                incident = _ended_round(job, index)
                found += [*_freezes(job, round, incident.time), incident]
            else:
                found += _freezes(job, round, round.ending.time if round.ending else float("inf"))
        job.memo["incidents"] = found
    return list(job.memo["incidents"])
