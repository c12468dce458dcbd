"""The measurements of a simulated job, thinned and packed by the monitor's own code.

Thinning every step of every rank would take hours. So one node stands for those that are logged in detail
and one for the others, and they get only the steps that thinning keeps, and a spike now and then.
"""

import random
from collections.abc import Iterator

from msgspec.structs import replace

from agent_plugin.monitor.measuring.node_curves import NodeCurves, is_detailed
from agent_plugin.monitor.measuring.samples import Name, Sample
from elasticboard import events as ev

SPIKE_EVERY = 10_000  # steps; the loss and the gradient norm then spike on every rank
# The usual value of each curve, and how much it varies between ranks and steps. A 0 is equal on all ranks.
CURVES = {
    "loss": (2.4, 0.05),
    "lr": (3e-4, 0.0),
    "grad_norm": (0.31, 0.0),
    "step_time": (2.0, 0.005),
    "memory": (9e9, 1e-5),
    "gpu_memory": (4.1e10, 1e-5),
    "gpu_memory_peak": (7.1e10, 1e-5),
    "phase/data": (0.01, 0.1),
    "phase/forward": (0.42, 0.01),
    "phase/backward": (0.81, 0.01),
    "phase/waiting": (0.7, 0.01),
    "phase/optimizer": (0.05, 0.01),
    "phase/gc": (0.002, 0.1),
    "phase/save": (0.0, 0.0),
    "phase/other": (0.008, 0.1),
}


class _Model:
    """One node that stands for others."""

    def __init__(self, ranks: range, world_size: int, step_time: float) -> None:
        self._ranks, self._world_size, self._step_time = ranks, world_size, step_time
        self._chance = random.Random(0)
        self._curves: NodeCurves | None = None
        self._first = self._began = self._written = 0.0
        self._step = self._earlier = 0
        self._recent: tuple[int, tuple[ev.Table, ...]] = (-1, ())

    def begin_round(self, now: float) -> None:
        self._curves = NodeCurves(self._ranks, self._world_size, self._curves)
        self._first, self._began = self._first or now, now
        self._earlier, self._step = self._earlier + self._step, 0

    def _measure(self, step: int) -> None:
        at, drift = self._began + step * self._step_time, 1 + self._chance.random() / 100
        is_spike = (self._earlier + step) % SPIKE_EVERY == 0
        for name, (usual, spread) in CURVES.items():
            usual *= 10 if is_spike and name in ("loss", "grad_norm") else 1
            for rank in self._ranks:
                value = usual * (1 + spread * self._chance.random() if spread else drift)
                value = float(int(value)) if "memory" in name else value
                self._curves.add(rank, Name(name, "curve"), [Sample(step, at, value)])

    def _advance(self, now: float, ended: bool) -> None:
        last, allowance = int((now - self._began) / self._step_time), self._curves.allowance
        stride = allowance.stride(self._earlier + self._step + 1, self._step_time)
        for step in range(self._step + 1, last + 1):
            at_edge = step <= max(2, allowance.edge) or (ended and step > last - allowance.edge)
            if at_edge or step % stride == 0 or (self._earlier + step) % SPIKE_EVERY == 0:
                self._measure(step)
        self._step = max(self._step, last)

    def records(self, now: float, ended: bool) -> list[ev.Measurements]:
        self._advance(now, ended)
        if not ended and now - self._written < self._curves.allowance.write_gap(now - self._first):
            return []
        for rank in self._ranks if ended else ():
            self._curves.end(rank)
        self._written = now
        return self._curves.take(now)

    def recent(self, now: float) -> tuple[ev.Table, ...]:
        if self._curves and self._recent[0] != int(now):
            self._recent = int(now), self._curves.recent(now)
        return self._recent[1]


class SimulatedCurves:
    """The records and the pulses' tables of each node."""

    def __init__(self, nodes: int, ranks_a_node: int, step_time: float) -> None:
        self._size, world_size = ranks_a_node, nodes * ranks_a_node
        self._firsts = {True: 0, False: ranks_a_node}  # the first rank of each model
        self._kinds = [is_detailed(self._ranks(node * ranks_a_node), world_size) for node in range(nodes)]
        self.models = {
            kind: _Model(self._ranks(self._firsts[kind]), world_size, step_time) for kind in set(self._kinds)
        }

    def _ranks(self, first: int) -> range:
        return range(first, first + self._size)

    def _moved(self, tables: tuple[ev.Table, ...], node: int) -> tuple[ev.Table, ...]:
        shift = node * self._size - self._firsts[self._kinds[node]]
        return tuple(replace(table, ranks=tuple(rank + shift for rank in table.ranks)) for table in tables)

    def begin_round(self, now: float) -> None:
        for model in self.models.values():
            model.begin_round(now)

    def records(self, now: float, ended: bool) -> Iterator[tuple[int, ev.Measurements]]:
        """Yields the records that are due, each with its node."""
        due = {kind: model.records(now, ended) for kind, model in self.models.items()}
        for node, kind in enumerate(self._kinds):
            for record in due[kind]:
                yield node, ev.Measurements(self._moved(record.tables, node))

    def recent(self, node: int, now: float) -> tuple[ev.Table, ...]:
        return self._moved(self.models[self._kinds[node]].recent(now), node)
