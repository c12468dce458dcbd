"""Data-parallel ranks are given the same batches, so all but one of them work for nothing.

DataLoader(stream)  # an IterableDataset that is not split by rank
"""

from collections.abc import Iterator

from elasticboard.diagnosis import thresholds
from elasticboard.diagnosis.evidence.fingerprints import Comparison, latest_run, model_of, team_series
from elasticboard.diagnosis.evidence.model import RoundEvidence
from elasticboard.diagnosis.evidence.sides import sides_of
from elasticboard.diagnosis.rules.silent.telling import place, step_name, time_of, told
from elasticboard.diagnosis.wording import clauses, sentence
from elasticboard.events import Finding, Kind
from elasticboard.events.text import format_ranks


def check(evidence: RoundEvidence) -> Iterator[Finding]:
    # A fingerprint has no batch where the forward pass was not seen, which says nothing.
    seen = ([item for item in series if _has_batches(item)] for series in team_series(evidence))
    all_series = [series for series in seen if series]
    if earlier := told(evidence, Kind.SAME_BATCHES):
        if not all_series or any(_twins(series[-1]) for series in all_series):
            yield earlier
        return
    for series in all_series:
        if found := _finding(evidence, series):
            yield found
            return


def _has_batches(comparison: Comparison) -> bool:
    return all(item.batches for item in comparison.fingerprints)


def _twins(comparison: Comparison) -> list[list[int]]:
    """Returns each set of ranks that had one and the same batch."""
    items = comparison.fingerprints
    if len({batch for item in items for batch in item.batches}) == sum(len(item.batches) for item in items):
        return []
    batches = {rank: batch for item in items for rank, batch in zip(item.ranks, item.batches, strict=True)}
    return sorted(ranks for ranks in sides_of(batches).values() if len(ranks) > 1)


def _is_by_design(evidence: RoundEvidence, comparison: Comparison, twins: list[list[int]]) -> bool:
    """Whether the ranks may split each batch among them, as in tensor or sequence parallelism."""
    model = model_of(evidence, comparison.first)
    if len(twins[0]) == len(comparison.ranks) and comparison.first.replicas == comparison.first.team:
        return False
    return not model or all(len(ranks) in model.group_sizes for ranks in twins)


def _finding(evidence: RoundEvidence, series: list[Comparison]) -> Finding | None:
    if not (twins := _twins(series[-1])):
        return None
    run = latest_run(series, lambda comparison: _twins(comparison) == twins)
    first, last = run[0].first, run[-1].first
    if len(run) < thresholds.SAME_BATCHES or last.seconds - first.seconds < thresholds.SAME_BATCHES_FOR:
        return None
    # An input that never changes is a benchmark's, or a graph that all ranks hold whole.
    if len({item.first.batches[0] for item in run}) == 1 or _is_by_design(evidence, run[-1], twins):
        return None
    before, ranks = series[: -len(run)], run[-1].ranks
    facts = [f"The inputs were identical at every comparison from {step_name(evidence, first.step)} on."]
    if before:
        facts.append(f"They still differed after {step_name(evidence, before[-1].first.step)}.")
    distinct = len(ranks) - sum(len(same) - 1 for same in twins)
    facts.append(f"So {len(ranks):,} ranks see only as much data as {distinct:,} would.")
    is_synthetic = not before and all(item.first.noise for item in run)
    if is_synthetic:
        facts.append("The inputs are drawn at random with one seed, so this may be only a test.")
    model = model_of(evidence, last)
    return Finding(
        kind=Kind.SAME_BATCHES,
        severity="info" if is_synthetic else "warning",
        locations=place(model.forward if model else None, ranks, "is given the batch"),
        summary=sentence(clauses(f"{format_ranks(same)} train on the same batches" for same in twins)),
        evidence=facts,
        advice="Give each rank its own share of the data: use a DistributedSampler, split an IterableDataset "
        "by the global rank, or add the rank to the seed.",
        time=time_of(evidence, first.step),
    )
