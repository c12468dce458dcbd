"""Works out the job's step as the script numbers it. A worker itself counts from 0 in every round."""

from elasticboard.events import StepNumbered
from elasticboard.events.pulses import KEPT_AT_LEAST_EVERY
from elasticboard.state.checkpoint_files import Files
from elasticboard.state.checkpoints import Checkpoint
from elasticboard.state.job import Job
from elasticboard.state.resuming import files_of, opening_loads, state_loads
from elasticboard.state.rounds import Round

BACKGROUND_LAG = 100  # steps that may pass before a background thread begins its save

_FileKey = str | tuple[int, int | None]


def _keys(item: Checkpoint) -> list[_FileKey]:
    """Returns what a file is known by: its path, and its inode and size, which a link to it shares."""
    return [item.path, (item.ended.inode, item.size)] if item.ended and item.ended.inode else [item.path]


def _offset(event: StepNumbered) -> int:
    return max(0, event.step - event.counted)


def _numbers(round: Round) -> list[StepNumbered]:
    return [event for _, event in sorted(round.numbered.items())]


def _saved_step(loads: list[Checkpoint], saved_at: dict[_FileKey, int]) -> int:
    return max((saved_at.get(key, 0) for load in loads for key in _keys(load)), default=0)


def _starting_step(round: Round, saved_at: dict[_FileKey, int]) -> int:
    """Returns the job's step at which a round began.

    It uses the best of four sources: a framework, this job's own save, the optimizer, a loaded number.
    """
    first = next(iter(_numbers(round)), None)
    if first and first.source != "optimizer" and not first.counted:
        return first.step
    by_optimizer = _offset(first) if first and first.source == "optimizer" else None
    loads = [load for load in opening_loads(round) if load.outcome == "ok"]
    whole = [load for load in loads if load.ended and load.ended.content in ("state", "optimizer")]
    by_save = _saved_step(whole, saved_at) or _saved_step(loads, saved_at)  # `best.pt` may be read too
    if by_save or by_optimizer:
        return max(by_save, by_optimizer or 0)  # an optimizer does not count the steps that were skipped
    claimed = max((load.ended.own_step or 0 for load in state_loads(round) if load.ended), default=0)
    if not claimed:
        return 0
    # The number may be that of pretrained weights. The script's own saves tell, or else a fresh optimizer.
    saved_offsets = {
        save.began.own_step - save.began.step for save in round.saves() if save.began.own_step is not None
    }
    starts_anew = by_optimizer == 0 or not saved_offsets.isdisjoint((0, -1))
    return 0 if starts_anew and claimed not in saved_offsets else claimed


def _step_of(round: Round, offset: int, files: Files) -> int:
    """Returns the job's step in a checkpoint, given the step at which its round began."""
    step = _numbered(round, offset, files.counted, files.saves[0].began.time)
    if not files.in_background:
        return step
    own = (save.began.own_step for save in files.saves if save.began.own_step is not None)
    return next((number for number in own if max(offset, step - BACKGROUND_LAG) <= number <= step), step)


def _numbered(round: Round, offset: int, counted: int, time: float) -> int:
    """Returns the job's step for a worker's own count at a time.

    A script may number its steps anew within a round, as when it runs a second Trainer.
    """
    for event in _numbers(round):
        if event.source != "optimizer" and event.time <= time:
            offset = event.step - event.counted
    return max(0, offset + counted)


def step_offsets(job: Job) -> dict[int, int]:
    """Returns the job's step at which each round's workers began."""
    offsets: dict[int, int] = job.memo.get("offsets", {})
    if offsets:
        return offsets
    saved_at: dict[_FileKey, int] = {}
    for round in job.rounds:
        offset = offsets[round.number] = _starting_step(round, saved_at)
        for files in files_of(job, round) if round is not job.round else ():
            step = _step_of(round, offset, files)
            for save in files.paths.values():
                if save.outcome == "ok":
                    saved_at.update(dict.fromkeys(_keys(save), step))
    job.memo["offsets"] = offsets
    return offsets


def job_step(job: Job, round: Round, counted: int, time: float = float("inf")) -> int:
    """Returns the job's step for a worker's own count in that round, at a time; by default the latest."""
    return _numbered(round, step_offsets(job)[round.number], counted, time)


def checkpoint_step(job: Job, round: Round, files: Files) -> int:
    """Returns the job's step in a checkpoint that this round has saved."""
    return _step_of(round, step_offsets(job)[round.number], files)


def current_step(job: Job) -> int:
    """Returns the step that the job is at.

    After a restart it stays where it was, until the workers have loaded a checkpoint or made a step.
    """
    for round in reversed(job.rounds):
        step = job_step(job, round, round.steps)
        if step or round.steps:
            return step
    return 0


def rank_lags(round: Round) -> dict[int, int]:
    """Returns how many steps each rank with a pulse is behind the foremost.

    Nodes pulse at different times, and a history keeps few pulses, so a rank that was moving is credited
    with the steps that it can have made since.
    """
    latest, lags = round.span[1], {}
    for pulse in round.pulses.values():
        since = min(latest - pulse.time, KEPT_AT_LEAST_EVERY)
        for rank in pulse.ranks:
            credit = 0
            if rank.rank not in round.exits and rank.idle < max(1.0, 2 * rank.step_time):
                credit = 1 + int(1.5 * (since + 0.5) / rank.step_time) if rank.step_time else round.steps
            known = max(rank.step + credit, round.logged_steps.get(rank.rank, 0))
            lags[rank.rank] = max(0, round.steps - known)
    return lags


def rank_steps(job: Job, round: Round) -> dict[int, int]:
    """Returns the job's step on each rank of a round.

    The foremost is the one that the job is said to be at.
    """
    front = current_step(job) if round.number == job.round_number else job_step(job, round, round.steps)
    lags = rank_lags(round)
    ranks = (rank for placement in round.placements.values() for rank in placement.ranks)
    return {rank: max(0, front - lags.get(rank, 0)) for rank in (*ranks, *round.workers)}


def skipped_steps(job: Job) -> int:
    """Returns how many of the job's steps GradScaler has skipped, over all rounds."""
    return sum(map(_skipped, job.rounds))


def _skipped(round: Round) -> int:
    return max((pulse.ranks[0].skipped for pulse in round.pulses.values()), default=0)


def step_rate(job: Job) -> float:
    """Returns the current steps per second, or 0 while training stands still."""
    if not (round := job.round) or round.ending:
        return 0.0
    fresh = [pulse for pulse in round.pulses.values() if job.heard - pulse.time < 5]  # not a frozen node's
    ranks = [rank for pulse in fresh for rank in pulse.ranks if rank.step_time]
    if not ranks or all(rank.idle > max(2.0, 3 * rank.step_time) for rank in ranks):
        return 0.0
    return len(ranks) / sum(rank.step_time for rank in ranks)
