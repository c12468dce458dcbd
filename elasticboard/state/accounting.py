"""Splits a job's wall time into training, saves, downtime and so on, and computes its goodput."""

from dataclasses import astuple, dataclass

from elasticboard.state.incidents import incidents
from elasticboard.state.job import Job
from elasticboard.state.round_time import round_time, stall_spans
from elasticboard.state.spans import Span, clipped, length
from elasticboard.state.steps import job_step, step_offsets


@dataclass(frozen=True)
class TimeSplit:
    """Seconds by activity, which add up to the job's wall time."""

    training: float  # seconds in steps that were kept; all these fields are seconds
    other: float  # evaluation, and whatever else the script does besides steps and saves
    saves: float  # while they held training up
    startup: float  # until the first step began
    stalls: float  # in which ranks waited for one that was neither saving nor evaluating
    down: float  # from each incident until a step began again
    redone: float  # in steps that were lost

    @property
    def total(self) -> float:
        return float(sum(astuple(self)))

    def by_name(self) -> dict[str, float]:
        """Returns the parts under the labels that users see."""
        names = ("training", "evaluation and other", "saves", "start-up", "stalls", "down", "redone")
        return dict(zip(names, astuple(self), strict=True))


def _redone_seconds(job: Job) -> float:
    """Returns the seconds spent in steps that were lost when a later round resumed from an earlier step."""
    seconds, kept_until = 0.0, float("inf")
    for round in reversed(job.rounds):
        if round.ending and round.ending.reason == "finished":  # what follows is a watched command's next job
            kept_until = float("inf")
        if round.first_step:
            lost = min(round.steps, max(0, job_step(job, round, round.steps) - kept_until))
            seconds += round_time(round).training * lost / round.steps
            kept_until = min(kept_until, step_offsets(job)[round.number])
    return seconds


def _outages(job: Job, end: float) -> list[Span]:
    """Returns when the job was down.

    An incident lasts to the end of the next step, but that step counts as training, so it is left out.
    """
    step_began = {
        before.number: round_time(round).began
        for before, round in zip(job.rounds, job.rounds[1:], strict=False)
        if round.first_step
    }
    spans = []
    for incident in incidents(job):
        until = end if incident.downtime is None else incident.time + incident.downtime
        if incident.reason != "node_frozen":
            until = min(until, step_began.get(incident.round, until))
        spans.append((incident.time, until))
    return clipped(spans, job.started, end)


def time_split(job: Job) -> TimeSplit:
    """Returns how the job's wall time divides among its activities."""
    end = max(job.started, job.end.time if job.end else job.heard)
    trained = [round for round in job.rounds if round.first_step]
    begun = [round_time(round).began for round in trained] or [
        round.under_way_since for round in job.rounds if round.under_way_since
    ]
    begun_at = min(end, max(job.started, begun[0])) if begun else end
    outages = _outages(job, end)
    stalls = [
        span for round in trained for span in clipped(stall_spans(round, end), round.first_step or end, end)
    ]
    left = end - job.started

    def take(seconds: float) -> float:
        """Takes up to `seconds` from the time that is not yet accounted for, and returns how much.

        The parts come from different clocks and moments, so the last ones get what is left.
        """
        nonlocal left
        seconds = max(0.0, min(seconds, left))
        left -= seconds
        return seconds

    down = take(length(outages))
    startup = take(length([*outages, (job.started, begun_at)]) - down)
    redone = take(_redone_seconds(job))
    training = take(sum(round_time(round).training for round in trained) - redone)
    saves = take(sum(round_time(round).saves for round in job.rounds))
    stalled = take(length(outages + stalls) - down)
    return TimeSplit(training, left, saves, startup, stalled, down, redone)


def goodput(job: Job) -> float | None:
    """Returns the share of the job's wall time that went into steps that were kept, or None before the first
    step.
    """
    if not any(round.first_step for round in job.rounds):
        return None
    split = time_split(job)
    return split.training / split.total if split.total > 0 else None
