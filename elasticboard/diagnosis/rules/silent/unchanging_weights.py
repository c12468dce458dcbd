"""The optimizer makes steps, and no weight changes.

optimizer.zero_grad()  # between backward() and step()
"""

from collections.abc import Iterator

from elasticboard.diagnosis import thresholds
from elasticboard.diagnosis.evidence.fingerprints import latest_fingerprints, model_of, ranks_of
from elasticboard.diagnosis.evidence.model import RoundEvidence
from elasticboard.diagnosis.rules.silent.telling import place, step_name, time_of, told
from elasticboard.events import Finding, Fingerprint, Kind


def check(evidence: RoundEvidence) -> Iterator[Finding]:
    if not (latest := latest_fingerprints(evidence)):
        if earlier := told(evidence, Kind.WEIGHTS_UNCHANGED):
            yield earlier
        return
    if not all(map(_stands_still, latest)) or _is_explained(evidence, latest):
        return
    item = latest[0]
    since, model = item.step - item.still_steps, model_of(evidence, item)
    if item.no_gradients:
        fact = "None of the optimizer's parameters has a gradient when it steps."
        advice = (
            "Call zero_grad() before backward() and not after it. Create the optimizer from the model that "
            "is trained, after any copy or wrap that replaces its parameters."
        )
    elif _has_no_rate(item):
        fact = "The learning rate is 0."
        advice = "Check that the scheduler is stepped, and that it was given the right number of steps."
    elif item.zero_gradients:
        fact = "The sampled gradients are all zero when the optimizer steps, although the loss is not."
        advice = (
            "Call zero_grad() before backward() and not after it. Look for clipping to 0, and for a loss "
            "that is detached from the model or goes through round(), sign() or a saturated clamp()."
        )
    else:
        fact = f"The learning rate is {max(item.rates):g}." if item.rates else "The optimizer has gradients."
        advice = (
            "Look for gradients that are all zero, or for updates too small for the weights' type, "
            "as with bfloat16 weights."
        )
    yield Finding(
        kind=Kind.WEIGHTS_UNCHANGED,
        severity="warning",
        locations=place(model.backward if model else None, ranks_of(latest), "calls backward"),
        summary=f"The weights have not changed since {step_name(evidence, since)}, although the optimizer "
        f"has made {item.still_steps:,} steps.",
        evidence=["A sample of each trained parameter is the same, bit for bit, on every rank.", fact],
        advice=advice,
        time=time_of(evidence, since),
    )


def _has_no_rate(item: Fingerprint) -> bool:
    return bool(item.rates) and not any(item.rates)


def _stands_still(item: Fingerprint) -> bool:
    """Whether a rank's weights have stood still for longer than a healthy job's may."""
    if item.no_gradients or (_has_no_rate(item) and item.has_changed):
        steps = thresholds.STILL_STEPS
    elif _has_no_rate(item):
        steps = thresholds.STILL_STEPS_OF_WARM_UP
    elif item.has_changed and not item.zero_gradients:
        return False  # it may have converged
    else:
        steps = thresholds.SKIPPED_STEPS  # on a GPU, those of a fused optimizer are not seen to be skipped
    return item.still_steps >= steps and item.still_seconds >= thresholds.STILL_FOR


def _is_explained(evidence: RoundEvidence, latest: list[Fingerprint]) -> bool:
    """Whether steps are skipped, which other rules tell of, or the learning rate is warming up."""
    if any(item.bad_loss_from for item in latest):
        return True
    if any(pulse.skipped_in_a_row for pulse in evidence.pulses.values()):
        return True
    own = next(iter(evidence.round.fingerprints.values()))
    rates = [max(item.rates, default=0.0) for item in own if item.ranks[0] == own[-1].ranks[0]]
    return not own[-1].no_gradients and rates[-1] > rates[0]
