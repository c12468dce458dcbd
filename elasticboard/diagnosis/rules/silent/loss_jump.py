"""The loss after a resume is far above what it was when the checkpoint was saved.

model.load_state_dict(state, strict=False)  # the keys begin with `module.`, so nothing is loaded
"""

from collections.abc import Iterator

from elasticboard.diagnosis import thresholds
from elasticboard.diagnosis.evidence.model import RoundEvidence
from elasticboard.diagnosis.rules.silent.telling import place
from elasticboard.events import Finding, Kind, LossAfterLoad, LossLevel
from elasticboard.state import Checkpoint, Round, job_step


def check(evidence: RoundEvidence) -> Iterator[Finding]:
    # Only the latest resume counts: a script that loads again has begun afresh.
    for after in reversed(evidence.round.losses_after_loads.values()):
        if resumed := _resumed_from(evidence, after):
            load, saved_in, save = resumed
            if save.began.loss and _has_jumped(save.began.loss, after.loss, saved_in, evidence.round):
                yield _finding(evidence, after, load, saved_in, save, save.began.loss)
            return


def _is_same_file(load: Checkpoint, save: Checkpoint) -> bool:
    if not (load.ended and save.ended):
        return False
    linked = load.ended.inode and (load.ended.inode, load.size) == (save.ended.inode, save.size)
    return load.path == save.path or bool(linked)


def _resumed_from(
    evidence: RoundEvidence, after: LossAfterLoad
) -> tuple[Checkpoint, Round, Checkpoint] | None:
    """Returns a load, and this job's save of that file with its round. Of several, the newest save counts."""
    loads = [
        load
        for load in evidence.round.loads()
        if (load.rank, load.began.step, load.outcome) == (after.rank, after.step, "ok")
        # Amid training, weights alone are loaded to begin something new, such as fine-tuning from the best.
        if not after.step or load.is_folder or (load.ended and load.ended.content in ("state", "optimizer"))
    ]
    rounds = [round for round in evidence.job.rounds if round.number <= evidence.round.number]
    for round in reversed(rounds) if loads else ():
        for save in reversed([save for save in round.saves() if save.rank == after.rank]):
            for load in loads:
                if save.began.time < load.began.time and _is_same_file(load, save):
                    return load, round, save
    return None


def _has_jumped(before: LossLevel, after: LossLevel, saved_in: Round, round: Round) -> bool:
    """Whether the rise is beyond the loss's own noise, and beyond what another world size can explain."""
    if before.steps < thresholds.LOSS_LEVEL_STEPS:
        return False
    size = abs(before.median)
    rise = max(thresholds.LOSS_JUMP_SHARE * size, thresholds.LOSS_JUMP_SPREADS * before.spread)
    # A script that keeps its global batch accumulates more on fewer ranks, which may scale its loss.
    sizes = saved_in.world_size, round.world_size
    rescaled = size * (max(sizes) / min(sizes) - 1)
    return after.median > max(before.highest, before.median + rise) + rescaled


def _finding(
    evidence: RoundEvidence,
    after: LossAfterLoad,
    load: Checkpoint,
    saved_in: Round,
    save: Checkpoint,
    before: LossLevel,
) -> Finding:
    step = job_step(evidence.job, saved_in, save.began.step, save.began.time)
    contents = {item.began.content for item in saved_in.saves() if item.began.step == save.began.step}
    facts = [
        f"These are the medians of rank {after.rank}'s loss over {before.steps} steps before the save at "
        f"step {step:,}, and over {after.loss.steps} after the load.",
        f"Before the save it was at most {before.highest:.4g}.",
    ]
    if contents == {"weights"}:
        facts.append("The checkpoint has weights, but no optimizer state.")
    return Finding(
        kind=Kind.LOSS_JUMPED,
        severity="warning",
        locations=place(load.began.where, [after.rank], "loads the checkpoint"),
        summary=f"The loss jumped from {before.median:.4g} to {after.loss.median:.4g} after the resume "
        f"from {load.path}.",
        evidence=facts,
        advice="Check that the weights are really loaded (`strict=False` hides wrong keys), and that the "
        "optimizer, the scheduler and the position in the data are restored too.",
        time=load.began.time,
    )
