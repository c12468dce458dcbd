"""Finds out which of the node's GPUs each worker uses."""

import os
import re
from collections.abc import Sequence

from msgspec.structs import replace

from agent_plugin.health.mapping import RankDevices
from agent_plugin.health.watch import HealthWatch
from agent_plugin.monitor.worker import Worker
from elasticboard import events as ev

_GPU_OUT_OF_MEMORY = re.compile(r"(CUDA|HIP)[\w :]{0,20}out of memory|_STATUS_ALLOC_FAILED", re.IGNORECASE)


class RankGpus:
    """Knows which GPUs the node's workers use, also before they have started and between rounds."""

    def __init__(self) -> None:
        self.planned = 0  # the workers that the node runs in a round, where our agent starts them
        self._seen: dict[int, Sequence[str]] = {}  # the UUIDs that each local rank last used

    def of(self, workers: list[Worker]) -> list[RankDevices]:
        inherited = os.environ.get("CUDA_VISIBLE_DEVICES")
        if not workers:
            return [
                RankDevices(None, local, inherited, self._seen.get(local)) for local in range(self.planned)
            ]
        found = []
        for position, worker in enumerate(sorted(workers, key=lambda item: item.rank)):
            told = worker.gpus
            local = position if told is None or told.local_rank is None else told.local_rank
            if told and told.uuids is not None:
                self._seen[local] = told.uuids
            visible = told.visible if told else inherited
            if told or self.planned:  # a foreign launcher may have given it other devices than ours
                found.append(RankDevices(worker.rank, local, visible, self._seen.get(local), worker.rank_pid))
        return found


def memory_report(worker: Worker, error: ev.Error, health: HealthWatch) -> ev.GpuMemoryExhausted | None:
    """Returns who held the GPU's memory, if that is what the worker has run out of."""
    if not any(_GPU_OUT_OF_MEMORY.search(link.message) for link in (error, *error.causes)):
        return None
    memory = health.gpu_memory(worker.rank)
    if worker.allocator:
        memory = replace(memory, allocated=worker.allocator.allocated, reserved=worker.allocator.reserved)
    return (
        None if memory == ev.GpuMemory() else ev.GpuMemoryExhausted(worker.rank, memory, round=worker.round)
    )
