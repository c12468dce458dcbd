"""Follows the memory of this node's ranks, and logs which of them grows."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from agent_plugin.health.cgroups import Memory
from agent_plugin.monitor import outside
from agent_plugin.monitor.memory.growth import GrowthDetector, Part
from agent_plugin.monitor.memory.lines import adding_line, likeliest
from agent_plugin.monitor.memory.usage import largest, still_shared, usage
from agent_plugin.monitor.worker import Worker
from agent_plugin.probe.requests import Request
from elasticboard.events import Event, MemoryGrowing
from elasticboard.events.memory import Place

READ_EVERY = 0.5  # seconds
CHILDREN_EVERY = 4.0  # seconds between listings of a rank's child processes
# The share of a core that the node spends on reading what ranks share with their children: more while that
# falls, and in the first seconds of training, in which DataLoader workers begin to copy it.
SHARED_DUTY, SHARED_DUTY_ALERT = 0.002, 0.02
ALERT_AT_START = 15.0  # seconds
SHARED_FALL = 1 << 20  # bytes between two readings
LEAST_GROWTH = 48 << 20  # bytes; an allocator's own drift stays below it
# Where much is free, growth must be larger: a share of the room, which for the rank itself has a cap.
ROOM_SHARE = 0.002
ALWAYS_ENOUGH = 192 << 20  # bytes
LONGEST_FORESIGHT = 30 * 86_400.0  # seconds; growth that needs longer to reach the limit is harmless
HOLDERS_PATIENCE = 1.0  # seconds for which the first word waits for the probe to name a variable
RENEW_AFTER = 10.0  # seconds before the figures are logged again; doubled each time
RENEW_AT_LEAST_EVERY = 3_600.0  # seconds
# Children that are forked from a growing rank grow too, so only the first of these that grows is logged.
_ON_HOST: tuple[Place, ...] = ("rank", "children", "copies")


@dataclass
class _Told:
    """What has been logged of one growth."""

    found: float
    event: MemoryGrowing | None = None
    logged: float = 0.0
    renew_after: float = RENEW_AFTER


@dataclass
class _Rank:
    detectors: defaultdict[Place, GrowthDetector] = field(default_factory=lambda: defaultdict(GrowthDetector))
    told: dict[Place, _Told] = field(default_factory=dict)
    children: list[int] = field(default_factory=list)
    children_due: float = 0.0
    forked: list[int] = field(default_factory=list)  # the large ones among them, of which the first is read
    shared: int = 0  # bytes, at the latest reading
    shared_due: float = 0.0
    gpu_step: int = 0  # of the latest reading of its GPU


class MemoryWatch:
    """`read` is called from one thread, on which it may block: /proc waits for a process's memory lock."""

    def __init__(
        self,
        emit: Callable[[Event], None],
        send: Callable[[Worker, Request], None],
        host_memory: Callable[[], Memory | None],
        gpu_size: Callable[[int], int | None],
    ) -> None:
        """`gpu_size` gives the bytes of a rank's GPU."""
        self._emit, self._send = emit, send
        self._host_memory, self._gpu_size = host_memory, gpu_size
        self._ranks: dict[Worker, _Rank] = {}

    def read(self, workers: list[Worker], now: float) -> None:
        """Takes a reading of the live workers that have begun to train, and logs what is new."""
        training = [worker for worker in workers if worker.pace.tick.step and worker.round]
        self._ranks = {worker: self._ranks.get(worker) or _Rank() for worker in training}
        for worker, rank in self._ranks.items():
            if not worker.is_profiled:
                self._read_rank(worker, rank, now)
        for worker, rank in self._ranks.items():
            self._note_changes(worker, rank, now)
        for worker, rank in self._ranks.items():
            for place, told in rank.told.items():
                self._tell(worker, rank, place, told, now)

    def _room(self, worker: Worker, place: Place) -> tuple[int, int] | None:
        """Returns the free bytes and the limit."""
        if place == "gpu":
            size = self._gpu_size(worker.rank)
            return (max(0, size - self._ranks[worker].detectors[place].size), size) if size else None
        memory = self._host_memory()
        return (memory.free, memory.limit) if memory else None

    def _least(self, worker: Worker, place: Place) -> float:
        """Returns the bytes from which growth counts."""
        free, _ = self._room(worker, place) or (0, 0)
        share = ROOM_SHARE * free / (1 if place == "gpu" else len(self._ranks))
        return max(LEAST_GROWTH, min(share, ALWAYS_ENOUGH) if place == "rank" else share)

    def _read_rank(self, worker: Worker, rank: _Rank, now: float) -> None:
        def add(place: Place, size: int, mapped: int, step: int = worker.pace.tick.step) -> None:
            rank.detectors[place].add(Part(now, step, size, mapped), self._least(worker, place))

        if own := usage([worker.rank_pid]):
            add("rank", *own)
        if worker.gpu_memory and worker.gpu_memory[0] != rank.gpu_step:
            rank.gpu_step, size = worker.gpu_memory
            add("gpu", size, size, rank.gpu_step)
        if now >= rank.children_due and worker.process:
            rank.children = [child.pid for child in outside.children(worker.process)]
            rank.forked, rank.children_due = largest(rank.children), now + CHILDREN_EVERY
        if not (of_children := usage(rank.children)):
            return
        add("children", *of_children)
        began = time.thread_time()
        if rank.forked and now >= rank.shared_due and (shared := still_shared(rank.forked[0])) is not None:
            add("copies", -shared * len(rank.forked), -shared * len(rank.forked))
            is_alert = rank.shared - shared > SHARED_FALL or now - worker.pace.first_step < ALERT_AT_START
            duty = (SHARED_DUTY_ALERT if is_alert else SHARED_DUTY) / len(self._ranks)
            rank.shared, rank.shared_due = shared, now + (time.thread_time() - began) / duty

    def _growing(self, worker: Worker, rank: _Rank) -> list[Place]:
        def matters(place: Place) -> bool:
            if not (growth := rank.detectors[place].growth):
                return False
            free, _ = self._room(worker, place) or (0, 0)
            sharing = 1 if place == "gpu" else len(self._ranks)
            return place in rank.told or free < LONGEST_FORESIGHT * growth.per_second * sharing

        on_host = [place for place in _ON_HOST if matters(place)][:1]
        return [*on_host, "gpu"] if matters("gpu") else on_host

    def _note_changes(self, worker: Worker, rank: _Rank, now: float) -> None:
        """Asks the probe about growth that has just been found, and logs the end of any that has stopped."""
        growing = self._growing(worker, rank)
        for place in [place for place in rank.told if place not in growing]:
            if event := rank.told.pop(place).event:
                self._emit(replace(event, over=True))
        for place in growing:
            if place in rank.told:
                continue
            rank.told[place] = _Told(now)
            if place in ("rank", "gpu"):
                worker.holders = None
                self._send(worker, {"type": "holders"})
            for peer, other in self._ranks.items():
                if place not in other.told:
                    other.detectors[place].look_again(self._least(peer, place))
                    self._note_changes(peer, other, now)

    def _tell(self, worker: Worker, rank: _Rank, place: Place, told: _Told, now: float) -> None:
        detector = rank.detectors[place]
        if not (growth := detector.growth) or now - told.found < HOLDERS_PATIENCE:
            return
        is_own = place in ("rank", "gpu")
        holder = likeliest(worker.holders or [], growth.per_step, place == "gpu") if is_own else None
        if told.event and now - told.logged >= told.renew_after:
            told.renew_after = min(RENEW_AT_LEAST_EVERY, 2 * told.renew_after)
        elif told.event and (told.event.holder or not holder):
            return
        free, limit = self._room(worker, place) or (None, None)
        host = self._host_memory()
        told.logged, told.event = (
            now,
            MemoryGrowing(
                rank=worker.rank,
                place=place,
                per_step=math.ceil(growth.per_step),
                per_second=math.ceil(growth.per_second),
                grown=growth.grown,
                steps=growth.last.step - growth.first.step,
                seconds=round(growth.last.time - growth.first.time, 1),
                began_ago=round(now - growth.first.time, 1),
                size=None if place == "copies" else detector.size,
                free=free,
                limit=limit,
                of_cgroup=bool(place != "gpu" and host and host.of_cgroup),
                holder=holder.name if holder else "",
                keeps_graphs=bool(holder and holder.keeps_graphs),
                where=adding_line(holder) if holder else None,
                round=worker.round,
            ),
        )
        self._emit(told.event)
