"""Stacks that need no GIL: on request by signal, and on a fatal signal."""

import contextlib
import ctypes
import faulthandler
import functools
import os
import signal
import sys
from typing import Any

from .contract import STACK_SIGNAL

_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_APPEND
_enable = faulthandler.enable
_stack_files: list[int] = []


def answer_stack_requests(path: str) -> None:
    """Forked children inherit this. Dumping all threads can crash a busy process; one is safe."""
    if signal.getsignal(STACK_SIGNAL) != signal.SIG_DFL:
        return
    _stack_files.append(os.open(path, _FLAGS, 0o600))
    faulthandler.register(STACK_SIGNAL, _stack_files[-1], all_threads=False)
    while len(_stack_files) > 1:  # the monitor takes the open file to say whose child this is
        os.close(_stack_files.pop(0))


def yield_stack_signal() -> None:
    """A script that handles this signal itself must never get it. The monitor looks for the open file."""
    install = signal.signal

    @functools.wraps(install)
    def wrapper(signalnum: int, handler: Any) -> Any:
        while signalnum == STACK_SIGNAL and _stack_files:
            with contextlib.suppress(OSError):
                os.close(_stack_files.pop())
        return install(signalnum, handler)

    signal.signal = wrapper


class CrashReport:
    """Writes the stacks of a fatal signal to a file, which the monitor reads and repeats on stderr.

    An abort, as gloo's on a message of the wrong size, would take the Flight Recorder with it. So the
    handler that follows faulthandler's is libc's `sleep`: called with the signal's number, it holds the
    aborting thread for 6 s at most, and needs no GIL. The monitor meanwhile asks for a snapshot and then
    repeats the signal, which by then is fatal again.
    """

    def __init__(self, path: str) -> None:
        self._file = os.open(path, _FLAGS, 0o600)
        self._armed = True
        faulthandler.disable()
        if sys.platform == "linux" and signal.getsignal(signal.SIGABRT) == signal.SIG_DFL:
            with contextlib.suppress(OSError, AttributeError):  # not glibc
                libc = ctypes.CDLL(None)
                libc.sysv_signal(signal.SIGABRT, libc.sleep)  # resets itself after one delivery
        _enable(self._file, all_threads=True)

        @functools.wraps(_enable)
        def enable(file: Any = None, *args: Any, **kwargs: Any) -> None:
            if self._armed and file in (None, 2, sys.stderr, sys.__stderr__):  # as torch's @record does
                return _enable(self._file, *args, **kwargs)
            self.disarm()
            return _enable(file, *args, **kwargs)

        faulthandler.enable = enable

    def disarm(self) -> None:
        if self._armed:
            self._armed = False
            faulthandler.disable()
            if signal.getsignal(signal.SIGABRT) == signal.SIG_DFL:
                ctypes.CDLL(None).signal(signal.SIGABRT, None)
