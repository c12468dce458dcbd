"""Reads, under `watch`, the rank that another launcher has assigned, and notes its exits and signals.

The watcher is not the ranks' parent, so it learns exit codes and who sent a signal from the probe in the
launcher. That adds a line to the rank's exit file, which only ranks have.
"""

import contextlib
import os
import signal
import sys
from os import close, getpid, write
from os import open as open_file
from typing import Any

from . import contract
from .channel import Channel
from .wrapping import Finish, observe

_ENDING = (signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def placement() -> dict[str, str]:
    return {name: os.environ[name] for name in contract.PLACEMENT_VARIABLES if name in os.environ}


def identity() -> str:
    """Returns a text that is equal in a process and in the children that merely inherit its place."""
    return ",".join(os.environ.get(name, "") for name in contract.IDENTITY_VARIABLES)


def may_be_rank() -> bool:
    """Whether a launcher has numbered this process. It may be a launcher itself: the watcher decides."""
    helper = any(word.startswith("from multiprocessing.") for word in getattr(sys, "orig_argv", ()))
    own = identity()
    return not helper and bool(own.strip(",")) and own != os.environ.get(contract.CLAIMED_VARIABLE)


def create_exit_files(folder: str) -> None:
    """Creates the files in which a launcher notes this process's exit, and signals to it or its group."""
    for target in (getpid(), -os.getpgrp()):
        with contextlib.suppress(OSError):
            close(open_file(contract.exit_file(folder, target), os.O_WRONLY | os.O_CREAT, 0o600))


def _note(folder: str, target: int, what: str, number: int) -> None:
    with contextlib.suppress(OSError):
        file = open_file(contract.exit_file(folder, target), os.O_WRONLY | os.O_APPEND)
        try:
            write(file, f"{what} {number}\n".encode())
        finally:
            close(file)


def record_exits(folder: str, channel: Channel) -> None:
    """Notes the exit codes that this process collects, and the signals that it sends."""

    def reaped(result: Any, error: BaseException | None) -> None:
        pid, status = (0, 0) if error else result
        if pid > 0 and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
            _note(folder, pid, contract.REAPED, os.waitstatus_to_exitcode(status))

    def waiting(*_: object) -> Finish:
        return reaped

    def signalling(target: object = 0, number: object = 0) -> None:
        if isinstance(target, int) and number in _ENDING:
            _note(folder, target, contract.SIGNALLED, getpid())

    def signalling_group(group: object = 0, number: object = 0) -> None:
        if isinstance(group, int):
            signalling(-group, number)

    observe(os, "waitpid", waiting, channel)
    observe(os, "kill", signalling, channel)
    observe(os, "killpg", signalling_group, channel)
