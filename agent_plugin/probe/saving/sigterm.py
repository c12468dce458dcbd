"""Keeps a worker alive through a scheduler's SIGTERM, which Slurm sends to every process of a job."""

import contextlib
import ctypes
import os
import signal
from collections.abc import Callable
from time import monotonic

_libc = ctypes.PyDLL(None)


class DeferredSigterm:
    """Handles SIGTERM where the script does not, until the agent stops the worker."""

    def __init__(self, tell: Callable[[], bool]) -> None:
        """Takes `tell`, which passes the signal on to the agent and returns whether that could be reached."""
        self._tell = tell
        self.received_at: float | None = None

    def install(self) -> None:
        with contextlib.suppress(ValueError):  # this is not the main thread
            if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
                signal.signal(signal.SIGTERM, self._handle)

    @property
    def is_the_scripts(self) -> bool:
        """Whether the script has a handler of its own, or ignores the signal."""
        return signal.getsignal(signal.SIGTERM) not in (signal.SIG_DFL, self._handle)

    def _handle(self, *_: object) -> None:
        if self.is_the_scripts:  # which has called this one, as the handler that it found
            return
        self.received_at = self.received_at or monotonic()
        # DataLoader workers die of the same signal, and torch's handler would raise in the middle of a step.
        if "torch.utils.data" in getattr(signal.getsignal(signal.SIGCHLD), "__module__", ""):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if not self._tell():
            self.deliver()

    def give_up(self) -> None:
        """Lets SIGTERM end the process again. Any thread may call it."""
        if signal.getsignal(signal.SIGTERM) == self._handle:
            _libc.signal(signal.SIGTERM, None)  # Python's own needs the main thread, which may be blocked

    def deliver(self) -> None:
        """Ends the process by the signal that it has received."""
        self.give_up()
        self.received_at = None
        _libc.kill(os.getpid(), signal.SIGTERM)

    def after_fork(self) -> None:
        self.received_at = None
        if signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
