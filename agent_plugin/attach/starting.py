"""Waits for a job that is still starting. A process does not show its rank before its imports are done."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable

import psutil

from agent_plugin.attach import ptrace
from agent_plugin.attach.choice import NoJob, family
from agent_plugin.attach.discovery import LocalJob
from agent_plugin.attach.processes import has_torch, is_python
from agent_plugin.monitor import spy
from agent_plugin.monitor.outside import is_alive
from agent_plugin.observer.errors import CannotObserve

LONGEST_WAIT = 120.0  # seconds; importing torch from a cold network file system can take a minute
AFTER_IMPORTS = 15.0  # seconds for a script to get from its last import to `init_process_group`
STRAGGLERS = 10.0  # seconds to wait for the other ranks of this host, once one has been found
YOUNG = 120.0  # seconds; an older process without torch is not about to become a rank
NO_STACK_FOR = 5.0  # seconds in which a new interpreter may have no stack to read
PAUSE = 0.5  # seconds between searches


def _age(process: psutil.Process) -> float:
    return time.time() - process.create_time()


def _is_importing(process: psutil.Process) -> bool:
    if _age(process) > YOUNG and not has_torch(process.pid):
        return False
    try:
        frames = ptrace.dump(process.pid)[0].frames
    except spy.Unreadable:  # during imports the stack changes so fast that reading it often fails
        return _age(process) < NO_STACK_FOR or has_torch(process.pid)
    return any(frame.filename.startswith("<frozen importlib") for frame in frames)


def _has_just_imported_torch(process: psutil.Process) -> bool:
    return _age(process) < YOUNG and has_torch(process.pid)


def _first(processes: Iterable[psutil.Process], fits: Callable[[psutil.Process], bool]) -> int | None:
    for process in processes:
        # A process that may not be read is reported by the search's own error.
        with contextlib.suppress(psutil.Error, CannotObserve):
            if process.pid != os.getpid() and is_python(process) and is_alive(process) and fits(process):
                return process.pid
    return None


def _lacks_importing_rank(job: LocalJob) -> bool:
    if len(job.ranks) >= job.local_count:
        return False
    known = {job.launcher, *(rank.pid for rank in job.ranks.values())}
    with contextlib.suppress(psutil.Error):
        others = [one for one in family(psutil.Process(job.launcher)) if one.pid not in known]
        return _first(others, _is_importing) is not None
    return False


def _with_late_ranks(job: LocalJob, search: Callable[[], LocalJob]) -> LocalJob:
    """Returns the job once its other ranks on this host have shown up, or after STRAGGLERS seconds.

    Workers finish their imports a moment apart. One that takes much longer is added when it is there.
    """
    deadline = time.monotonic() + STRAGGLERS
    with contextlib.suppress(NoJob):
        while _lacks_importing_rank(job) and time.monotonic() < deadline:
            time.sleep(PAUSE)
            job = search()
    return job


def once_started(search: Callable[[], LocalJob], say: Callable[[str], None]) -> LocalJob:
    """Repeats a search that finds no job for as long as one of the searched processes may become a rank."""
    began = imported_at = time.monotonic()
    announced = False
    while True:
        try:
            return _with_late_ranks(search(), search)
        except NoJob as error:
            now = time.monotonic()
            if awaited := _first(error.searched, _is_importing):
                imported_at = now
            elif now - imported_at < AFTER_IMPORTS:
                awaited = _first(error.searched, _has_just_imported_torch)
            if not awaited:
                raise
            if now - began > LONGEST_WAIT:
                raise CannotObserve(
                    f"{error} Process {awaited} is still starting after {LONGEST_WAIT:.0f} s: "
                    f"`py-spy dump --pid {awaited}` shows where."
                ) from None
            if not announced:
                say(f"Process {awaited} is still starting. Waiting for it to show its rank.")
                announced = True
        time.sleep(PAUSE)
