"""A node's thinned curves: what goes into the log, and what into the pulse."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from agent_plugin.monitor.measuring.samples import Name, Sample
from agent_plugin.monitor.measuring.tables import Piece, pack
from agent_plugin.monitor.measuring.thinning import Allowance, Thinner
from elasticboard.events import Measurements, Table
from elasticboard.events.measurements import Holds

DETAILED_UP_TO = 64  # ranks; of a larger job, only the nodes of the first and the last rank are in detail
WHOLE_STEPS = 65_536  # that are kept unthinned, shared out among the ranks: about 10 MB for a job
DETAILED_GAP = 60.0  # seconds between the values of a node that is in detail, at most
LONGEST_GAP = 1_200.0  # the same for the other nodes; a month then has 2,000 or more
DETAILED_EDGE, OTHER_EDGE = 32, 1  # values at each end of a round; they show whether the loss has jumped
RECENT_UP_TO = 2_048  # ranks; past that, reading every node's latest values each second would cost too much
RECENT_LOSSES = 32  # in the pulse of a node in detail, which outlasts a node that dies
RECENT_AVERAGED = 16  # values of which the pulse has the mean
LOSS = Name("loss", "curve")


def is_detailed(ranks: Sequence[int], world_size: int) -> bool:
    """Whether a node with these ranks is logged in detail. A pipeline has its loss on the last rank."""
    return world_size <= DETAILED_UP_TO or 0 in ranks or world_size - 1 in ranks


def allowance(ranks: Sequence[int], world_size: int) -> Allowance:
    """Returns how much a node with these ranks may keep."""
    if is_detailed(ranks, world_size):
        return Allowance(WHOLE_STEPS // min(world_size, DETAILED_UP_TO), DETAILED_GAP, DETAILED_EDGE)
    return Allowance(max(2, WHOLE_STEPS // world_size), LONGEST_GAP, OTHER_EDGE)


class NodeCurves:
    """The curves of one node's ranks in one round. It does no I/O and reads no clock."""

    def __init__(self, ranks: Sequence[int], world_size: int, before: "NodeCurves | None" = None) -> None:
        """`before` is the node's last round, whose steps count against the allowance too."""
        self.detailed = is_detailed(ranks, world_size)
        self._has_recent = self.detailed or world_size <= RECENT_UP_TO
        self.allowance = allowance(ranks, world_size)
        self._earlier: dict[Name, int] = before.steps_so_far() if before else {}
        self._curves: dict[tuple[int, Name], Thinner] = {}

    def steps_so_far(self) -> dict[Name, int]:
        steps = dict(self._earlier)
        for (_, name), curve in self._curves.items():
            steps[name] = max(steps.get(name, 0), self._earlier.get(name, 0) + curve.position)
        return steps

    def add(self, rank: int, name: Name, samples: Sequence[Sample]) -> None:
        key = rank, name
        if key not in self._curves:
            self._curves[key] = Thinner(name, self.allowance, self._earlier.get(name, 0))
        self._curves[key].add(samples)

    def end(self, rank: int) -> None:
        for (own, _), curve in self._curves.items():
            if own == rank:
                curve.end()

    def take(self, now: float) -> list[Measurements]:
        """Returns the records of what has been kept since the last call. Spikes get one of their own."""
        ordinary, spikes = [], []
        for (rank, name), curve in sorted(self._curves.items(), key=lambda item: item[0]):
            chosen, exact = curve.take(), curve.stride == 1
            holds: Holds = "means" if name.is_averaged and not exact else "values"
            ordinary.append(Piece(rank, name, holds, chosen.ordinary, exact))
            spikes.append(Piece(rank, name, "spikes", chosen.spikes, exact))
            spikes.append(Piece(rank, name, "copies", chosen.copies, exact))
        return [Measurements(tables) for tables in (pack(ordinary, now), pack(spikes, now)) if tables]

    def recent(self, now: float) -> tuple[Table, ...]:
        """Returns the tables for a pulse, which `state/measurements.py` describes."""
        return pack(sorted(self._recent_pieces(), key=lambda piece: piece.rank), now)

    def _recent_pieces(self) -> Iterator[Piece]:
        for (rank, name), curve in self._curves.items() if self._has_recent else ():
            last = curve.latest[-1]
            if name == LOSS and self.detailed:
                yield Piece(rank, name, "values", list(curve.latest)[-RECENT_LOSSES:], exact=False)
            elif name.is_averaged:
                mean = fmean(sample.value for sample in list(curve.latest)[-RECENT_AVERAGED:])
                yield Piece(rank, name, "means", [last._replace(value=mean)], exact=False)
            elif name.kind == "curve" or self.detailed:
                yield Piece(rank, name, "values", [last], exact=False)
