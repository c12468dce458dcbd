"""Starts a thread that the script cannot notice."""

import re
import signal
import sys
from _thread import allocate_lock, get_native_id, start_new_thread
from collections.abc import Callable
from os import listdir

START_TIMEOUT = 1.0  # seconds; a thread never begins if the interpreter is shutting down
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
_FORK_WARNING = "ignore", re.compile(r"This process .* is multi-threaded"), DeprecationWarning, None, 0


def filter_fork_warning(has_thread: bool) -> None:
    """Mutes the warning of Python 3.12 on a fork with threads, while the probe's is the only other one."""
    filters = getattr(sys.modules.get("warnings"), "filters", sys.modules["_warnings"].filters)
    if _FORK_WARNING in filters:
        filters.remove(_FORK_WARNING)
    if has_thread and len(listdir("/proc/self/task")) == 2:
        filters.insert(0, _FORK_WARNING)


class HiddenThread:
    """A thread that `threading` does not list, so that a script which joins all threads does not wait for it.

    It takes no signal, which a script may have blocked in order to `sigwait` for it.
    """

    def __init__(self, run: Callable[[], None]) -> None:
        self._running = allocate_lock()
        self._running.acquire()
        self._starting = allocate_lock()
        self._starting.acquire()
        self.native_id = 0  # by which the benchmarks find its CPU time
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
        try:
            self.ident = start_new_thread(self._run, (run,))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        # Until the thread has a frame, it could not be told from the script's own in a crash report.
        self._starting.acquire(timeout=START_TIMEOUT)

    def _run(self, run: Callable[[], None]) -> None:
        self.native_id = get_native_id()
        self._starting.release()
        try:
            run()
        finally:
            self._running.release()

    def join(self, timeout: float) -> None:
        self._running.acquire(timeout=timeout)
