"""One save or load, put together from its events."""

from dataclasses import dataclass
from typing import Literal

from elasticboard.events import CheckpointBegan, CheckpointEnded


@dataclass(frozen=True)
class Checkpoint:
    began: CheckpointBegan
    ended: CheckpointEnded | None = None
    moved_to: str = ""

    @property
    def path(self) -> str:
        """Where the file ended up."""
        return self.moved_to or self.began.path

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
