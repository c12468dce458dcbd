"""Compares the fingerprints that ranks have taken at equal positions in their training."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from elasticboard.diagnosis import thresholds
from elasticboard.diagnosis.evidence.model import RoundEvidence, derived
from elasticboard.events import Fingerprint, ModelSeen

_position = attrgetter("reductions", "local_steps")


class Comparison(NamedTuple):
    """The fingerprints of all the ranks that belong together, at one position."""

    fingerprints: list[Fingerprint]

    @property
    def first(self) -> Fingerprint:
        """That of the lowest rank."""
        return min(self.fingerprints, key=attrgetter("ranks"))

    @property
    def ranks(self) -> list[int]:
        return ranks_of(self.fingerprints)


def ranks_of(fingerprints: Iterable[Fingerprint]) -> list[int]:
    return sorted(chain.from_iterable(item.ranks for item in fingerprints))


def _by_node(evidence: RoundEvidence) -> dict[str, tuple[Fingerprint, ...]]:
    """Returns each node's fingerprints. An ended round may have only some left, which would mislead."""
    round = evidence.round
    is_partial = len(round.fingerprints) < len(round.pulses)
    return {} if is_partial and evidence.is_over else round.fingerprints


@derived
def latest_fingerprints(evidence: RoundEvidence) -> list[Fingerprint]:
    """Returns each rank's newest fingerprint. One that several ranks share is listed once."""
    latest = []
    for node, own in _by_node(evidence).items():
        seen: set[int] = set()
        pulse = evidence.round.pulses.get(node)
        for item in reversed(own):
            if seen.isdisjoint(item.ranks):
                latest.append(item)
                seen.update(item.ranks)
            elif pulse and all(rank.rank in seen for rank in pulse.ranks):
                break
    return latest


def _series(evidence: RoundEvidence, key: Callable[[Fingerprint], int]) -> list[list[Comparison]]:
    """Returns the comparisons of each set of ranks with one key, oldest first.

    The past matters only for a fault that still shows. So while the latest comparisons are all in order, the
    earlier ones are left out, which in a large job saves most of the work.
    """
    counts: dict[int, int] = defaultdict(int)
    for item in latest_fingerprints(evidence):
        counts[key(item)] += len(item.ranks)
    sizes = {number: size for number, size in counts.items() if number and size > 1}
    if not sizes:
        return []
    nodes = _by_node(evidence).values()
    reached = min(own[-1].position for own in nodes)
    recent = _compare((own[bisect_left(own, reached, key=_position) :] for own in nodes), key, sizes)
    if len(recent) == len(sizes) and all(_is_in_order(series[-1]) for series in recent):
        return recent
    return _compare(nodes, key, sizes)


def _compare(
    nodes: Iterable[tuple[Fingerprint, ...]], key: Callable[[Fingerprint], int], sizes: dict[int, int]
) -> list[list[Comparison]]:
    """Sorts fingerprints by their key and position.

    A position counts only once all of the set have reported it, since the missing ones may decide who is odd.
    """
    tables: dict[int, dict[tuple[int, int], list[Fingerprint]]] = {
        number: defaultdict(list) for number in sizes
    }
    for item in chain.from_iterable(nodes):
        if (table := tables.get(key(item))) is not None:
            table[_position(item)].append(item)
    found = []
    for number, table in tables.items():
        whole = [
            Comparison(items)
            for _, items in sorted(table.items())
            if sum(map(len, map(attrgetter("ranks"), items))) >= sizes[number]
        ]
        if whole:
            found.append(whole)
    return found


def _is_in_order(comparison: Comparison) -> bool:
    """Whether the ranks have the same weights and learning rates, and each has a batch of its own."""
    items = comparison.fingerprints
    batches = set(chain.from_iterable(map(attrgetter("batches"), items)))
    ranks = sum(map(len, map(attrgetter("ranks"), items)))
    return len(set(map(attrgetter("weights", "rates"), items))) == 1 and len(batches) == ranks


@derived
def team_series(evidence: RoundEvidence) -> list[list[Comparison]]:
    """Returns the comparisons of the ranks that train one model together, as replicas or as shards."""
    return _series(evidence, lambda item: item.team or item.replicas)


@derived
def replica_series(evidence: RoundEvidence) -> list[list[Comparison]]:
    """Returns the comparisons of the ranks that should hold the same weights."""
    if all(item.team in (0, item.replicas) for item in latest_fingerprints(evidence)):
        return team_series(evidence)
    return _series(evidence, attrgetter("replicas"))


def latest_run(series: list[Comparison], holds: Callable[[Comparison], object]) -> list[Comparison]:
    """Returns the comparisons at the end of a series of which something holds without a break."""
    start = len(series)
    while start and holds(series[start - 1]):
        start -= 1
    return series[start:]


def weight_sides(comparison: Comparison) -> list[list[Fingerprint]]:
    """Groups fingerprints by their weights. Differences in the last bits of a float make no new side."""
    sides: list[list[Fingerprint]] = []
    for item in sorted(comparison.fingerprints, key=attrgetter("weights")):
        if not sides or item.weights - sides[-1][-1].weights > thresholds.WEIGHTS_APART:
            sides.append([])
        sides[-1].append(item)
    return sides


def is_local_sgd(comparison: Comparison) -> bool:
    """Whether all ranks have had their weights changed between steps, which is taken for averaging."""
    return all(item.averaged for item in comparison.fingerprints)


def weights_differ(comparison: Comparison) -> bool:
    """Whether replicas differ that should not. Weights that are not finite cannot be compared."""
    finite = all(item.is_finite for item in comparison.fingerprints)
    return finite and len(weight_sides(comparison)) > 1 and not is_local_sgd(comparison)


def syncs_every_step(evidence: RoundEvidence, comparison: Comparison) -> bool:
    """Whether the ranks exchange gradients in each step. A script that does so itself may have paused."""
    pulses = (evidence.pulses.get(rank) for rank in comparison.ranks)
    return comparison.first.sync == "reduced" or all(pulse and pulse.unsynced <= 1 for pulse in pulses)


def model_of(evidence: RoundEvidence, fingerprint: Fingerprint) -> ModelSeen | None:
    """Returns the latest description that fits a fingerprint, if the log has one."""
    fitting = [
        model
        for model in evidence.round.models.values()
        if model.team == fingerprint.team
        and (model.sharded or len(fingerprint.parts) in (0, len(model.parts)))
    ]
    # Ranks without a wrapper may hold different models, and only rank 0 describes its own.
    return fitting[-1] if fitting and (fingerprint.team or 0 in fingerprint.ranks) else None
