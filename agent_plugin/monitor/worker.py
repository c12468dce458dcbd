"""Keeps what the monitor knows of one worker."""

import contextlib
import os
import socket
import struct
import threading
from collections import deque
from dataclasses import dataclass, field
from typing import BinaryIO

import psutil

from agent_plugin.monitor import outside
from agent_plugin.monitor.io_rate import IoMeter, read_counts
from agent_plugin.monitor.messages import (
    Allocator,
    Ending,
    Gpus,
    Hello,
    Holder,
    Joining,
    Message,
    Phases,
    Saving,
)
from agent_plugin.monitor.pace import STALL_AFTER, Pace
from agent_plugin.monitor.polls import Polling
from agent_plugin.monitor.saves import SaveThrottle
from agent_plugin.monitor.silent.fingerprints import Fingerprints
from agent_plugin.monitor.silent.losses import Losses
from agent_plugin.monitor.slow_files import without_hanging
from agent_plugin.monitor.stepless import SteplessPeriod
from agent_plugin.monitor.threads import ThreadState, thread_state
from agent_plugin.monitor.tick import Tick
from agent_plugin.monitor.waiting_share import needs_thread_state
from agent_plugin.output.client import OutputRelay
from agent_plugin.probe.frames import Ownership
from agent_plugin.probe.messages import SaveStage
from agent_plugin.probe.requests import Request
from elasticboard.events import CheckpointBegan, Error, FileWait, Snapshot

CONFIRM_AFTER = 0.6  # seconds between the two snapshots that a proof needs
SILENT_AFTER = 1.0  # seconds without a tick before the probe counts as unable to run
EXIT_PATIENCE = 10.0  # seconds; unloading torch is no stall
SETTLED_AFTER = 1.0  # seconds at another place, after which a stalled rank's snapshot is out of date
RESNAP_LEAST, RESNAP_MOST = 2.0, 600.0  # seconds between snapshots of a rank that stays as it is
OUTPUT_TAIL = 2_000  # bytes of output that an exit and a pulse carry
IO_LEAD = 0.4  # seconds before a stall from which I/O is measured, so that its second snapshot has a rate
IO_EVERY = 0.8  # seconds between readings of a stalled rank's I/O, at least; each pulse then has a new one


@dataclass
class Taken:
    """The latest snapshot of a stall."""

    snapshot: Snapshot
    when: float
    stack: int
    cpu_time: float
    count: int = 1  # of this stall's snapshots so far


@dataclass(eq=False)
class Worker:
    token: str
    round: int  # 0 until its rank is known
    rank: int
    pace: Pace
    ownership: Ownership = field(default_factory=lambda: Ownership(os.path.dirname(os.__file__), ""))
    process: psutil.Process | None = None  # the rank's; a child of the worker if that is a wrapper script
    pid: int = 0
    probe_pid: int = 0  # as in `Hello`; that process may have ended before the message is read
    outputs: tuple[str, ...] = ()  # the files of --tee and --redirects
    relay: OutputRelay | None = None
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
    error_step: int = 0  # the steps that it had made by then
    ending: Ending | None = None
    joining: Joining | None = None
    gpus: Gpus | None = None
    allocator: Allocator | None = None
    held: deque[Message] = field(default_factory=lambda: deque(maxlen=256))  # until its rank is known
    saving: dict[int, CheckpointBegan] = field(default_factory=dict)  # and loading
    on_save: dict[SaveStage, Saving] = field(default_factory=dict)  # its latest message of each stage
    failed_load: str = ""  # the path of its latest load, if that failed
    throttle: SaveThrottle = field(default_factory=SaveThrottle)
    last_words: list[Message] = field(default_factory=list)  # of a process that may not be the rank
    failed_at: float | None = None  # by `time.monotonic`
    fault_output: str = ""  # where the script has asked faulthandler to write, if to its stderr
    stderr_file: tuple[str, int] | None = None  # as in `Hello`
    stdout_file: tuple[str, int] | None = None
    groups: dict[str, str] = field(default_factory=dict)  # as in `Snapshot`
    shared_counts: BinaryIO | None = None  # see probe/shared_counts.py
    shared_values: BinaryIO | None = None  # see probe/measuring/shared_values.py
    oom_kills: int | None = field(default_factory=outside.oom_kills)
    # Readings of the time and the resident bytes.
    memory: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=240))
    io: IoMeter = field(default_factory=IoMeter)
    fingerprints: Fingerprints = field(default_factory=Fingerprints)
    losses: Losses = field(default_factory=Losses)
    polling: Polling | None = None  # as long as it makes no progress and stays in that loop
    file_waits: dict[int, FileWait] = field(default_factory=dict)  # last seen, by child's pid; 0 is its own
    drought: SteplessPeriod | None = None  # as of the latest pulse
    drought_taken: float = 0.0  # the start of the latest such period of which a snapshot was taken
    is_profiled: bool = False  # torch.profiler runs in it on request
    gpu_memory: tuple[int, int] | None = None  # the latest step at which that was measured, and the bytes
    holders: list[Holder] | None = None  # the script's variables that grow, once the probe has looked
    _cpu: tuple[float, float] = (0.0, 0.0)  # the time of the last reading, and the CPU seconds until then

    def attach(self, pid: int) -> None:
        """Takes this process for the rank's, unless a probe has connected from another."""
        try:
            process = psutil.Process(pid)
        except psutil.Error:
            process = None  # a wrapper script must not get the signals that are meant for the rank
        if self.probe_pid in (0, pid):
            self.process = process

    @property
    def rank_pid(self) -> int:
        return self.probe_pid or (self.process.pid if self.process else self.pid)

    @property
    def is_taken(self) -> bool:
        """Whether a live process has joined a group or made a step, so that no child can replace it."""
        return bool(self.connection and (self.joining or self.pace.tick.step))

    @property
    def is_leaving(self) -> bool:
        """Whether its probe has ended. Its last snapshot is then better than any taken from outside."""
        return (self.probed and not self.connection) or bool(self.error and "exiting" in self.on_save)

    @property
    def is_in_doubt(self) -> bool:
        """Whether the process may be a helper of the worker's, whose failure would not be the rank's."""
        has_peers = self.joining is not None and self.joining.world_size > 1
        return self.rank_pid != self.pid and (self.below_a_python or not has_peers)

    def greet(self, connection: socket.socket, hello: Hello, shared: list[BinaryIO], now: float) -> None:
        """Records this process as the rank. It may also be the same process, connecting again."""
        if self.probed and hello.pid != self.rank_pid:
            self.pace, self.joining, self.ending, self.taken = Pace(now), None, None, None
            self.last_words, self.fault_output, self.aborting = [], "", False
            self.fingerprints, self.losses = Fingerprints(), Losses()
            self.successors += 1
            self.below_a_python = self.connection is not None
        self.probe_pid = hello.pid
        self.attach(hello.pid)
        self.connection, self.probed = connection, True
        if shared:  # a probe that connects again passes none
            self.shared_counts, self.shared_values = shared[0], shared[1] if len(shared) > 1 else None
        self.ownership.stdlib = hello.stdlib
        self.stderr_file, self.stdout_file = hello.stderr_file, hello.stdout_file
        self.hung_up.clear()

    def add_tick(self, tick: Tick, now: float) -> None:
        self.pace.add(tick, now, self._thread_state(tick) if needs_thread_state(tick) else "")
        polling = self.polling
        if polling and (self.pace.moved > polling.since or not polling.goes_on(tick.user_frames)):
            self.polling = None

    def add_phases(self, message: Phases, now: float) -> Request | None:
        """Takes newly timed steps, and returns what to ask of the probe, if anything."""
        tick, timing = self.pace.tick, self.pace.timing
        cpu = timing.cpu.read(self.rank_pid, tick.thread_id or self.rank_pid, now)
        return timing.add(message, cpu, tick.calls, now)

    def _thread_state(self, tick: Tick) -> ThreadState:
        return thread_state(self.rank_pid, tick.thread_id or self.rank_pid)

    def final_counts(self) -> tuple[int, int]:
        """Returns the exact steps and skipped steps of a process whose probe no longer runs."""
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
        """Returns the seconds since the latest tick if the probe seems unable to run, else 0."""
        return now - self.pace.heard if now - self.pace.heard > SILENT_AFTER else 0.0

    def stalled_on(self) -> Taken | None:
        """Returns the latest snapshot of the pause that is going on now."""
        return self.taken if self.taken and self.taken.when >= self.pace.moved else None

    def needs_evidence(self, now: float) -> bool:
        """Whether a snapshot of a stall is due. They come further apart as the stall goes on."""
        pace, idle = self.pace, now - self.pace.moved
        if not (taken := self.stalled_on()):
            if idle < STALL_AFTER:
                return False
            return idle >= (EXIT_PATIENCE if self.hung_up.is_set() else pace.stall_after(now))
        since = now - taken.when
        # A host that waits for its GPU may spin through many lines, so there the counters alone confirm.
        if pace.tick.asynchronous and taken.count == 1:
            return since >= CONFIRM_AFTER
        if pace.tick.stack == taken.stack:
            changed = bool(self.silent(now)) != bool(taken.snapshot.silent)
            if not taken.snapshot.repeats or changed:
                return since >= max(CONFIRM_AFTER, idle / 10)
        elif now - pace.stack_changed >= SETTLED_AFTER:
            return since >= max(SETTLED_AFTER, idle / 10)
        return since >= min(max(RESNAP_LEAST, idle / 2), RESNAP_MOST) and not pace.in_routine(now)

    def relayed(self, size: int, written_since: float = 0.0) -> str | None:
        """Returns the last bytes that it has printed, if those pass through the node's relay."""
        return self.relay.tail(self.token, size, written_since) if self.relay else None

    def output(self) -> str:
        """Returns its last lines, as far as the log is to have them."""
        if self.relay and not self.relay.is_wanted:
            return ""
        if (relayed := self.relayed(OUTPUT_TAIL)) is not None:
            return relayed
        return without_hanging(self.outputs[0], self._read_output, "") if self.outputs else ""

    def _read_output(self) -> str:
        tails = []
        for path in self.outputs:
            with contextlib.suppress(OSError), open(path, "rb") as file:
                start = file.seek(max(0, os.fstat(file.fileno()).st_size - OUTPUT_TAIL))
                text = file.read(OUTPUT_TAIL).decode(errors="replace")
                tails.append(text.partition("\n")[2] or text if start else text)
        return "".join(tails)

    def measure_io(self, now: float, at_once: bool = False) -> int:
        """Returns the rank's `io_rate`. Its counts are read now and then, from shortly before a stall on."""
        pace, idle = self.pace, now - self.pace.moved
        if not self.process or self.exited or idle < STALL_AFTER - IO_LEAD:
            return 0
        if idle < pace.stall_after(now) - IO_LEAD:
            return 0
        if now - self.io.last_read(pace.moved) >= (IO_LEAD / 2 if at_once else IO_EVERY):
            call = pace.tick.host_call
            if not call and self._thread_state(pace.tick) == "child":
                call = "subprocess"  # such as `os.system`
            port = self.joining.address.rpartition(":")[2] if self.joining else ""
            thread_id = pace.tick.thread_id or self.rank_pid
            counts = read_counts(self.process, thread_id, call, int(port) if port.isdecimal() else 0)
            self.io.add(counts, pace.moved, now)
        return self.io.rate(pace.moved)

    def still(self, now: float) -> float:
        """Returns the seconds without progress, without a change of stack, and without moving data."""
        changed = self.pace.stack_changed
        if polling := self.polling:
            changed = min(changed, polling.since)  # going round a polling loop is no sign of life
        return now - max(self.pace.moved, changed, self.io.last_active)

    def cpu_share(self, now: float) -> float:
        """Returns the cores that it has used since the previous call."""
        (then, spent), cpu_time = self._cpu, self.cpu_time()
        self._cpu = now, cpu_time
        return max(0.0, cpu_time - spent) / (now - then) if then and now > then else 0.0
