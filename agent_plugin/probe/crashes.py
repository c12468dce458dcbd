"""Writes the stacks on a fatal signal, and delays gloo's aborts so that a snapshot can be taken."""

import contextlib
import ctypes
import faulthandler
import os
import signal
import sys
from _thread import get_native_id
from collections.abc import Callable
from os import listdir, readlink
from time import sleep
from typing import Any

from .channel import Channel
from .descriptor import Descriptor
from .messages import Stderr
from .wrapping import like_builtin, observe

HOLD = 6.0  # seconds at most; the monitor ends the process as soon as it has a snapshot
SEND_TIMEOUT = 0.5  # seconds to wait for the probe's thread, if it is sending at that moment
_OTHER_FATAL = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
_SIGACTION_SIZE = 256  # bytes; more than the struct has on any platform
_enable, _disable, _is_enabled = faulthandler.enable, faulthandler.disable, faulthandler.is_enabled
_libc = ctypes.PyDLL(None)  # its calls keep the GIL
_gloo_threads: set[int] = set()  # those that began while a group was created; older versions do not name them


def _threads() -> set[int]:
    return set(map(int, listdir("/proc/self/task")))


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _on_abort(number: int) -> None:
    """Delays an abort on one of gloo's threads, so that no collective completes. Others abort at once."""
    if get_native_id() in _gloo_threads:
        sleep(HOLD)
    _libc["raise"](number)


class CrashReport:
    """Sends faulthandler's output to a file that the monitor reads.

    faulthandler has one destination. A script that names a file of its own gets it. If it asks for
    stderr, as torch's `@record` does, the monitor copies the report there.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._file: Descriptor | None = None
        self._path = ""
        self._patched = self._holding = self._has_own_file = False
        self._wanted: Callable[[], None] | None = None  # the script's own call of `enable`

    def patch(self) -> None:
        """Wraps faulthandler, so that the script can use it as if the probe did not."""
        self._patched = True
        self._wanted = (lambda: _enable(2)) if _is_enabled() else None  # as by `-X faulthandler`
        observe(faulthandler, "enable", self._enabling, self._channel)
        observe(sys.modules["_signal"], "signal", self._note_handler, self._channel)
        observe(faulthandler, "disable", self._disabling, self._channel)
        faulthandler.is_enabled = like_builtin(_is_enabled, lambda: self._wanted is not None)

    def arm(self, path: str) -> None:
        if self._has_own_file or not self._patched:
            return
        earlier, self._file, self._path = self._file, Descriptor.appending(path), path
        _enable(self._file.number, all_threads=True)
        if earlier:
            earlier.close()
        if self._wanted:
            self._tell_stderr()

    def mend(self) -> None:
        """Opens the file again if it has been closed or deleted."""
        if self._file and not self._file.is_readable_by_path():
            with contextlib.suppress(OSError):  # the monitor has not made its folder again yet
                self.arm(self._path)

    def disarm(self) -> None:
        """Leaves faulthandler as the script has set it."""
        if file := self._file:
            self._hold_gloo_aborts(False)
            self._file = None
            if self._wanted:
                self._wanted()
            else:  # `disable` would also remove handlers that were installed after faulthandler's
                _enable(Descriptor.appending(os.devnull).number)
            file.close()

    def creating_group(self, only_gloo: bool) -> Callable[[], None]:
        """Prepares for a new process group, and returns the function to call once it has been created."""
        self._hold_gloo_aborts(only_gloo)
        before = _threads()
        return lambda: _gloo_threads.update(_threads() - before)

    def _hold_gloo_aborts(self, hold: bool) -> None:
        """Turns the delay of gloo's aborts on or off.

        gloo aborts on a message of the wrong size, which would destroy the Flight Recorder's entries.
        """
        if hold == self._holding or not (file := self._file) or not hasattr(_libc, "sysv_signal"):
            return
        if signal.getsignal(signal.SIGABRT) != signal.SIG_DFL:  # the script handles it
            return
        self._holding = hold
        # faulthandler passes a signal on to the handler that it found, so ours must be there first.
        others = {number: ctypes.create_string_buffer(_SIGACTION_SIZE) for number in _OTHER_FATAL}
        for number, handler in others.items():
            _libc.sigaction(number, None, handler)
        _disable()
        _libc.sysv_signal(signal.SIGABRT, _on_abort if hold else None)  # for one delivery
        _enable(file.number, all_threads=True)
        for number, handler in others.items():  # a library may have installed its own since
            _libc.sigaction(number, handler, None)

    def _enabling(self, file: Any = None, *args: Any, **kwargs: Any) -> Callable[..., None]:
        def finish(_: object, error: BaseException | None) -> None:
            if error:
                return
            chosen = sys.stderr if file is None else file
            number = chosen if isinstance(chosen, int) else chosen.fileno()
            self._wanted = lambda: _enable(number, *args, **kwargs)
            self._has_own_file = number != 2
            if self._has_own_file:
                self.disarm()
                _enable(chosen, *args, **kwargs)  # which keeps the file open
            elif self._file:
                _enable(self._file.number, *args, **kwargs)
                self._tell_stderr()

        return finish

    def _disabling(self) -> None:
        self._wanted = None
        self.disarm()

    def _note_handler(self, number: object = 0, *_: object) -> None:
        """Removes our handler of aborts if the script is about to install its own."""
        if number == signal.SIGABRT:
            self._hold_gloo_aborts(False)

    def _tell_stderr(self) -> None:
        with contextlib.suppress(OSError):
            self._channel.send(Stderr(type="stderr", path=readlink("/proc/self/fd/2")))
            self._channel.flush(SEND_TIMEOUT)  # the script's very next line may crash
