"""Reports how the script ends: by an exception, by a call of `exit`, or by a signal to itself."""

import os
import sys
from _thread import get_ident
from _weakref import ref
from collections.abc import Callable
from typing import NamedTuple

from .channel import Channel
from .frames import Ownership, calling_file, walk
from .gpus import allocator_figures
from .messages import Ending, Error, Frame
from .progress import Progress
from .wrapping import Finish, observe


class _Exit(NamedTuple):
    """A call that asks the process to end."""

    frames: list[Frame]
    code: int
    error: Error | None  # the exception that was being handled, if the code tells of a failure
    progress: tuple[int, int]  # `Progress.mark` at the call


class Endings:
    def __init__(
        self, channel: Channel, ownership: Ownership, progress: Progress, send_snapshot: Callable[[str], None]
    ) -> None:
        self._channel = channel
        self._ownership = ownership
        self._progress = progress
        self._send_snapshot = send_snapshot
        self.before_failing: Callable[[BaseException], None] | None = None  # may keep the process waiting
        self.reset()

    def reset(self) -> None:
        """Starts afresh, in the main thread of a new process."""
        self._main_thread = get_ident()
        self._exit: _Exit | None = None  # the latest call
        self._in_flight: object = None  # a weak reference that lives as long as that call's SystemExit
        self._raised = self._told = False

    def watch_exits(self) -> None:
        observe(sys, "exit", self._asked_to_exit, self._channel)
        observe(sys.modules["_sitebuiltins"].Quitter, "__call__", self._quitting, self._channel)
        observe(os, "_exit", self._exiting_now, self._channel)

    def _note_exit(self, status: object) -> None:
        frames, mark = self._ownership.frames(walk(sys._getframe())), self._progress.mark()
        code = status & 0xFF if isinstance(status, int) else int(status is not None)
        if self._exit and self._exit.progress == mark and not any(frame["user"] for frame in frames):
            # A library, such as multiprocessing, has caught the script's call and passes it on.
            self._exit = self._exit._replace(code=code)
            return
        handled = sys.exc_info()[1]
        error = self._ownership.error(handled) if code and isinstance(handled, Exception) else None
        self._exit = _Exit(frames, code, error, mark)
        if error and handled and self.before_failing:
            self.before_failing(handled)

    def _quitting(self, _: object, code: object = None) -> Finish | None:
        return self._asked_to_exit(code)

    def _asked_to_exit(self, status: object = None) -> Finish | None:
        """Notes the call, and tells of it only if nothing catches the SystemExit."""
        if not self._channel.open or get_ident() != self._main_thread:
            return None
        self._note_exit(status)

        def follow(_: object, error: BaseException | None) -> None:
            marker: set[None] = set()  # unlike the exception, it can be referred to weakly
            vars(error)["_elasticboard"] = marker
            self._in_flight = ref(marker, self._exit_dropped)

        return follow

    def _exit_dropped(self, _: object) -> None:
        """Reports the exit once its SystemExit is freed, if Python and not the script has caught it."""
        self._in_flight = None
        if self._channel.open and not calling_file() and get_ident() == self._main_thread:
            with self._channel.harmless("an exit"):
                self._tell_exit()

    def _tell_ending(self, frames: list[Frame], signal: int = 0, code: int | None = None) -> None:
        self._channel.send(Ending(type="ending", frames=frames, signal=signal, code=code))

    def _tell_exit(self) -> None:
        if call := self._exit:
            self._told = True
            if call.error and call.code:  # printed, then sys.exit(1)
                self._tell_error(call.error)
            self._tell_ending(call.frames, code=call.code)

    def _exiting_now(self, status: object = 0) -> None:
        if self._channel.open:
            self._note_exit(status)
            self._tell_exit()
            self.script_ended()

    def uncaught(self, error: BaseException) -> None:
        """Reports an exception that Python is about to print, unless native code prints it and goes on."""
        if not calling_file():
            self._tell_error(self._ownership.error(error))
            if self.before_failing:
                self.before_failing(error)

    def _tell_error(self, error: Error) -> None:
        if not self._raised:
            self._raised = True
            with self._channel.harmless("the GPU's memory"):
                if figures := allocator_figures(error):
                    self._channel.send(figures)
            self._channel.send_event("worker_raised", {"error": error, "step": self._progress.steps.count})
            self._send_snapshot("crash")

    def signalled_itself(self, number: int) -> None:
        frames = self._ownership.frames(walk(sys._getframe()))
        self._tell_ending(frames, signal=number)

    def script_ended(self) -> None:
        """Sends the last evidence, unless an exception has done that."""
        if self._in_flight and self._exit and self._exit.progress == self._progress.mark():
            self._tell_exit()  # a reference cycle keeps the SystemExit
        if self._raised:
            return
        if not self._told:
            frames = [self._progress.left_at] if self._progress.left_at else []
            self._tell_ending(frames)
        self._send_snapshot("exit")
