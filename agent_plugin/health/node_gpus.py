"""Tracks the health of a node's GPUs, and reports their proven faults at once."""

import threading
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from agent_plugin.health import driver, mapping
from agent_plugin.health.faults import FRESH_WITHIN, ProvenFaults
from agent_plugin.health.gpus import GpuRecord
from agent_plugin.health.mapping import RankDevices
from elasticboard import events as ev
from elasticboard.events.text import format_duration

SILENT_AFTER = 8.0  # seconds without a sample, of which there is one every two
SILENT_AT_START = 30.0  # seconds; without persistence mode, the driver first starts every GPU
SILENT_TOO_LONG = 60.0  # seconds; a busy driver is slow, and one whose firmware fails takes 45 s a call
MAX_PROCESSES = 8  # that are named as holding a GPU's memory


class NodeGpus:
    """Keeps a record of each GPU from the driver's messages. Any thread may use it."""

    def __init__(
        self,
        emit: Callable[[ev.Event], None],
        clock: Callable[[], float],
        ranks: Callable[[], Sequence[RankDevices]],
        faults: ProvenFaults,
    ) -> None:
        self._emit, self._clock, self._ranks, self._faults = emit, clock, ranks, faults
        self._lock = threading.RLock()
        self._records: dict[int, GpuRecord] = {}
        self._heard = clock()
        self.absent: driver.Absent | None = None
        self.answered = threading.Event()  # there is a sample, or there will be none

    def take(self, message: driver.Message) -> None:
        with self._lock:
            now = self._clock()
            match message:
                case driver.Absent():
                    self.absent = message
                    self.answered.set()
                case driver.Found() if not self._records:  # a sampler that is started again finds the same
                    self._records = {device.index: GpuRecord(device) for device in message.gpus}
                    self._emit(ev.GpusFound(message.gpus, message.driver))
                case driver.Xid() if message.gpu in self._records:
                    self._records[message.gpu].add_xid(message.xid, now)
                case driver.Sample():
                    self._heard = now
                    for sample in message.gpus:
                        if sample.index in self._records:
                            self._records[sample.index].add_sample(sample, now)
            self.pass_faults_on()
            if isinstance(message, driver.Sample):
                self.answered.set()

    @property
    def _devices(self) -> list[ev.GpuDevice]:
        return [record.device for record in self._records.values()]

    def _uses(self) -> dict[int, mapping.Use]:
        return mapping.uses(self._ranks(), self._devices)

    def pass_faults_on(self, on_a_guess: bool = False) -> None:
        """Reports the faults of the GPUs that the job uses. Those of other GPUs are kept until it uses them.

        So does an old fault of a GPU that the job is only guessed to use: the script may keep off it.
        """
        with self._lock:
            faulty = [(record, record.fault) for record in self._records.values() if record.fault]
            uses = self._uses() if faulty else {}
            for record, proven in faulty:
                if not (use := uses.get(proven.gpu)):
                    continue
                is_guess = use.assumed and mapping.is_guess(self._ranks(), self._devices)
                if record.fault_is_old and is_guess and not on_a_guess:
                    continue
                record.fault = None
                fault = replace(proven, ranks=use.ranks, assumed=use.assumed)
                if self._faults.is_news(fault):
                    self._emit(fault)
                    self._faults.add(fault)

    def samples(self) -> tuple[driver.GpuSample, ...]:
        """Returns each GPU's latest sample."""
        with self._lock:
            return tuple(record.sample for record in self._records.values())

    def silent_for(self, now: float) -> float:
        """Returns the seconds for which the driver has not answered, once they are many."""
        patience = SILENT_AFTER if self.answered.is_set() else SILENT_AT_START
        return round(now - self._heard, 1) if not self.absent and now - self._heard >= patience else 0.0

    def report(self, now: float) -> tuple[tuple[ev.GpuHealth, ...], list[ev.HealthNotice]]:
        """Returns each GPU's health, and the current notices."""
        notices = []
        if silent := self.silent_for(now):
            text = f"the GPU driver has not answered for {format_duration(silent)}"
            notices.append(ev.HealthNotice("driver_silent", "", text, urgent=silent >= SILENT_TOO_LONG))
        with self._lock:
            if not self._records or self.absent:
                return (), notices
            self.pass_faults_on()
            uses, records = self._uses(), self._records.items()
            notices += [
                notice for index, record in records for notice in record.notices(uses.get(index), now)
            ]
            health = tuple(record.health(uses.get(index)) for index, record in records)
        return health if self.answered.is_set() else (), notices

    def size_of(self, index: int) -> int | None:
        return self._records[index].device.memory

    def memory_of(self, rank: int, reader: driver.Driver) -> ev.GpuMemory:
        """Returns who holds the memory of a rank's fullest GPU. It takes up to FRESH_WITHIN."""
        reader.refresh(FRESH_WITHIN, "memory")
        with self._lock:
            ranks, devices = self._ranks(), self._devices
            own = next((item for item in ranks if item.rank == rank), None)
            records = [self._records[index] for index in mapping.gpus_of(own, devices)[0]] if own else []
        if not own or not records:
            return ev.GpuMemory()
        record = max(records, key=lambda item: item.sample.memory_used or 0)
        processes = sorted(record.sample.processes, key=lambda process: -process[1])
        peers = {item.pid: item.rank for item in ranks if item.rank is not None and item is not own}
        others = [(pid, size) for pid, size in processes if pid != own.pid][:MAX_PROCESSES]
        return ev.GpuMemory(
            gpu=record.device.index,
            total=record.device.memory,
            used=record.sample.memory_used,
            others=tuple(others),
            other_ranks=tuple((pid, peers[pid]) for pid, _ in others if pid in peers),
            own_listed=any(pid == own.pid for pid, _ in processes),
        )
