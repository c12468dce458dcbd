"""Keeps the summaries of jobs that are over in the user's cache folder, so that each is read once."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import msgspec

from elasticboard.events.codec import encode
from elasticboard.listing.summary import Summary


class Settled(msgspec.Struct, frozen=True):
    """A summary that holds for as long as the job's `Activity.stamp` stays this one."""

    stamp: str
    summary: Summary


class _File(msgspec.Struct):
    installed: float  # marks the installed version, since another may diagnose the same jobs differently
    jobs: list[Settled]


def _path(source: str) -> Path:
    """Returns a log's file. Raises RuntimeError for a user without a home, as in many containers."""
    shared = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = Path(os.environ.get("ELASTICBOARD_CACHE") or Path(shared, "elasticboard")).expanduser()
    return Path(folder, f"jobs-{hashlib.sha256(os.fsencode(source)).hexdigest()[:16]}.json")


def recall(source: str) -> list[Settled]:
    """Returns what is remembered of a log's jobs: nothing if the file is missing, damaged or outdated."""
    with contextlib.suppress(OSError, RuntimeError, ValueError, msgspec.DecodeError):
        stored = msgspec.json.decode(_path(source).read_bytes(), type=_File)
        if stored.installed == os.path.getmtime(__file__):
            return stored.jobs
    return []


def remember(source: str, jobs: list[Settled]) -> None:
    """Replaces what is remembered of a log's jobs. Where that cannot be written, they are read again."""
    with contextlib.suppress(OSError, RuntimeError):
        path = _path(source)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            fresh = Path(scratch, path.name)
            fresh.write_bytes(encode(_File(os.path.getmtime(__file__), jobs)))
            fresh.replace(path)
