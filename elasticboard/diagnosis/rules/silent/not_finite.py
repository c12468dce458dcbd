"""Training goes on with weights or a loss that are NaN or infinite.

batch = (batch - batch.mean(0)) / batch.std(0)  # one rank's batch has a constant column
"""

from collections.abc import Iterator

from elasticboard.diagnosis import thresholds
from elasticboard.diagnosis.evidence.fingerprints import latest_fingerprints, model_of, ranks_of
from elasticboard.diagnosis.evidence.model import RoundEvidence, derived
from elasticboard.diagnosis.rules.silent.telling import listed, place, step_name, time_of, told
from elasticboard.diagnosis.rules.text.checkpoints import checkpoints_until
from elasticboard.diagnosis.wording import sentence
from elasticboard.events import Finding, Fingerprint, Kind
from elasticboard.events.fingerprints import NOT_FINITE
from elasticboard.events.text import format_ranks, plural


def check(evidence: RoundEvidence) -> Iterator[Finding]:
    if found := finding(evidence):
        yield found


def _onset(item: Fingerprint) -> int:
    """Returns the step from which a rank's loss or its own gradient has not been finite, or 0."""
    return min(filter(None, (item.bad_loss_from, item.bad_gradient_from)), default=0)


@derived
def finding(evidence: RoundEvidence) -> Finding | None:
    if not (latest := latest_fingerprints(evidence)):
        return told(evidence, Kind.NOT_FINITE)
    if spoiled := [item for item in latest if _has_spoiled_weights(item)]:
        return _of_weights(evidence, latest, spoiled)
    lasting = [
        item
        for item in latest
        if item.bad_loss_from and item.step - item.bad_loss_from >= thresholds.SKIPPED_STEPS
    ]
    # Where GradScaler skips these steps, `steps_skipped` tells of it.
    if lasting and not any(pulse.skipped_in_a_row for pulse in evidence.pulses.values()):
        return _of_loss(evidence, latest, lasting)
    return None


def _has_spoiled_weights(item: Fingerprint) -> bool:
    """Whether training has gone on with such weights. Some hold -inf by design, and scripts roll back."""
    if item.is_finite:
        return False
    if onset := _onset(item):
        return item.step - onset >= thresholds.SPOILED_STEPS - 1
    return bool(item.finite_at) and item.step - item.finite_at >= thresholds.SPOILED_STEPS


def first_ranks(latest: list[Fingerprint]) -> list[Fingerprint]:
    """Returns those whose loss or gradient went bad while some other rank's is known to have been finite."""
    start = min(filter(None, map(_onset, latest)), default=0)
    first = [item for item in latest if start and _onset(item) == start]
    # Of a pipeline only the last stage has a loss, so a rank without a bad value proves nothing by itself.
    later = any(_onset(item) > start for item in latest)
    return first if later and not any(item.loss_exploded for item in first) else []


def _is_heard(evidence: RoundEvidence, latest: list[Fingerprint], start: int) -> bool:
    """Whether every rank has reported from beyond that step, or has had the time to."""
    heard = sum(len(item.ranks) for item in latest if item.step >= start)
    waited = max(pulse.time for pulse in evidence.round.pulses.values()) - time_of(evidence, start)
    return heard >= evidence.world_size or waited >= thresholds.EVIDENCE_DUE or evidence.is_over


def _of_weights(
    evidence: RoundEvidence, latest: list[Fingerprint], spoiled: list[Fingerprint]
) -> Finding | None:
    finite_at = min(item.finite_at for item in spoiled)
    start = min(filter(None, map(_onset, latest)), default=0)
    if not _is_heard(evidence, latest, (start or finite_at) + 1):
        return None
    # What was bad while the weights were still finite has not spoiled them.
    first = first_ranks(latest) if start > finite_at else []
    culprits, example = ranks_of(first), (first or spoiled)[0]
    advice = "Stop the job, and resume from a checkpoint before that step. "
    if first:
        step, what = step_name(evidence, start), "loss" if example.bad_loss_from == start else "gradient"
        summary = f"The {what} of {format_ranks(culprits)} became NaN or infinite in {step}, and "
        facts = [f"The other ranks' values were finite in {step}, and went bad after the reduction."]
        if what == "loss":
            advice += "Look at that rank's batch, and for a division by zero or a log of zero."
        else:
            facts.append("Its loss was still finite.")
            advice += "Look for a sqrt or a power at zero; torch.autograd.detect_anomaly() finds the call."
    else:
        when = f"in {step_name(evidence, start)}" if start else f"after {step_name(evidence, finite_at)}"
        summary, facts = f"A NaN or an infinity arose {when}, and ", []
        if any(item.loss_exploded for item in latest):
            facts.append("The loss had grown a thousandfold or more before that, so training has diverged.")
            advice += "Lower the learning rate, or clip the gradients."
        else:
            facts.append("No rank is known to have had it before the others.")
            advice += "torch.autograd.detect_anomaly() finds the call that makes it."
    model = model_of(evidence, example)
    names = (
        [name for name, letter in zip(model.parts, example.parts, strict=False) if letter == NOT_FINITE]
        if model
        else []
    )
    if model and not model.sharded and 0 < len(names) < len(model.parts):
        facts.append(f"These parameters are not finite: {listed(names)}.")
    return Finding(
        kind=Kind.NOT_FINITE,
        severity="warning",
        culprits=culprits,
        locations=place(model.backward if model else None, culprits or ranks_of(spoiled), "calls backward"),
        summary=summary + "training goes on with weights that are not finite.",
        evidence=[*facts, *_checkpoint_facts(evidence, max(start, finite_at + 1))],
        advice=advice,
        time=time_of(evidence, start or finite_at),
    )


def _of_loss(evidence: RoundEvidence, latest: list[Fingerprint], lasting: list[Fingerprint]) -> Finding:
    start, model = min(item.bad_loss_from for item in lasting), model_of(evidence, lasting[0])
    ranks = ranks_of(item for item in latest if item.bad_loss_from)
    return Finding(
        kind=Kind.NOT_FINITE,
        severity="warning",
        culprits=lone_ranks(latest),
        locations=place(model.backward if model else None, ranks, "calls backward"),
        summary=f"The loss of {format_ranks(ranks)} has been NaN or infinite in every step from "
        f"{step_name(evidence, start)} on.",
        evidence=["The sampled weights are still finite.", *_checkpoint_facts(evidence, start)],
        advice="Look at the batches and their labels, and for a division by zero or a log of zero.",
        time=time_of(evidence, start),
    )


def lone_ranks(latest: list[Fingerprint]) -> list[int]:
    """Returns the ranks whose own values have long been bad, while others of their model have finite ones."""
    bad = [item for item in latest if 0 < _onset(item) <= item.step - thresholds.SPOILED_STEPS]
    if not bad or any(item.step < min(map(_onset, bad)) + thresholds.SPOILED_STEPS for item in latest):
        return []
    teams = {item.team for item in bad} - {0}
    return ranks_of(bad) if any(item.team in teams and not _onset(item) for item in latest) else []


def _checkpoint_facts(evidence: RoundEvidence, start: int) -> list[str]:
    """Returns what can be resumed from. `start` is the first of this round's steps that may be spoiled."""
    number = evidence.round.number
    saved = checkpoints_until(evidence.job, number)
    late = [item for item in saved if item.round == number and item.files.counted >= start]
    before = saved[len(late) :]
    if usable := next((item for item in before if item.status in ("good", "weights only")), None):
        facts = [f"The last checkpoint before that is {usable.path} (step {usable.step:,})."]
    elif before:
        facts = [f"No checkpoint from before that is left: {before[0].path} is {before[0].status}."]
    else:
        facts = ["The log knows of no checkpoint from before that."]
    if late:
        facts.append(sentence(f"do not resume from the {plural(len(late), 'checkpoint')} saved since"))
    return facts
