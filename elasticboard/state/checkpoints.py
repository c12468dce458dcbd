"""Puts one save or load together from its events."""

from dataclasses import dataclass
from typing import Literal

from elasticboard.events import CheckpointBegan, CheckpointEnded, CheckpointMoved


@dataclass(frozen=True)
class Checkpoint:
    """One rank's save or load of one file or folder."""

    began: CheckpointBegan
    ended: CheckpointEnded | None = None
    moved: CheckpointMoved | None = None

    @property
    def path(self) -> str:
        """Where the file ended up."""
        return (self.moved or self.began).path

    @property
    def placed(self) -> tuple[float, str, int]:
        """When the file got that path, as a record's `order`."""
        return (self.moved or self.began).order

    @property
    def is_folder(self) -> bool:
        return self.began.content == "folder" or self.began.api.startswith("dcp.")

    @property
    def rank(self) -> int:
        return self.began.rank

    @property
    def is_save(self) -> bool:
        return self.began.op == "save"

    @property
    def outcome(self) -> Literal["ok", "failed", "interrupted", "unfinished"]:
        return self.ended.outcome if self.ended else "unfinished"

    @property
    def size(self) -> int | None:
        return self.ended.size if self.ended and self.ended.size is not None else self.began.size
