"""The loss after a resume is far above what it was when the checkpoint was saved.

model.load_state_dict(state, strict=False)  # the keys begin with `module.`, so nothing is loaded
"""

from collections.abc import Iterator
from typing import NamedTuple

from elasticboard.diagnosis import thresholds
from elasticboard.diagnosis.evidence.model import RoundEvidence
from elasticboard.diagnosis.rules.silent.telling import place
from elasticboard.events import EarlierSave, Finding, Kind, LossAfterLoad, LossLevel
from elasticboard.state import Checkpoint, job_step


class Resume(NamedTuple):
    """A load, and how training stood when its file was saved."""

    load: Checkpoint
    step: int  # the job's
    world_size: int
    loss: LossLevel | None
    weights_only: bool = False
    earlier_job: str = ""  # its id, where another job has saved the file
    may_be_new: bool = False  # this job may begin something else from that job's weights


def check(evidence: RoundEvidence) -> Iterator[Finding]:
    # Only the latest resume counts: a script that loads again has begun afresh.
    for after in reversed(evidence.round.losses_after_loads.values()):
        loads = _loads_before(evidence, after)
        if resume := _of_own_save(evidence, loads) or _of_earlier_job(evidence, loads):
            if resume.loss and _has_jumped(resume.loss, after.loss, resume.world_size, evidence.world_size):
                yield _finding(after, resume, resume.loss)
            return


def _has_optimizer(load: Checkpoint) -> bool:
    return load.is_folder or bool(load.ended and load.ended.content in ("state", "optimizer"))


def _is_same_file(load: Checkpoint, save: Checkpoint) -> bool:
    if not (load.ended and save.ended):
        return False
    linked = load.ended.inode and (load.ended.inode, load.size) == (save.ended.inode, save.size)
    return load.path == save.path or bool(linked)


def _loads_before(evidence: RoundEvidence, after: LossAfterLoad) -> list[Checkpoint]:
    return [
        load
        for load in evidence.round.loads()
        if (load.rank, load.began.step, load.outcome) == (after.rank, after.step, "ok")
        # Amid training, weights alone are loaded to begin something new, such as fine-tuning from the best.
        if not after.step or _has_optimizer(load)
    ]


def _of_own_save(evidence: RoundEvidence, loads: list[Checkpoint]) -> Resume | None:
    """Returns the resume from a file that this job has saved. Of several, the newest save counts."""
    rounds = [round for round in evidence.job.rounds if round.number <= evidence.round.number]
    for round in reversed(rounds) if loads else ():
        for save in reversed([save for save in round.saves() if save.rank == loads[0].rank]):
            began = save.began
            for load in loads:
                if began.time < load.began.time and _is_same_file(load, save):
                    contents = {item.began.content for item in round.saves() if item.began.step == began.step}
                    step = job_step(evidence.job, round, began.step, began.time)
                    return Resume(load, step, round.world_size, began.loss, contents == {"weights"})
    return None


def _of_earlier_job(evidence: RoundEvidence, loads: list[Checkpoint]) -> Resume | None:
    """Returns the resume, before the first step, from a file that an earlier job in the log has saved."""
    round = evidence.round
    by_path = {load.path: load for load in loads if not load.began.step}
    saves = [item for item in evidence.job.all(EarlierSave) if item.round == round.number]
    if not (save := next((item for item in reversed(saves) if item.path in by_path), None)):
        return None
    counts_anew = any(item.step <= item.counted for item in round.numbered.values())
    may_be_new = counts_anew or not any(map(_has_optimizer, loads))
    load = by_path[save.path]
    return Resume(load, save.step, save.world_size, save.loss, earlier_job=save.job, may_be_new=may_be_new)


def _has_jumped(before: LossLevel, after: LossLevel, ranks_before: int, ranks_after: int) -> bool:
    """Whether the rise is beyond the loss's own noise, and beyond what another world size can explain."""
    if before.steps < thresholds.LOSS_LEVEL_STEPS:
        return False
    size = abs(before.median)
    rise = max(thresholds.LOSS_JUMP_SHARE * size, thresholds.LOSS_JUMP_SPREADS * before.spread)
    # A script that keeps its global batch accumulates more on fewer ranks, which may scale its loss.
    sizes = ranks_before, ranks_after
    rescaled = size * (max(sizes) / min(sizes) - 1)
    return after.median > max(before.highest, before.median + rise) + rescaled


def _finding(after: LossAfterLoad, resume: Resume, before: LossLevel) -> Finding:
    load, step = resume.load, resume.step
    facts = [
        f"These are the medians of rank {after.rank}'s loss over {before.steps} steps before the save at "
        f"step {step:,}, and over {after.loss.steps} after the load.",
        f"Before the save it was at most {before.highest:.4g}.",
    ]
    if resume.weights_only:
        facts.append("The checkpoint has weights, but no optimizer state.")
    if resume.earlier_job:
        facts.append(f"Job {resume.earlier_job} saved it.")
    if resume.may_be_new:
        facts.append("This job has not restored the optimizer, so it may be fine-tuning and not a resume.")
    return Finding(
        kind=Kind.LOSS_JUMPED,
        severity="info" if resume.may_be_new else "warning",
        locations=place(load.began.where, [after.rank], "loads the checkpoint"),
        summary=f"The loss jumped from {before.median:.4g} to {after.loss.median:.4g} after the resume "
        f"from {load.path}.",
        evidence=facts,
        advice="Check that the weights are really loaded (`strict=False` hides wrong keys), and that the "
        "optimizer, the scheduler and the position in the data are restored too.",
        time=load.began.time,
    )
