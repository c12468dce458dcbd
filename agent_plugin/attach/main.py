"""Finds the job, and prints its verdict whenever that changes."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable

import psutil

from agent_plugin.attach import ptrace
from agent_plugin.attach.choice import job_of, only_job, placed
from agent_plugin.attach.discovery import LocalJob
from agent_plugin.attach.monitor import AttachMonitor
from agent_plugin.attach.recorder import RememberingRecorder
from agent_plugin.attach.starting import once_started
from agent_plugin.observer.errors import CannotObserve
from agent_plugin.observer.options import Options
from agent_plugin.startup.environment import recorded
from agent_plugin.startup.identity import launch_key, node_name
from elasticboard.diagnosis.wording import STACKS_ONLY
from elasticboard.events import NodeExited, NodeStarted
from elasticboard.events.text import format_ranks
from elasticboard.log import open_log
from elasticboard.reading.feed import Moment

FIRST_VERDICT_AFTER = 3.0  # seconds of samples before the first verdict, even "nothing found"
FIRST_SAMPLES = 6  # and at least so many samples, which a loaded host is slow to give


def find(
    pid: int | None, first_rank: int | None, world_size: int | None, say: Callable[[str], None]
) -> LocalJob:
    """Returns the job to attach to, waiting for it if it is still starting."""
    if sys.platform != "linux":
        raise CannotObserve("`attach` needs Linux's /proc. Use `elasticboard watch` here.")
    ptrace.require()
    job = once_started(lambda: only_job(psutil.process_iter()) if pid is None else job_of(pid), say)
    return placed(job, first_rank, world_size)


class _VerdictPrinter:
    """Prints each verdict once, and says so when it no longer holds."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._began = time.monotonic()
        self._samples = 0
        self._printed: object = None
        self.error = False

    @property
    def has_printed(self) -> bool:
        return self._printed is not None

    def consider(self, moment: Moment) -> None:
        """Prints the moment's verdict if it is new, once there have been enough samples for a first one."""
        active = [finding for finding in moment.findings if finding.active]
        verdict = next((finding for finding in active if finding.severity != "info"), None)
        round = moment.job.round
        complete = (
            round and sum(len(placement.ranks) for placement in round.placements.values()) >= round.world_size
        )
        self._samples += 1
        delay = FIRST_VERDICT_AFTER * (2 if not verdict and any(finding.waiting for finding in active) else 1)
        early = self._samples < FIRST_SAMPLES or time.monotonic() - self._began < delay
        if early and not self.has_printed and not (verdict and complete):
            return
        self.error = bool(verdict and verdict.severity == "error")
        gist = (verdict.kind, verdict.severity, verdict.culprits, verdict.waiting) if verdict else ()
        if gist == self._printed:
            return
        if verdict:
            self._say(f"\n{verdict.severity.upper()} {verdict}")
        elif self.has_printed:
            self._say("\nThat wait is over.")
        elif active:
            self._say(f"\nNo hang found so far.\nINFO {active[0]}")
        else:
            self._say(f"\nNo hang found so far: no rank has stayed in one wait. {STACKS_ONLY}")
        self._printed = gist


def attach(job: LocalJob, once: bool, options: Options, say: Callable[[str], None]) -> int:
    """Samples the job and prints its verdicts. Returns the exit code: 1 if the last verdict was an error."""
    log, name = open_log(options.log), options.name or job.name
    recorder = RememberingRecorder(log, options.node or node_name(launch_key("attach", log.source, name)))
    recorder.emit(
        NodeStarted(
            name=name,
            host=socket.gethostname(),
            pid=os.getpid(),
            script=job.script,
            nproc=job.local_count,
            hang_timeout=options.hang_timeout,
            env=recorded(job.first.environment),
            mode="attach",
        )
    )
    monitor, printer, interrupted = (
        AttachMonitor(recorder, job, name),
        _VerdictPrinter(say),
        threading.Event(),
    )
    monitor.begin()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: interrupted.set())
    say(f"Attached to {format_ranks(job.ranks)} of {job.size} ({job.script}). Log: {log.source}")
    if not job.numbered:
        say("Nothing says that these are all the ranks. If not, give --first-rank and --world-size.")
    try:
        while not (monitor.over or (once and printer.has_printed) or interrupted.wait(monitor.pause)):
            monitor.sample()
            logged = monitor.node.moment() if recorder.flush(0.2) else None
            printer.consider(logged or recorder.moment())
    finally:
        over = monitor.over
        monitor.reporter.end_job(speak=not over and monitor.reporter.leads, failed=False)
        ended = NodeExited("stopped", "the job's processes have ended; `attach` cannot see how")
        monitor.node.close(ended if over else NodeExited("left", "detached; the job was left as it was"))
    if over:
        say("\nThe job's processes on this host have ended.")
    return int(printer.error)
