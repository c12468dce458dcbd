"""Runs `worker.py` once for each GPU. Every wait for those processes has a time-out."""

import contextlib
import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec import Struct

from agent_plugin.doctor.reports import Backend, Cuda
from elasticboard.system.reaper import Reaper
from elasticboard.system.stopwatch import Stopwatch

START_WITHIN = 120.0  # seconds; importing torch from a cold network file system can take a minute
TRIAL_WITHIN = 60.0  # seconds; NCCL takes many to connect two nodes of eight GPUs
LOOK_EVERY = 0.2  # seconds
_SCRIPT = str(Path(__file__).with_name("worker.py"))


class Trial(Struct, frozen=True):
    """One node's part in a timed all_reduce: the arguments of `worker.time_all_reduce`."""

    backend: Backend
    host: str
    port: int
    name: str
    first_rank: int
    world_size: int
    size: int  # bytes
    timeout: float = TRIAL_WITHIN - 10  # so that torch's own error, which says more, comes first


class Answer(Struct, frozen=True):
    devices: int = 0
    seconds: float = 0.0
    error: str = ""


class Workers:
    """This node's workers. They are kept from one all_reduce to the next, unless it fails."""

    def __init__(self) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []
        self._cuda = Cuda()
        self._reaper = Reaper()

    def prepare(self, count: int) -> Cuda:
        """Starts workers until there are so many, and returns what they see."""
        new = [self._start(local_rank) for local_rank in range(len(self._processes), count)]
        if new:
            answer = self._collect(new, START_WITHIN, lambda: "")
            self._cuda = Cuda(answer.devices, answer.error)
        return self._cuda

    def run(self, trial: Trial, partner_error: Callable[[], str]) -> Answer:
        """Runs an all_reduce on all workers, and gives up as soon as the partner node does."""
        if self._cuda.error:
            return Answer(error=self._cuda.error)
        for process in self._processes:
            assert process.stdin
            with contextlib.suppress(BrokenPipeError):  # its end is noticed below
                process.stdin.write(msgspec.json.encode(trial) + b"\n")
        return self._collect(self._processes, TRIAL_WITHIN, partner_error)

    def close(self) -> None:
        self._stop()
        self._reaper.close()

    def _start(self, local_rank: int) -> subprocess.Popen[bytes]:
        # It gets none of our streams: one that is stuck in the driver cannot be killed, and whoever reads
        # them would wait for it. With NCCL_DEBUG, the user has asked for its output.
        process = subprocess.Popen(
            [sys.executable, _SCRIPT, str(local_rank)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if "NCCL_DEBUG" in os.environ else subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        self._processes.append(process)
        self._reaper.watch(item.pid for item in self._processes)
        return process

    def _collect(
        self, processes: list[subprocess.Popen[bytes]], seconds: float, partner_error: Callable[[], str]
    ) -> Answer:
        """Waits for an answer from each, and returns the last. The first error stops all workers."""
        pending = {process.stdout: process for process in processes if process.stdout}
        waited, answer = Stopwatch(), Answer()
        while pending and not answer.error:
            if ready := select.select(list(pending), [], [], LOOK_EVERY)[0]:
                answer = _read(pending.pop(ready[0]))
            elif waited.elapsed > seconds:
                answer = Answer(error=f"a worker did not answer in {seconds:g} s")
            else:
                answer = Answer(error=partner_error())
        if answer.error:
            self._stop()
        return answer

    def _stop(self) -> None:
        processes, self._processes = self._processes, []
        for process in processes:
            process.kill()
        self._reaper.watch([])
        # The job that follows needs the GPUs' memory back.
        with contextlib.suppress(subprocess.TimeoutExpired):
            for process in processes:
                process.wait(5)


def _read(process: subprocess.Popen[bytes]) -> Answer:
    assert process.stdout
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(process.stdout.readline(), type=Answer)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(1)
    if (code := process.returncode or 0) < 0:
        return Answer(error=f"a worker was ended by signal {-code} ({signal.strsignal(-code)})")
    return Answer(error=f"a worker ended with exit code {code}")
