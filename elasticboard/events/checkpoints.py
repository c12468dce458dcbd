"""Checkpoint saves and loads."""

from typing import Literal

from elasticboard.events.base import Event
from elasticboard.events.fingerprints import LossLevel
from elasticboard.events.stacks import Frame
from elasticboard.events.text import format_bytes, format_duration


class CheckpointBegan(Event, frozen=True):
    rank: int
    id: int  # counts a rank's saves and loads within a round
    op: Literal["save", "load"]
    api: str
    path: str  # absolute; empty for a file object with no name
    step: int = 0
    size: int | None = None  # of the file that is loaded, or of the buffer that is written out
    where: Frame | None = None
    # What is saved: `weights`, `optimizer`, `state` for both, `other`, or `folder` for a framework's call
    # that writes a whole checkpoint through other saves. Empty where that is not known.
    content: str = ""
    own_step: int | None = None  # what the saved dictionary has under a key such as `step`
    background: bool = False  # another thread than the training one saves, so `step` may be too high
    attempt: str = ""  # of the `JustInTimeSave` that it is a part of
    loss: LossLevel | None = None  # in the steps before a save of rank 0's

    def describe(self) -> str:
        return f"Rank {self.rank} began to {self.op} {self.path or 'an unnamed file'} ({self.api})"


class CheckpointEnded(Event, frozen=True):
    rank: int
    id: int
    op: Literal["save", "load"]
    path: str
    outcome: Literal["ok", "failed", "interrupted"]
    duration: float = 0.0  # seconds
    size: int | None = None
    inode: int = 0  # tells one file on a shared mount from equal paths on local disks
    error: str = ""
    content: str = ""  # these two as in `CheckpointBegan`, of what was loaded
    own_step: int | None = None

    def describe(self) -> str:
        what = f"Rank {self.rank}'s {self.op} of {self.path or 'an unnamed file'}"
        if self.outcome != "ok":
            return f"{what} {self.outcome}" + (f": {self.error}" if self.error else "")
        size = "" if self.size is None else f", {format_bytes(self.size)}"
        return f"{what} took {format_duration(self.duration)}{size}"


class CheckpointMoved(Event, frozen=True):
    """A saved file was renamed, as an atomic save does."""

    rank: int
    id: int
    path: str
    step: int = 0

    def describe(self) -> str:
        return f"Rank {self.rank} moved its checkpoint to {self.path}"


class CheckpointRemoved(Event, frozen=True):
    """A rank deleted a file or folder that it had saved, or one that is named alike."""

    rank: int
    path: str
    step: int = 0
    attempt: str = ""  # as in `CheckpointBegan`

    def describe(self) -> str:
        return f"Rank {self.rank} deleted {self.path}"


class CheckpointInspected(Event, frozen=True):
    """A rank failed before its first step, and the folder that it read lacks files that an older one has."""

    rank: int
    path: str
    missing: tuple[str, ...]
    older: str

    def describe(self) -> str:
        return f"{self.path} lacks {', '.join(self.missing)}, unlike {self.older}"
