"""Passes a `profile` command on to this node's ranks, logs how it goes, and stores their traces."""

import contextlib
import gzip
import os
import shutil
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

from agent_plugin.monitor import messages
from agent_plugin.monitor.safety import harmless
from agent_plugin.monitor.worker import Worker
from agent_plugin.probe.requests import Request
from elasticboard.events import Command, ProfileProgress
from elasticboard.events.profiling import STEP_TIMEOUT
from elasticboard.events.text import format_bytes
from elasticboard.log import Recorder, safe_name
from elasticboard.log.traces import trace_path

LONG_STEP = 5.0  # seconds without a step that end a recording, unless the steps are slow
TIMES_USUAL = 3  # a step may take so many times as long as the rank's recent ones
LARGEST_TRACE = 2 << 30  # bytes before compression; a browser can open no more
COMPRESSION = 3  # gzip's level; a trace shrinks to a twentieth, and higher ones gain little for their CPU
MOST_ROOM = 1 << 30  # bytes by which a rank may grow while it records; a step's activations count too
LEAST_ROOM = 16 << 20  # bytes; with less, a profile is not worth the risk
WRITING_TAKES = 16  # times the memory of the recording; 7 was measured, and the trace may be in memory too
LAST_STORE = 10.0  # seconds for which the node's exit waits for traces that are being stored


class Profiles:
    def __init__(
        self,
        recorder: Recorder,
        send: Callable[[Worker, Request], None],
        free_memory: Callable[[], int | None],
    ) -> None:
        self._free_memory = free_memory
        self._recorder = recorder
        self._send = send
        self._storing: list[threading.Thread] = []

    def order(self, command: Command, workers: list[Worker]) -> None:
        """Has those of these workers record that the command names."""
        named = [worker for worker in workers if worker.rank in command.ranks]
        free = self._free_memory()
        for worker in named:
            room = MOST_ROOM if free is None else min(MOST_ROOM, free // (WRITING_TAKES * len(named)))
            if room < LEAST_ROOM:
                self._fail(worker, command.id, f"its node has only {format_bytes(free or 0)} of memory left")
                continue
            if worker.exited or not worker.connection:
                why = "it has ended" if worker.probed or worker.exited else "it has no probe"
                self._fail(worker, command.id, why)
                continue
            usual = TIMES_USUAL * worker.pace.step_time
            self._send(
                worker,
                {
                    "type": "profile",
                    "command": safe_name(command.id),  # it becomes part of a file's name
                    "steps": command.steps,
                    "deadline": time.monotonic() + max(STEP_TIMEOUT, usual),
                    "longest_step": max(LONG_STEP, usual),
                    "room": room,
                },
            )

    def note(self, worker: Worker, message: messages.Profiling) -> None:
        """Logs a rank's word. Another thread stores its trace, since the log's storage may hang."""
        worker.is_profiled = message.stage not in ("written", "failed")
        if message.stage != "written":
            stage, detail = message.stage, message.detail
            self._recorder.emit(
                ProfileProgress(message.command, worker.rank, stage, detail=detail, round=worker.round)
            )
            return
        thread = threading.Thread(
            target=self._store, args=(worker, message), name="elasticboard-trace", daemon=True
        )
        self._storing = [*(other for other in self._storing if other.is_alive()), thread]
        thread.start()

    def finish(self) -> None:
        """Waits for the traces that are being stored, within reason."""
        deadline = time.monotonic() + LAST_STORE
        storing, self._storing = self._storing, []
        for thread in storing:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _fail(self, worker: Worker, command: str, why: str) -> None:
        self._recorder.emit(ProfileProgress(command, worker.rank, "failed", detail=why, round=worker.round))

    def _store(self, worker: Worker, message: messages.Profiling) -> None:
        with harmless(self._recorder, "store a profile"):
            log, job = self._recorder.log, self._recorder.job or "job"
            path = trace_path(log, job, f"rank{worker.rank}.{message.command}")
            try:
                if (size := os.path.getsize(message.path)) > LARGEST_TRACE:
                    self._fail(worker, message.command, f"its trace of {format_bytes(size)} is too large")
                    return
                size = _compress(message.path, path)
            except OSError as error:
                self._fail(worker, message.command, f"cannot write {path}: {error.strerror}")
                return
            finally:
                with contextlib.suppress(OSError):
                    os.unlink(message.path)
            self._recorder.emit(
                ProfileProgress(
                    message.command,
                    worker.rank,
                    "saved",
                    message.steps,
                    socket.gethostname(),
                    str(path),
                    size,
                    message.detail,
                    round=worker.round,
                )
            )


def _compress(source: str, target: Path) -> int:
    """Writes a compressed copy, which appears whole or not at all. Returns its size."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}")
    try:
        with open(source, "rb") as plain, gzip.open(partial, "wb", COMPRESSION) as packed:
            shutil.copyfileobj(plain, packed, 1 << 20)
        return partial.replace(target).stat().st_size
    finally:
        partial.unlink(missing_ok=True)
