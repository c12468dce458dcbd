"""Runs `sampler.py` and passes on its messages. Every wait for that process has a time-out."""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from agent_plugin.probe import contract
from elasticboard.events import GpuDevice

STARTS = 5  # of the sampler in all; a library that crashes it so often will go on doing so
RESTART_AFTER = 1.0  # seconds
_SCRIPT = str(Path(__file__).with_name("sampler.py"))


class GpuSample(Struct, frozen=True):
    """One GPU's figures as NVML has them: the counters are totals."""

    index: int
    lost: bool = False
    open_error: str = ""  # why the driver gave no handle for it; a dead GPU often gives "Unknown Error"
    reset_required: bool = False  # a call was refused for that reason
    recovery_action: int = 0
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None
    remap_pending: bool = False
    remap_failed: bool | None = None
    utilization: int | None = None
    memory_used: int | None = None
    milliwatts: int | None = None
    temperature: int | None = None
    throttle: int | None = None  # a bit for each reason
    nvlinks_up: int | None = None
    nvlink_errors: int | None = None
    processes: tuple[tuple[int, int], ...] = ()  # pid and bytes


class _Tagged(Struct, tag_field="type", tag=str.lower):
    pass


class Absent(_Tagged):
    """There is no GPU to read."""

    error: str = ""  # empty where the machine just has no driver or no GPU


class Found(_Tagged):
    gpus: tuple[GpuDevice, ...]
    driver: str = ""


class Sample(_Tagged):
    gpus: tuple[GpuSample, ...]
    answers: int = 0  # the number of the latest request


class Xid(_Tagged):
    gpu: int
    xid: int


Message = Absent | Found | Sample | Xid
_decoder: msgspec.json.Decoder[Message] = msgspec.json.Decoder(Message)


class Driver:
    """Keeps a sampler running where there are GPUs. `deliver` is called on a thread of its own."""

    def __init__(self, deliver: Callable[[Message], None]) -> None:
        self._deliver = deliver
        self._process: subprocess.Popen[bytes] | None = None
        self._changed = threading.Condition()
        self._asked = self._answered = self._given_up = 0
        self._sampling = False
        self._closed = threading.Event()
        # The sampler is killed when the thread that started it ends, so this one stays as long as it does.
        threading.Thread(target=self._run, name="elasticboard-gpus", daemon=True).start()

    @property
    def pid(self) -> int | None:
        """The sampler's process id, or None while none runs."""
        return process.pid if (process := self._process) else None

    def refresh(self, timeout: float, what: Literal["vitals", "memory"] = "vitals") -> bool:
        """Asks for a new sample. Returns whether it was delivered within so many seconds."""
        with self._changed:
            # A sampler that still owes an answer hangs, and is not waited for a second time.
            if self._answered < self._given_up or not (
                self._sampling and self._process and self._process.stdin
            ):
                return False
            number = self._asked = self._asked + 1
            try:
                os.write(self._process.stdin.fileno(), f"{number} {what}\n".encode())
            except (OSError, ValueError):
                return False
            if not self._changed.wait_for(lambda: self._answered >= number, timeout):
                self._given_up = number
            return self._answered >= number

    def close(self) -> None:
        self._closed.set()
        if process := self._process:
            process.kill()

    def _start(self) -> subprocess.Popen[bytes]:
        # Its own session keeps the terminal's signals away. It gets none of our streams: one that is stuck
        # in the driver cannot be killed, and whoever reads them would wait for it.
        return subprocess.Popen(
            [sys.executable, _SCRIPT, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={name: value for name, value in os.environ.items() if name != contract.FOLDER_VARIABLE},
            start_new_session=True,
        )

    def _run(self) -> None:
        for _ in range(STARTS):
            try:
                process = self._process = self._start()
            except OSError as error:
                self._deliver(Absent(f"its reader cannot be started: {error}"))
                return
            if self._closed.is_set():
                process.kill()
            with contextlib.suppress(OSError), process:
                is_absent = self._read(process)
                with self._changed:
                    self._process, self._sampling = None, False
                    self._given_up = 0
                process.kill()
            if is_absent or self._closed.wait(RESTART_AFTER):
                return
        self._deliver(Absent("the process that reads it keeps failing"))

    def _read(self, process: subprocess.Popen[bytes]) -> bool:
        """Delivers a sampler's messages until it ends. Returns whether it has found no GPU."""
        assert process.stdin and process.stdout
        os.set_blocking(process.stdin.fileno(), False)
        for line in process.stdout:
            try:
                message = _decoder.decode(line)
            except msgspec.DecodeError:
                continue
            self._deliver(message)
            if isinstance(message, Absent):
                return True
            if isinstance(message, Sample):
                with self._changed:
                    self._sampling, self._answered = True, max(self._answered, message.answers)
                    self._changed.notify_all()
        return False
