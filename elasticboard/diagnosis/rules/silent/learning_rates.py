"""Ranks that train one model use different learning rates.

scheduler.step(validation_loss)  # each rank's own loss, so ReduceLROnPlateau decides differently on each
"""

from collections.abc import Iterator

from elasticboard.diagnosis import thresholds
from elasticboard.diagnosis.evidence.fingerprints import (
    Comparison,
    latest_run,
    model_of,
    syncs_every_step,
    team_series,
    weights_differ,
)
from elasticboard.diagnosis.evidence.model import RoundEvidence, derived
from elasticboard.diagnosis.evidence.sides import outvoted, sides_of
from elasticboard.diagnosis.rules.silent.telling import differing_parameters, place, step_name, time_of, told
from elasticboard.diagnosis.wording import clauses, subject
from elasticboard.events import Finding, Kind


def check(evidence: RoundEvidence) -> Iterator[Finding]:
    if found := finding(evidence):
        yield found


@derived
def finding(evidence: RoundEvidence) -> Finding | None:
    all_series = team_series(evidence)
    if earlier := told(evidence, Kind.LEARNING_RATES_DIFFER):
        # Replicas stay apart when the rates have become equal again, and that is still this incident.
        lasts = (_differing_group(series[-1]) is not None or _drifts(series[-1]) for series in all_series)
        return earlier if not all_series or any(lasts) else None
    for series in all_series:
        run = latest_run(series, lambda comparison: _differing_group(comparison) is not None)
        if len(run) < thresholds.COMPARISONS_TO_CONFIRM:
            continue
        if run[-1].first.team or syncs_every_step(evidence, run[-1]):  # else they may be separate trials
            return _finding(evidence, run)
    return None


def _drifts(comparison: Comparison) -> bool:
    first = comparison.first
    return first.team in (0, first.replicas) and weights_differ(comparison)


def _differing_group(comparison: Comparison) -> int | None:
    """Returns the first parameter group whose learning rate differs between the ranks."""
    rates = {item.rates for item in comparison.fingerprints}
    if len(rates) == 1 or len(set(map(len, rates))) > 1:
        return None
    columns = enumerate(zip(*rates, strict=True))
    return next((index for index, column in columns if len(set(map(_printed, column))) > 1), None)


def _printed(rate: float) -> str:
    return f"{rate:.6g}"


def _finding(evidence: RoundEvidence, run: list[Comparison]) -> Finding:
    comparison, group = run[0], _differing_group(run[0]) or 0
    sides = sides_of(
        {rank: _printed(item.rates[group]) for item in comparison.fingerprints for rank in item.ranks}
    )
    culprits, model = outvoted(sides.values()), model_of(evidence, comparison.first)
    values = clauses(f"{subject(ranks, 'has', 'have')} {rate}" for rate, ranks in sides.items())
    which = f" in parameter group {group}" if len(comparison.first.rates) > 1 else ""
    facts = [f"It was first seen{which} after {step_name(evidence, comparison.first.step)}, and has lasted."]
    if drifting := [item for item in run if _drifts(item)]:
        facts += ["So the replicas drift apart.", *differing_parameters(evidence, drifting)]
    advice = "Step the scheduler on every rank, equally often and with the same arguments."
    if model and model.plateau:
        advice = "Average the metric over all ranks with all_reduce before ReduceLROnPlateau gets it."
    return Finding(
        kind=Kind.LEARNING_RATES_DIFFER,
        severity="warning",
        culprits=culprits,
        locations=place(
            model.plateau if model else None, culprits or comparison.ranks, "may change the learning rate"
        ),
        summary=f"The ranks use different learning rates: {values}.",
        evidence=facts,
        advice=advice,
        time=time_of(evidence, comparison.first.step),
    )
