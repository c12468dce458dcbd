"""Replicas of one model hold different weights at the same point of their training.

backbone.requires_grad_(True)  # after the DDP wrap, so its gradients are never averaged
"""

from collections.abc import Iterator

from elasticboard.diagnosis import thresholds
from elasticboard.diagnosis.evidence.fingerprints import (
    Comparison,
    is_local_sgd,
    latest_fingerprints,
    latest_run,
    model_of,
    ranks_of,
    replica_series,
    syncs_every_step,
    weight_sides,
    weights_differ,
)
from elasticboard.diagnosis.evidence.model import RoundEvidence, derived
from elasticboard.diagnosis.evidence.sides import outvoted
from elasticboard.diagnosis.rules.checkpoints import disagreement
from elasticboard.diagnosis.rules.silent import learning_rates
from elasticboard.diagnosis.rules.silent.telling import (
    differing_parameters,
    listed,
    place,
    step_name,
    time_of,
    told,
)
from elasticboard.diagnosis.wording import clauses, sentence, subject
from elasticboard.events import Finding, Kind
from elasticboard.events.text import format_ranks, plural


def check(evidence: RoundEvidence) -> Iterator[Finding]:
    found = _drift(evidence)
    # These two are causes of a drift, and have findings of their own.
    if found and not learning_rates.finding(evidence) and not any(disagreement.check(evidence)):
        yield found


def replaces_guess(evidence: RoundEvidence) -> bool:
    """Whether fingerprints decide what steps without a gradient sync mean in this round."""
    latest = latest_fingerprints(evidence)
    averaged = bool(latest) and all(item.averaged for item in latest)
    return _knows_ddp(evidence) or averaged or _may_yet_average(evidence) or bool(_drift(evidence))


def _may_yet_average(evidence: RoundEvidence) -> bool:
    """Whether a script that does its own communication may be in the first period of local SGD."""
    latest = latest_fingerprints(evidence)
    if not latest or any(item.sync != "own" for item in latest):
        return False
    return all(pulse.unsynced < thresholds.LOCAL_SGD_STEPS for pulse in evidence.pulses.values())


def _knows_ddp(evidence: RoundEvidence) -> bool:
    described = any(model.team and not model.sharded for model in evidence.round.models.values())
    return described or any(item.team == item.replicas != 0 for item in latest_fingerprints(evidence))


@derived
def _drift(evidence: RoundEvidence) -> Finding | None:
    all_series = replica_series(evidence)
    earlier = told(evidence, Kind.REPLICAS_DRIFT)
    if not earlier and _knows_ddp(evidence):
        earlier = told(evidence, Kind.NO_GRADIENT_SYNC)
    if earlier:
        return earlier if not all_series or any(weights_differ(own[-1]) for own in all_series) else None
    for series in all_series:
        if not (run := latest_run(series, weights_differ)) or is_local_sgd(series[-1]):
            continue
        if run[-1].first.sync in ("bypassed", "paused"):
            if _trains_alone(run):
                return _unsynced(evidence, run)
        elif len(run) >= thresholds.COMPARISONS_TO_CONFIRM and syncs_every_step(evidence, run[-1]):
            return _drifting(evidence, run, series[: -len(run)])
    return None


def _trains_alone(run: list[Comparison]) -> bool:
    """Whether the steps without a reduction are a mistake. Under `no_sync` they may be local SGD's."""
    last = run[-1].first
    if last.sync == "bypassed":
        return len(run) >= thresholds.COMPARISONS_TO_CONFIRM or last.local_steps >= thresholds.UNSYNCED_STEPS
    seconds = last.seconds - run[0].first.seconds
    return last.local_steps >= thresholds.LOCAL_SGD_STEPS and seconds >= thresholds.LOCAL_SGD_FOR


def _unsynced(evidence: RoundEvidence, run: list[Comparison]) -> Finding:
    last, ranks, model = run[-1].first, run[-1].ranks, model_of(evidence, run[-1].first)
    began = max(1, last.step - last.local_steps + 1)
    if last.sync == "bypassed":
        how = "The forward passes go round the DDP wrapper, so DDP averages no gradients."
        advice = "Call the DDP wrapper and not `model.module`."
    else:
        how = "Every backward pass is under `no_sync()`, and nothing has averaged the weights so far."
        advice = "Check that `no_sync()` ends before each step. If this is local SGD, it will clear itself."
    return Finding(
        kind=Kind.NO_GRADIENT_SYNC,
        severity="warning",
        locations=place(model.backward if model else None, ranks, "calls backward"),
        summary=sentence(
            f"{subject(ranks, 'has', 'have')} made no gradient sync from {step_name(evidence, began)} on, "
            "and the replicas have drifted apart"
        ),
        evidence=[how, *differing_parameters(evidence, run)],
        advice=advice,
        time=time_of(evidence, began),
    )


def _drifting(evidence: RoundEvidence, run: list[Comparison], before: list[Comparison]) -> Finding:
    first, last, model = run[0].first, run[-1], model_of(evidence, run[-1].first)
    culprits = outvoted(map(ranks_of, weight_sides(run[0])))
    when = f"They differ at every comparison from {step_name(evidence, first.step)} on"
    if before and len(weight_sides(before[-1])) == 1:
        when += f", and were equal after {step_name(evidence, before[-1].first.step)}"
    facts = [sentence(when), *differing_parameters(evidence, run)]
    advice = (
        "Look for what only some ranks do to the weights, the gradients or the optimizer: a load, a skipped "
        "step, clipping, or random numbers."
    )
    steps = {item.step for item in last.fingerprints}
    if model and model.unreduced:
        facts.append(
            f"DDP does not average the gradients of {listed(model.unreduced)}: "
            "they were frozen or missing when the model was wrapped."
        )
        advice = "Wrap the model in DDP again after you unfreeze or add parameters."
    elif len(steps) > 1 and first.sync == "reduced":
        counts = ([item for item in last.fingerprints if item.step == step] for step in sorted(steps))
        made = clauses(f"{format_ranks(ranks_of(items))} had made {items[0].step:,}" for items in counts)
        facts.append(f"After the same backward passes, the optimizer steps differ: {made}.")
        advice = "All ranks must step, or skip a step, together. Decide that with an all_reduce."
    elif first.unreduced_steps:
        facts.append(f"DDP has not averaged the gradients of {plural(first.unreduced_steps, 'step')}.")
        advice = "The last backward pass before each step must go through DDP, and outside `no_sync()`."
    if culprits:
        summary = f"The weights of {format_ranks(culprits)} differ from those of the other replicas."
    else:
        summary = f"The replicas are drifting apart: the weights of {format_ranks(last.ranks)} differ."
    return Finding(
        kind=Kind.REPLICAS_DRIFT,
        severity="warning",
        culprits=culprits,
        locations=place(model.backward if model else None, culprits or last.ranks, "calls backward"),
        summary=summary,
        evidence=facts,
        advice=advice,
        time=time_of(evidence, first.step),
    )
