"""A thread that the script cannot notice."""

import _thread
import signal
from collections.abc import Callable

_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}


class HiddenThread:
    """`threading` does not list it, so a script that joins all its threads does not wait for it.

    It takes no signal, which a script may have blocked in order to `sigwait` for it.
    """

    def __init__(self, run: Callable[[], None]) -> None:
        self._running = _thread.allocate_lock()
        self._running.acquire()
        self.native_id = 0
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
        try:
            _thread.start_new_thread(self._run, (run,))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _run(self, run: Callable[[], None]) -> None:
        self.native_id = _thread.get_native_id()
        try:
            run()
        finally:
            self._running.release()

    def join(self, timeout: float) -> None:
        self._running.acquire(timeout=timeout)


HIDDEN_START = HiddenThread._run.__code__.co_filename  # of its outermost frame
