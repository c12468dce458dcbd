"""A thread that the script cannot notice."""

import signal
from _thread import allocate_lock, start_new_thread
from collections.abc import Callable

_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}


class HiddenThread:
    """`threading` does not list it, so a script that joins all its threads does not wait for it.

    It takes no signal, which a script may have blocked in order to `sigwait` for it.
    """

    def __init__(self, run: Callable[[], None]) -> None:
        self._running = allocate_lock()
        self._running.acquire()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
        try:
            self.ident = start_new_thread(self._run, (run,))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _run(self, run: Callable[[], None]) -> None:
        try:
            run()
        finally:
            self._running.release()

    def join(self, timeout: float) -> None:
        self._running.acquire(timeout=timeout)
