"""What restarts cost: steps across rounds, incidents and goodput."""

from dataclasses import dataclass

from elasticboard.events import Reason
from elasticboard.state.checkpoints import Checkpoint
from elasticboard.state.job import Job
from elasticboard.state.rounds import Round


def step_offsets(job: Job) -> dict[int, int]:
    """For each round, the job's step at which its workers began.

    A worker counts its own steps from 0. One that loads what this job saved at step n goes on from n.
    """
    offsets: dict[int, int] = job.memo.get("offsets", {})
    if offsets:
        return offsets
    saved_at: dict[str, int] = {}
    for round in job.rounds:
        resumed = (load.path for load in round.loads() if load.outcome == "ok" and not load.began.step)
        offset = offsets[round.number] = max((saved_at.get(path, 0) for path in resumed), default=0)
        for save in sorted(round.saves(), key=lambda save: save.began.step):
            if save.path and save.outcome == "ok":
                saved_at[save.path] = offset + save.began.step
    job.memo["offsets"] = offsets
    return offsets


def current_step(job: Job) -> int:
    """After a restart it stays where it was, until the workers have loaded a checkpoint or made a step."""
    offsets = step_offsets(job)
    return next((step for round in reversed(job.rounds) if (step := offsets[round.number] + round.steps)), 0)


def step_rate(job: Job) -> float:
    """Steps a second, now. 0 while training stands still."""
    if not (round := job.round) or round.ending:
        return 0.0
    fresh = [pulse for pulse in round.pulses.values() if job.heard - pulse.time < 5]  # not a frozen node's
    ranks = [rank for pulse in fresh for rank in pulse.ranks if rank.step_time]
    if not ranks or all(rank.idle > max(2.0, 3 * rank.step_time) for rank in ranks):
        return 0.0
    return len(ranks) / sum(rank.step_time for rank in ranks)


def last_good_checkpoint(job: Job) -> tuple[Checkpoint, int] | None:
    """The newest complete save that no later one has damaged, and the job's step in it.

    Of the files that one step wrote, the largest stands for the checkpoint.
    """
    offsets = step_offsets(job)
    spoiled: set[str] = set()
    for round in reversed(job.rounds):
        good: dict[str, Checkpoint] = {}  # by path, newest first
        step = None
        for save in sorted(round.saves(), key=lambda save: (save.began.step, save.began.id), reverse=True):
            if good and save.began.step != step:
                break
            step = save.began.step
            if save.outcome in ("failed", "interrupted"):
                spoiled.add(save.path)
            elif save.outcome == "ok" and save.path and save.path not in spoiled:
                good.setdefault(save.path, save)
        if good:
            save = next(iter(good.values()))
            # Without counted steps, all saves share step 0, and only the newest is known to be recent.
            if save.began.step:
                save = max(good.values(), key=lambda save: save.size or 0)
            return save, offsets[round.number] + save.began.step
    return None


@dataclass(frozen=True)
class Incident:
    """From the end of one round's training to the first step of a later one. Times are in seconds."""

    round: int
    reason: Reason
    detail: str
    spent: bool  # it cost one of --max-restarts
    time: float  # of the fault
    to_detect: float
    to_rendezvous: float | None  # from detection; None: there is no new round yet
    to_first_step: float | None  # from the new round's start
    steps_lost: int | None

    @property
    def downtime(self) -> float | None:
        if self.to_rendezvous is None or self.to_first_step is None:
            return None
        return self.to_detect + self.to_rendezvous + self.to_first_step


def _steps_lost(round: Round, resumed: Round, offsets: dict[int, int]) -> int:
    return min(round.steps, max(0, offsets[round.number] + round.steps - offsets[resumed.number]))


def incidents(job: Job) -> list[Incident]:
    """One for each round that ended before the job was done."""
    rounds, offsets, found = job.rounds, step_offsets(job), []
    for index, round in enumerate(rounds):
        ending, later = round.ending, rounds[index + 1 :]
        if (ending and ending.action in ("succeed", "stop")) or not (ending or later):
            continue
        noticed = ending.time - ending.noticed_ago if ending else round.last_progress
        planned = ending and ending.reason in ("node_joined", "node_left", "command")
        fault = noticed if planned or not round.steps else min(noticed, round.last_progress)
        resumed = next((other for other in later if other.first_step), None)
        found.append(
            Incident(
                round=round.number,
                reason=ending.reason if ending else "node_lost",
                detail=ending.detail if ending else "every node of the round was lost",
                spent=bool(ending and ending.spent),
                time=fault,
                to_detect=noticed - fault,
                to_rendezvous=max(0.0, later[0].started - noticed) if later else None,
                to_first_step=resumed.first_step - later[0].started
                if resumed and resumed.first_step
                else None,
                steps_lost=_steps_lost(round, resumed, offsets) if resumed else None,
            )
        )
    return found


def goodput(job: Job) -> float | None:
    """The share of the job's life that went into steps that were kept. None before the first step."""
    trained = [round for round in job.rounds if round.first_step]
    if not trained:
        return None
    offsets, useful = step_offsets(job), 0.0
    for round, resumed in zip(trained, [*trained[1:], None], strict=True):
        stalled = sum(
            stall.ended.lasted for stall in round.stalls.values() if stall.ended and stall.ended.resumed
        )
        kept = 1 - _steps_lost(round, resumed, offsets) / max(round.steps, 1) if resumed else 1.0
        useful += kept * max(0.0, round.last_progress - (round.first_step or 0.0) - stalled)
    life = (job.end.time if job.end else job.heard) - job.started
    return min(1.0, useful / life) if life > 0 else None
