"""Under `watch`: what a foreign launcher has told a process, and what it does to its ranks.

The watcher is not the ranks' parent, so it learns exit codes and who sent a signal from the probe in the
launcher. That adds a line to the rank's fate file, which only ranks have.
"""

import contextlib
import functools
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

from . import contract
from .stand_ins import stand_in

_ENDING = (signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def placement() -> dict[str, str]:
    return {name: os.environ[name] for name in contract.PLACEMENT_VARIABLES if name in os.environ}


def identity() -> str:
    """Equal in a process and in the children that merely inherit its place."""
    return ",".join(os.environ.get(name, "") for name in contract.IDENTITY_VARIABLES)


def may_be_rank() -> bool:
    """Whether a launcher has numbered this process. It may be a launcher itself: the watcher decides."""
    helper = any(word.startswith("from multiprocessing.") for word in getattr(sys, "orig_argv", ()))
    own = identity()
    return not helper and bool(own.strip(",")) and own != os.environ.get(contract.CLAIMED_VARIABLE)


def await_fate(folder: str) -> None:
    for target in (os.getpid(), -os.getpgrp()):
        with contextlib.suppress(OSError):
            os.close(os.open(contract.fate_file(folder, target), os.O_WRONLY | os.O_CREAT, 0o600))


def _note(folder: str, target: int, what: str, number: int) -> None:
    with contextlib.suppress(OSError):
        file = os.open(contract.fate_file(folder, target), os.O_WRONLY | os.O_APPEND)
        try:
            os.write(file, f"{what} {number}\n".encode())
        finally:
            os.close(file)


def note_fates(folder: str) -> None:
    waitpid = os.waitpid

    def noting_status(*args: Any) -> tuple[int, int]:
        pid, status = waitpid(*args)
        with contextlib.suppress(Exception):  # also called while the interpreter is torn down
            if pid > 0 and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
                _note(folder, pid, contract.REAPED, os.waitstatus_to_exitcode(status))
        return pid, status

    def noting_sender(send: Callable[..., None], sign: int, *args: Any) -> None:
        with contextlib.suppress(Exception):
            if args[1] in _ENDING:
                _note(folder, sign * args[0], contract.SIGNALLED, os.getpid())
        send(*args)

    os.waitpid = stand_in(waitpid, noting_status)
    os.kill = stand_in(os.kill, functools.partial(noting_sender, os.kill, 1))
    os.killpg = stand_in(os.killpg, functools.partial(noting_sender, os.killpg, -1))
