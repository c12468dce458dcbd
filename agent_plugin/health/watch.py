"""Keeps a node's health up to date, and logs its faults and notices.

Whatever can block has a thread of its own: the ports, and each file system. NVML has a process.
"""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from msgspec.structs import replace

from agent_plugin.health import driver
from agent_plugin.health.cgroups import Memory
from agent_plugin.health.checkpoint_disks import CheckpointDisks
from agent_plugin.health.disks import Disk
from agent_plugin.health.faults import ProvenFaults
from agent_plugin.health.files import system_root
from agent_plugin.health.host import Host
from agent_plugin.health.mapping import RankDevices
from agent_plugin.health.node_gpus import NodeGpus
from agent_plugin.health.notices import NoticeBook
from agent_plugin.health.ports import find_ports
from elasticboard import events as ev
from elasticboard.system.stderr import warn

OFF_VARIABLE = "ELASTICBOARD_HEALTH_OFF"  # the user's: any of PARTS, or `all`
PARTS = ("gpus", "ports", "host")
READ_EVERY = 1.0  # seconds
PORTS_EVERY = 2.0  # seconds; a transfer is retried for longer than that


class HealthWatch:
    """Reads the node's health in the background, and keeps the latest in `health`. No method can hang."""

    def __init__(
        self,
        emit: Callable[[ev.Event], None],
        clock: Callable[[], float],
        ranks: Callable[[], Sequence[RankDevices]],
        faults: ProvenFaults,
        harmless: Callable[[str], AbstractContextManager[None]],
    ) -> None:
        self._emit, self._clock, self._harmless = emit, clock, harmless
        self.health: ev.NodeHealth | None = None
        self._training = False  # the workers are past their start, in which memory always grows
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._notices = NoticeBook()
        off = set(os.environ.get(OFF_VARIABLE, "").replace(",", " ").split())
        if unknown := off - {"all", *PARTS}:
            warn(f"{OFF_VARIABLE} names no part {min(unknown)!r}. There are: {', '.join(PARTS)}.")
        parts = set() if "all" in off else set(PARTS) - off
        root = system_root()
        self._host = Host(root) if "host" in parts else None
        self._host_health = ev.HostHealth()
        self._shared_memory = Disk(f"{root}/dev/shm", "shared_memory")
        self._checkpoints = CheckpointDisks(self._follow)
        self._ports = find_ports(root) if "ports" in parts else []
        self._gpus = NodeGpus(emit, clock, ranks, faults)
        self.driver = driver.Driver(self._take) if "gpus" in parts else None
        if self.driver:
            faults.refresh = self._look_after_failure
        else:
            self._gpus.take(driver.Absent())
        if self._ports:
            self._repeat("ports", self._read_ports, PORTS_EVERY)
        if parts:
            self._repeat("health", self._read, READ_EVERY)

    @property
    def memory(self) -> Memory | None:
        """The host's memory against its nearest limit, as last read."""
        return self._host.memory if self._host else None

    def note_checkpoint(self, event: ev.Event) -> None:
        """Takes a save's or a load's events, from which the place and size of the next save follow."""
        if self._host:
            self._checkpoints.note(event)

    def expect_checkpoint(self, folder: str, size: int) -> None:
        """Takes where the first checkpoint is likely to go, and its least bytes."""
        if self._host:
            self._checkpoints.expect(folder, size)

    def begin_round(self) -> None:
        """Notes that the workers have been replaced, so that none trains and no save is under way."""
        self._training = False
        self._notices.begin_round()
        for disk in self._checkpoints.disks:
            disk.next_checkpoint.under_way.clear()

    def begin_training(self) -> None:
        self._training = True
        if self._host:
            self._host.forget_peaks()

    def gpu_size(self, rank: int) -> int | None:
        """Returns the bytes of memory that a rank's GPU has."""
        used = [gpu.index for gpu in self.health.gpus if rank in gpu.ranks] if self.health else []
        return self._gpus.size_of(used[0]) if used else None

    def gpu_memory(self, rank: int) -> ev.GpuMemory:
        """Returns who holds the memory of a rank's GPU, within a fraction of a second."""
        return self._gpus.memory_of(rank, self.driver) if self.driver else ev.GpuMemory()

    def close(self) -> None:
        self._closed.set()
        if self.driver:
            self.driver.close()

    def _look_after_failure(self, timeout: float) -> None:
        with self._harmless("read the node's GPUs"):
            if self.driver:
                self.driver.refresh(timeout)
            self._gpus.pass_faults_on(on_a_guess=True)

    def _repeat(self, name: str, read: Callable[[], None], seconds: float) -> None:
        def run() -> None:
            while True:
                with self._harmless(f"read the node's {name}"):
                    read()
                if self._closed.wait(seconds):
                    return

        threading.Thread(target=run, name=f"elasticboard-{name}", daemon=True).start()

    def _follow(self, disk: Disk) -> None:
        def read() -> None:
            if disk in self._checkpoints.disks:  # else checkpoints have turned out to go elsewhere
                disk.read(self._clock)

        self._repeat("disk", read, READ_EVERY)

    def _take(self, message: driver.Message) -> None:
        with self._harmless("read the node's GPUs"):
            is_first = not self._gpus.answered.is_set()
            self._gpus.take(message)
            if isinstance(message, driver.Absent) and message.error:
                warn(f"Cannot read the GPUs' health from NVML: {message.error}. Training goes on.")
            elif isinstance(message, driver.Xid) or (is_first and isinstance(message, driver.Sample)):
                self._publish()  # an Xid may explain a crash that follows at once

    def _read_ports(self) -> None:
        for port in self._ports:
            port.read(self._clock())

    def _read(self) -> None:
        if self._host:
            self._host_health = self._host.read(self._clock())
            self._shared_memory.read(self._clock)  # it is in memory, and cannot hang
        self._publish()

    def _publish(self) -> None:
        with self._lock:
            now = self._clock()
            gpus, notices = self._gpus.report(now)
            ports = [port for port in self._ports if port.was_active]
            disks = [self._shared_memory, *self._checkpoints.disks]
            notices += [notice for port in ports for notice in port.notices(now)]
            notices += [notice for disk in disks for notice in disk.notices(now)]
            if self._host:
                notices += self._host.notices(self._training, now)
            spaces = tuple(space for disk in disks if (space := disk.health()))
            self.health = ev.NodeHealth(
                gpus=gpus,
                ports=tuple(port.health() for port in ports),
                host=replace(self._host_health, disks=spaces),
                driver_silent=self._gpus.silent_for(now),
            )
            for notice in self._notices.update(notices, now):
                if not self._closed.is_set():
                    self._emit(notice)
