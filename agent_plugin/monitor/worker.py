"""The monitor's record of one worker."""

import contextlib
import os
import socket
import struct
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import BinaryIO

import psutil
from msgspec import convert

from agent_plugin.monitor import outside
from agent_plugin.monitor.messages import Ending, Hello, Joining, Message
from agent_plugin.monitor.pace import STALL_AFTER, Pace
from agent_plugin.monitor.saves import SaveThrottle
from agent_plugin.monitor.sources import annotate
from agent_plugin.probe.frames import Ownership
from elasticboard.events import CheckpointBegan, Error, Frame, RankPulse, Snapshot, TimeSpent

CONFIRM_AFTER = 0.6  # seconds between the two snapshots that a proof needs
SILENT_AFTER = 1.0  # seconds without a tick before the probe counts as unable to run
EXIT_PATIENCE = 10.0  # seconds; unloading torch is no stall
RESNAP_MOST = 600.0  # seconds between snapshots of a rank that stays as it is
OUTPUT_TAIL = 2_000  # bytes of each captured stream
HARDLY_WAITS = 0.3  # only a rank that waits less can be a straggler, so only its place is logged
IO_NOISE = 4_096  # bytes; a stack dump or a progress bar is not work


@dataclass
class Taken:
    """The latest snapshot of a stall."""

    snapshot: Snapshot
    when: float
    stack: int
    cpu_time: float


@dataclass(eq=False)
class Worker:
    token: str
    round: int  # 0 until its rank is known
    rank: int
    pace: Pace
    ownership: Ownership = field(default_factory=lambda: Ownership(os.path.dirname(os.__file__), ""))
    process: psutil.Process | None = None  # the rank's; a child of the worker if that is a wrapper script
    pid: int = 0
    outputs: tuple[str, ...] = ()
    connection: socket.socket | None = None
    hung_up: threading.Event = field(default_factory=threading.Event)
    probed: bool = False
    below_a_python: bool = False  # the process has taken the place of its parent, which may want it back
    successors: int = 0  # how often another process has become the rank
    exited: bool = False
    recorded: bool = False  # its exit is in the log
    aborting: bool = False
    taken: Taken | None = None
    error: Error | None = None
    ending: Ending | None = None
    joining: Joining | None = None
    held: deque[Message] = field(default_factory=lambda: deque(maxlen=256))  # until its rank is known
    saving: dict[int, CheckpointBegan] = field(default_factory=dict)  # and loading
    failed_load: str = ""  # the path of its latest load, if that failed
    throttle: SaveThrottle = field(default_factory=SaveThrottle)
    last_words: list[Message] = field(default_factory=list)  # of a process that may not be the rank
    failed_at: float | None = None  # by `time.monotonic`
    fault_output: str = ""  # where the script has asked faulthandler to write, if to its stderr
    shared_counts: BinaryIO | None = None  # see probe/shared_counts.py
    oom_kills: int | None = field(default_factory=outside.oom_kills)
    memory: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=240))
    _cpu: tuple[float, float] = (0.0, 0.0)
    _io: tuple[float, int] = (0.0, 0)

    def attach(self, pid: int) -> None:
        with contextlib.suppress(psutil.Error):
            self.process = psutil.Process(pid)

    @property
    def rank_pid(self) -> int:
        return self.process.pid if self.process else self.pid

    @property
    def is_taken(self) -> bool:
        """Whether a live process has shown itself to be the rank, so that no child can take its place."""
        return bool(self.connection and (self.joining or self.pace.tick.step))

    @property
    def is_leaving(self) -> bool:
        """Whether its probe has ended, which has then sent better evidence than can be had from outside."""
        return self.probed and not self.connection

    @property
    def is_in_doubt(self) -> bool:
        """Whether the process may be a helper of the worker's, whose failure would not be the rank's."""
        has_peers = self.joining is not None and self.joining.world_size > 1
        return self.rank_pid != self.pid and (self.below_a_python or not has_peers)

    def greet(self, connection: socket.socket, hello: Hello, count: BinaryIO | None, now: float) -> None:
        """This process is the rank from now on. It may also be the same one, calling again."""
        if self.probed and hello.pid != self.rank_pid:
            self.pace, self.joining, self.ending, self.taken = Pace(now), None, None, None
            self.last_words, self.fault_output, self.aborting = [], "", False
            self.successors += 1
            self.below_a_python = self.connection is not None
        self.attach(hello.pid)
        self.connection, self.probed = connection, True
        self.shared_counts = count or self.shared_counts
        self.ownership.stdlib = hello.stdlib
        self.hung_up.clear()

    def final_counts(self) -> tuple[int, int]:
        """The exact steps and skipped steps of a process whose probe no longer runs."""
        tick = self.pace.tick
        shared = os.pread(self.shared_counts.fileno(), 16, 0) if self.shared_counts else bytes(16)
        steps, skipped = struct.unpack("2q", shared)
        return max(tick.step, steps), max(tick.skipped, skipped)

    def dismissed(self) -> bool:
        """Whether a foreign launcher has told it to end, so that what it raises is no fault."""
        return False

    def sample_memory(self, now: float) -> None:
        with contextlib.suppress(psutil.Error):
            if self.process and (resident := self.process.memory_info().rss):
                self.memory.append((now, resident))

    def cpu_time(self) -> float:
        with contextlib.suppress(psutil.Error):
            if self.process:
                return sum(self.process.cpu_times()[:2])
        return 0.0

    def status(self) -> str:
        with contextlib.suppress(psutil.Error):
            if self.process:
                return self.process.status()
        return psutil.STATUS_DEAD

    def silent(self, now: float) -> float:
        return now - self.pace.heard if now - self.pace.heard > SILENT_AFTER else 0.0

    def stalled_on(self) -> Taken | None:
        """The snapshot of the pause that is going on now."""
        return self.taken if self.taken and self.taken.when >= self.pace.moved else None

    def needs_evidence(self, now: float) -> bool:
        idle = now - self.pace.moved
        if not (taken := self.stalled_on()):
            return idle >= STALL_AFTER and idle >= (
                EXIT_PATIENCE if self.hung_up.is_set() else self.pace.stall_after(now)
            )
        since = now - taken.when
        if self.pace.tick.stack == taken.stack:
            changed = bool(self.silent(now)) != bool(taken.snapshot.silent)
            if not taken.snapshot.repeats or changed:
                return since >= max(CONFIRM_AFTER, idle / 10)
        elif now - self.pace.stack_changed >= 1.0:  # it has settled somewhere else
            return since >= max(1.0, idle / 10)
        return since >= min(max(2.0, idle / 2), RESNAP_MOST) and not self.pace.in_routine(now)

    def output(self) -> str:
        tails = []
        for path in self.outputs:
            with contextlib.suppress(OSError), open(path, "rb") as file:
                start = file.seek(max(0, os.fstat(file.fileno()).st_size - OUTPUT_TAIL))
                text = file.read(OUTPUT_TAIL).decode(errors="replace")
                tails.append(text.partition("\n")[2] or text if start else text)
        return "".join(tails)

    def _still(self, now: float) -> float:
        if now - self.pace.moved > 1 and self.process:
            moved = outside.io_bytes([self.process, *outside.children(self.process)])
            if moved and abs(moved - self._io[1]) > IO_NOISE:
                self._io = now, moved
        return now - max(self.pace.moved, self.pace.stack_changed, self._io[0])

    def pulse(self, now: float) -> RankPulse:
        tick, cpu_time = self.pace.tick, self.cpu_time()
        then, spent = self._cpu
        self._cpu = now, cpu_time
        waiting, samples, busy_at = self.pace.share_waiting(now) or (None, 0, tick.where)
        if waiting is not None and waiting > HARDLY_WAITS:
            busy_at = None
        step, skipped = self.final_counts() if self.exited or self.silent(now) else (tick.step, tick.skipped)
        return RankPulse(
            rank=self.rank,
            step=step,
            collectives=tick.enqueued,
            completed=tick.completed,
            issued=tick.issued,
            step_time=round(self.pace.step_time, 4),
            unsynced=self.pace.unsynced,
            idle=round(now - self.pace.moved, 1),
            still=round(self._still(now), 1),
            waiting=None if waiting is None else round(waiting, 2),
            samples=samples,
            busy_at=convert(annotate(self.ownership.frame(busy_at)), Frame) if busy_at else None,
            cpu=round(max(0.0, cpu_time - spent) / (now - then), 2) if then and now > then else 0.0,
            memory=self.memory[-1][1] if self.memory else 0,
            output=self.output(),
            skipped=skipped,
            skipped_in_a_row=tick.skipped_in_a_row,
            uncounted=round(self.pace.uncounted_for(now), 1),
        )


def time_spent(workers: list[Worker]) -> TimeSpent | None:
    """The account of the first of a node's workers that makes steps, with the longest time in saves."""
    ticks = [worker.pace.tick for worker in workers]
    saves = round(max((tick.saves for tick in ticks), default=0.0), 2)
    if not (tick := next((tick for tick in ticks if tick.step), None)):
        return TimeSpent(saves=saves) if saves else None
    return TimeSpent(tick.step, round(tick.training, 2), saves, round(time.monotonic() - tick.last_step, 2))
