"""Estimates from a node's latest checkpoints how much free space the next one needs."""

import os
from collections import deque
from itertools import pairwise

from elasticboard import events as ev
from elasticboard.state.checkpoint_files import pattern_of

MAX_FILES = 1_000  # of one checkpoint that are remembered


def _has_number(path: str) -> bool:
    """Whether a file or its folder is named with a number, so that the next checkpoint gets another name."""
    return any(map(str.isdigit, "".join(path.split("/")[-2:])))


class NextCheckpoint:
    """Takes the events of the saves to one folder, and what is known before the first."""

    def __init__(self) -> None:
        self.is_expected = True  # no save has told its size yet
        self._weights = 0  # bytes
        self._resumed: dict[str, int] = {}  # the sizes of the files that the job has resumed from
        self._step = -1
        self._sizes: dict[str, int] = {}  # of the latest checkpoint's files
        self._earlier: set[str] = set()  # the files of the one before
        self._kinds: set[tuple[int, str]] = set()  # each file's rank, and its name without numbers
        self._free_before: deque[int] = deque(maxlen=3)  # bytes, as each of the latest checkpoints began
        self._removed_at = -1  # the step of the latest deletion
        self._renames = False  # the script writes a new file beside the old one, and then renames it
        self._makes_room = False  # the script deletes an old checkpoint before it writes a new one
        self.under_way: dict[tuple[int, int], str] = {}  # paths, by rank and id

    def expect(self, weights: int) -> None:
        self._weights = max(self._weights, weights)

    def note_resume(self, loaded: ev.CheckpointEnded) -> None:
        if len(self._resumed) < MAX_FILES:
            self._resumed[loaded.path] = loaded.size or 0

    def begin(self, began: ev.CheckpointBegan, free: int | None) -> None:
        kind = began.rank, pattern_of(began.path)
        # Where steps cannot be counted, a checkpoint begins when a rank comes back to a kind of file.
        if began.step != self._step or (not began.step and kind in self._kinds):
            self._kinds = set()
            self._step, self._earlier, self._sizes = began.step, set(self._sizes), {}
            self._makes_room = self._removed_at == began.step > 0
            if free is not None:
                self._free_before.append(free)
        self._kinds.add(kind)
        self.under_way[began.rank, began.id] = began.path

    def end(self, ended: ev.CheckpointEnded) -> None:
        known = self.under_way.pop((ended.rank, ended.id), None) is not None
        if known and ended.outcome == "ok" and ended.size and len(self._sizes) < MAX_FILES:
            self._sizes[ended.path] = ended.size
            self.is_expected = False

    def note_removal(self, step: int) -> None:
        self._removed_at = step

    def note_rename(self) -> None:
        self._renames = True

    @property
    def deletes_old_ones(self) -> bool:
        return self._removed_at >= 0

    def needs(self) -> int:
        """Returns the bytes: this node's own files, or what the last two checkpoints took on all nodes."""
        if self.is_expected and len(self._free_before) < 2:
            return self._first()
        taken = [before - after for before, after in pairwise(list(self._free_before))]
        return max(self._own_files(), min(taken) if len(taken) > 1 else 0)

    def _first(self) -> int:
        """Returns the least bytes of the first checkpoint. One that overwrites the resumed one needs none."""
        if not all(map(_has_number, self._resumed)):
            return 0
        return max(self._weights, sum(self._resumed.values()))

    def _own_files(self) -> int:
        """Returns their bytes, leaving out those that are overwritten in place."""
        if self._makes_room:
            return 0
        sizes = dict(self._sizes)
        outermost = [path for path in sizes if os.path.dirname(path) not in sizes]
        return sum(sizes[path] for path in outermost if self._renames or not self._is_overwritten(path))

    def _is_overwritten(self, path: str) -> bool:
        """Whether the next checkpoint will overwrite this file.

        Until there is a second checkpoint, that is assumed unless the file's or its folder's name has a
        number.
        """
        return path in self._earlier or not (self._earlier or _has_number(path))
