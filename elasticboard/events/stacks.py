"""Places in a program: frames, stacks and exceptions."""

from __future__ import annotations

from collections.abc import Sequence

from elasticboard.events.base import Value


class Frame(Value, frozen=True):
    file: str
    line: int
    function: str
    user: bool = False  # the user's own code, not a library's
    source: str = ""
    guard: str = ""  # the test of an enclosing `if` that depends on the rank

    @property
    def place(self) -> str:
        """The file's name and the line, such as `train.py:26`."""
        return f"{self.file.rpartition('/')[2]}:{self.line}"


def user_frame(frames: Sequence[Frame]) -> Frame | None:
    """Returns the innermost frame of the user's own code."""
    return next((frame for frame in frames if frame.user), None)


class Stack(Value, frozen=True):
    frames: tuple[Frame, ...]  # innermost first
    thread: str = ""
    pid: int = 0  # set for a child process
    daemon: bool = False  # the interpreter does not wait for this thread at its end


class OutputLine(Value, frozen=True):
    """A line of a live worker's output that the catalogue of known failures recognises."""

    text: str
    is_own: bool = True  # False: other ranks write to that file too, and the line does not say whose it is


class Error(Value, frozen=True):
    """A Python exception."""

    type: str
    message: str = ""
    frames: tuple[Frame, ...] = ()  # innermost first
    traceback: str = ""
    causes: tuple[Error, ...] = ()  # what it was raised from or during, the earliest last

    @property
    def gist(self) -> str:
        return self.message.strip().partition("\n")[0][:240]

    @property
    def headline(self) -> str:
        return f"{self.type}: {self.gist}" if self.gist else self.type
