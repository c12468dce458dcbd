"""Writes the main thread's stack on a signal, with a handler that needs no GIL."""

import contextlib
import ctypes
import signal
import sys
from faulthandler import register

from .channel import Channel
from .contract import STACK_SIGNAL
from .descriptor import Descriptor
from .wrapping import observe


class StackRequests:
    """Installs the handler that writes the stack.

    Forked children inherit it. The monitor signals only a process that has the file open.
    """

    def __init__(self) -> None:
        self._file: Descriptor | None = None
        self._path = ""
        self._patched = False

    def patch(self, channel: Channel) -> None:
        observe(sys.modules["_signal"], "signal", self._note_handler, channel)  # `signal.signal` calls it
        self._patched = True

    def answer(self, path: str) -> None:
        if not self._patched or signal.getsignal(STACK_SIGNAL) != signal.SIG_DFL:
            return
        if not self._path:
            # As Python ends, faulthandler puts back what it has found. A request that is then still on its
            # way would kill the process. `signal.signal` would show this to the script.
            ctypes.PyDLL(None).signal(STACK_SIGNAL, ctypes.c_void_p(signal.SIG_IGN))
        earlier, self._file, self._path = self._file, Descriptor.appending(path), path
        register(STACK_SIGNAL, self._file.number, all_threads=False)  # all threads can crash a busy process
        if earlier:
            earlier.close()

    def mend(self) -> None:
        """Opens the file again if it has been closed or deleted."""
        if self._file and not self._file.is_readable_by_path():
            with contextlib.suppress(OSError):  # the monitor has not made its folder again yet
                self.answer(self._path)

    def _note_handler(self, number: object = 0, *_: object) -> None:
        """Removes our handler if the script is about to install its own for that signal."""
        if number == STACK_SIGNAL and self._file:
            self._file.close()
            self._file = None
