"""Runs py-spy, without pausing its target."""

import contextlib
import os
import shutil
import subprocess
import sys

import msgspec

from agent_plugin.probe.frames import Place


class Local(msgspec.Struct, frozen=True):
    name: str
    repr: str | None = None


class SpyFrame(msgspec.Struct):
    name: str
    filename: str
    line: int
    locals: list[Local] | None = None  # read for ranks and peers, and never recorded

    @property
    def function(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def place(self) -> Place:
        return self.filename, self.line, self.function

    def text(self, name: str) -> str:
        return next((local.repr or "" for local in self.locals or () if local.name == name), "").strip('"')

    def number(self, name: str) -> int | None:
        """Returns a variable as an integer, or None if it is not one or is negative (torch's default)."""
        return int(text) if (text := self.text(name)).isdecimal() and len(text) < 10 else None


class Thread(msgspec.Struct):
    frames: list[SpyFrame]  # innermost first
    thread_name: str | None = None
    os_thread_id: int | None = None
    active: bool = False  # on a core, or ready for one
    owns_gil: bool = False

    def frame(self, function: str, file: str) -> SpyFrame | None:
        return next(
            (at for at in self.frames if at.function == function and at.filename.endswith(file)), None
        )


class Unreadable(Exception):
    """py-spy cannot read the process. The message is its own."""


def program() -> str | None:
    return shutil.which("py-spy") or shutil.which("py-spy", path=os.path.dirname(sys.executable))


def read(pid: int, patience: float, with_locals: bool = False) -> list[Thread]:
    """Returns the process's threads, the main one first."""
    if not (found := program()):
        raise Unreadable("py-spy is not installed")
    try:
        done = subprocess.run(
            [found, "dump", "--nonblocking", "--json", *["--locals"] * with_locals, "--pid", str(pid)],
            capture_output=True,
            stdin=subprocess.DEVNULL,
            timeout=patience,
            start_new_session=True,  # so that Ctrl-C does not reach it
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unreadable(str(error)) from None
    if done.returncode:
        raise Unreadable(done.stderr.decode(errors="replace").strip().removeprefix("Error: "))
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
        threads = [one for one in msgspec.json.decode(done.stdout, type=list[Thread]) if one.frames]
        threads.reverse()  # py-spy lists the oldest last
        if threads:
            return sorted(threads, key=lambda one: (one.os_thread_id != pid, one.thread_name != "MainThread"))
    raise Unreadable("it has no Python stack")
