"""Decides which nodes time an all_reduce together, and which of them are slow. It does no I/O.

A pair is as slow as its slower node, and noise only ever adds time. So a node is as fast as its fastest
pair, and one fast pair clears it for good.
"""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from agent_plugin.doctor.reports import Backend, Reports, Timing

ROUNDS = 3  # each with new partners; with an odd number of nodes, each still gets two partners
CONFIRMATIONS = 2  # times that a suspect must be slow between fast turns of other nodes
MAX_RETRIALS = 4  # of the suspects, each followed by a round of the others; noise may spoil one
# How many times as long as the typical node a slow one takes. A link at half its rate must be found on
# GPUs; gloo runs on CPUs, whose speed varies more.
SLOW_FACTORS: dict[Backend, float] = {"nccl": 1.5, "gloo": 2.5}

Group = tuple[str, ...]


def round_robin(nodes: Sequence[str], number: int) -> list[Group]:
    """Returns the pairs of one round of a tournament. With an odd number of nodes, one sits out."""
    places: list[str | None] = [None, *nodes] if len(nodes) % 2 else [*nodes]
    fixed, rest = places[0], places[1:]
    order = [fixed, *rest[number:], *rest[:number]]
    pairs = zip(order[: len(order) // 2], reversed(order), strict=False)
    return [tuple(sorted((first, second))) for first, second in pairs if first and second]


@dataclass(frozen=True)
class Speeds:
    """The nodes' speeds, from the pairs that can be compared."""

    timings: list[Timing]
    best: dict[str, float]  # seconds of each node's fastest pair
    typical: float  # the median of those
    factor: float  # how many times slower than others a node must be to count as slow

    @classmethod
    def of(cls, reports: Reports) -> "Speeds":
        timings = [
            timing
            for timing in reports.timings
            if len(timing.nodes) == 2 and not timing.error and can_compare(timing.nodes, reports)
        ]
        best: dict[str, float] = {}
        for timing in timings:
            for node in timing.nodes:
                best[node] = min(best.get(node, math.inf), timing.seconds)
        typical = statistics.median_low(best.values()) if best else math.inf
        return cls(timings, best, typical, SLOW_FACTORS[timings[0].backend if timings else "gloo"])

    def _slower_than(self, seconds: float) -> list[str]:
        return sorted(node for node, best in self.best.items() if best > self.factor * seconds)

    @property
    def suspects(self) -> list[str]:
        return self._slower_than(self.typical)

    @property
    def untried(self) -> list[str]:
        """The nodes that are slower than the fastest, but have only been timed with partners that are too.

        Those may have held them back, and so have made the median slow.
        """
        lagging = set(self._slower_than(min(self.best.values(), default=0.0)))
        tried = {
            node for timing in self.timings if not lagging.issuperset(timing.nodes) for node in timing.nodes
        }
        return sorted(lagging - tried)

    @property
    def sound(self) -> list[str]:
        """The nodes that are not suspected of being slow, the fastest first."""
        return sorted(self.best.keys() - set(self.suspects), key=lambda node: (self.best[node], node))

    def is_confirmed(self, suspect: str) -> bool:
        """Whether a suspect was slow on several occasions, with the others fast before and after each.

        Without that, it may only have had its turns while the whole network was busy.
        """
        sound, limit = set(self.sound), self.best[suspect] / self.factor
        turns = "".join(
            "s" if suspect in timing.nodes else "f"
            for timing in self.timings
            if (suspect in timing.nodes and sound.intersection(timing.nodes))
            or (sound.issuperset(timing.nodes) and timing.seconds < limit)
        )
        # Each `s` is a slow turn of the suspect with a sound node, and each `f` a fast one of two others.
        return turns.strip("s").count("fs") >= CONFIRMATIONS


def can_compare(pair: Group, reports: Reports) -> bool:
    """Whether a pair crosses the network, or no pair does. Two nodes on one machine are faster than most."""
    return not reports.share_a_machine(*pair) or not reports.spans_machines


def _disjoint_pairs(firsts: Sequence[str], seconds: Sequence[str], reports: Reports) -> list[Group]:
    taken: set[str] = set()
    pairs = []
    for pair in itertools.product(firsts, seconds):
        if pair[0] != pair[1] and taken.isdisjoint(pair) and can_compare(pair, reports):
            taken.update(pair)
            pairs.append(tuple(sorted(pair)))
    return pairs


def next_groups(nodes: Sequence[str], rounds_done: int, reports: Reports) -> list[Group]:
    """Returns the groups of the next round, or none if there has been enough."""
    if len(nodes) < 3:
        return [tuple(nodes)] if nodes and not rounds_done else []
    if rounds_done < ROUNDS:
        return round_robin(nodes, rounds_done)
    retrial, is_control = divmod(rounds_done - ROUNDS, 2)
    speeds = Speeds.of(reports)
    unconfirmed = [node for node in speeds.suspects if not speeds.is_confirmed(node)]
    doubtful = [node for node in dict.fromkeys(speeds.untried + unconfirmed) if node not in reports.dropped]
    if retrial >= MAX_RETRIALS or not doubtful:
        return []
    sound = [node for node in speeds.sound if node not in reports.dropped and node not in doubtful]
    if is_control:
        return _disjoint_pairs(sound, sound, reports)
    return _disjoint_pairs(doubtful, sound, reports)
