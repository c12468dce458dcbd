"""Tells which nodes differ from the rest, or have trouble with all others."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from elasticboard.diagnosis.wording import clauses, node_names

T = TypeVar("T", bound=Hashable)


def sides(values: Mapping[str, T]) -> dict[T, list[str]]:
    """Returns the nodes that have each value, the most common first."""
    grouped: dict[T, list[str]] = defaultdict(list)
    for node, value in values.items():
        grouped[value].append(node)
    return dict(sorted(grouped.items(), key=lambda side: -len(side[1])))


def odd_ones_out(values: Mapping[str, T]) -> list[str]:
    """Returns the nodes that lack the most common value, or none if two values are equally common."""
    largest, *others = sides(values).values()
    if others and len(others[0]) == len(largest):
        return []
    return sorted(node for side in others for node in side)


def listing(values: Mapping[str, str]) -> str:
    """Returns a text such as `2.9.1 on ann, bob; 2.8.0 on cat`."""
    return clauses(f"{value} on {node_names(nodes)}" for value, nodes in sides(values).items())


def verb(nodes: Collection[str], singular: str, plural: str) -> str:
    """Returns nodes with their verb: `ann has`, `ann, bob have`."""
    return f"{node_names(sorted(nodes))} {singular if len(nodes) == 1 else plural}"


def always_in_trouble(bad: Iterable[Sequence[str]], good: Iterable[Sequence[str]]) -> list[str]:
    """Returns the nodes that work with no partner, and have failed with one that works with others."""
    cleared = {node for pair in good for node in pair}
    return sorted({node for pair in bad if cleared.intersection(pair) for node in pair} - cleared)
