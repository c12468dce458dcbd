"""Hands each rank's losses to its `Losses`."""

from collections.abc import Iterator, Mapping, Sequence

from agent_plugin.monitor.measuring.samples import Sample
from agent_plugin.monitor.worker import Worker
from elasticboard.events import Event


class LossDetector:
    """Logs the level of rank 0's loss after a load. The rest of what it learns goes with the fingerprints."""

    def see(self, worker: Worker, values: Mapping[str, Sequence[Sample]]) -> Iterator[Event]:
        losses = [
            (sample.step, name, sample)
            for name, samples in values.items()
            if name.partition("/")[0] == "loss"
            for sample in samples
        ]
        for step, name, sample in sorted(losses, key=lambda item: item[:2]):
            if name == "loss":
                worker.losses.add(sample)
            else:
                worker.losses.check(step, sample.value)
        yield from worker.losses.after_load(worker.rank, worker.round)
