"""Inspects the checkpoint folder that a worker failed to resume from, which may be another job's."""

import contextlib
import os
import re

from elasticboard import events as ev
from elasticboard.state.checkpoint_files import is_numbered, pattern_of

MAX_SIBLINGS = 5  # older folders that are looked into
MOST_NAMED = 6  # missing files
_PATH = re.compile(r"[^\s'\"`(]*/[^\s'\"`),]+")
_NUMBER = re.compile(r"\d+")


def _numbers(name: str) -> list[int]:
    return [int(digits[:18]) for digits in _NUMBER.findall(name)]


def _files(folder: str) -> set[str]:
    return {entry.name for entry in os.scandir(folder) if entry.is_dir() or entry.stat().st_size}


def _compare(rank: int, folder: str) -> ev.CheckpointInspected | None:
    """Returns an event if a numbered folder lacks kinds of files that an older one has."""
    parent, name = os.path.split(folder)
    siblings = [other for other in os.listdir(parent) if pattern_of(other) == pattern_of(name)]
    older = sorted((other for other in siblings if _numbers(other) < _numbers(name)), key=_numbers)
    own = _files(folder)
    contents = {other: _files(os.path.join(parent, other)) for other in reversed(older[-MAX_SIBLINGS:])}
    # Sizes of the world differ, and with them the number of shards.
    kinds = {other: set(map(pattern_of, files)) for other, files in contents.items()}
    fullest = max(kinds, key=lambda other: len(kinds[other]), default=None)
    if fullest is None or not kinds[fullest] > set(map(pattern_of, own)):
        return None
    missing = tuple(sorted(contents[fullest] - own)[:MOST_NAMED])
    return ev.CheckpointInspected(rank, folder, missing, os.path.join(parent, fullest))


def inspect_resume(rank: int, error: ev.Error, failed_load: str, cwd: str) -> ev.CheckpointInspected | None:
    """Returns an event if the folder in the error or a failed load lacks files that an older one has."""
    named = [os.path.join(cwd, path.rstrip(".:")) for path in _PATH.findall(error.message)[:3]]
    for path in filter(None, (*named, failed_load)):
        folder = os.path.normpath(path if os.path.isdir(path) else os.path.dirname(path))
        with contextlib.suppress(OSError, ValueError):
            if is_numbered(folder) and (found := _compare(rank, folder)):
                return found
    return None
