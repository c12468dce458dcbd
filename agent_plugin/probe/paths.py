"""Finds the paths and sizes of checkpoint files."""

import contextlib
import itertools
import os
import re
from os import listdir, readlink, stat
from os.path import realpath
from stat import S_ISDIR

from .frames import absolute

MAX_FILES = 256
_NUMBER = re.compile(r"\d+")


def path_of(target: object) -> str:
    """Returns the absolute path of a name or an open file, or an empty string if it has none."""
    name = target if isinstance(target, str | bytes | os.PathLike) else getattr(target, "name", None)
    if isinstance(name, int):  # as after `os.fdopen`
        with contextlib.suppress(OSError):
            linked = readlink(f"/proc/self/fd/{name}")
            name = linked if linked.startswith(os.sep) else None
    if not isinstance(name, str | bytes | os.PathLike):
        return ""
    path = os.fsdecode(name)
    if "://" in path:  # without credentials and signatures
        scheme, _, rest = path.partition("://")
        return f"{scheme}://{rest.partition('?')[0].rpartition('@')[2]}"
    return absolute(path)


def pattern_of(path: str) -> str:
    """Returns the path with `#` for each number, which is equal for one file of successive checkpoints."""
    return "#".join(_NUMBER.split(path))


def size_of(path: str, rank: int) -> int | None:
    """Returns the bytes of a file, or of this rank's part of a distributed checkpoint.

    The folder is not listed, since every rank would then pay for all ranks' files.
    """
    try:
        status = stat(path)
    except (OSError, ValueError):
        return None
    if not S_ISDIR(status.st_mode):
        return status.st_size
    total = 0
    with contextlib.suppress(OSError):
        for part in itertools.count():
            total += stat(f"{path}/__{rank}_{part}.distcp").st_size
    return total or None


def folder_size(path: str) -> int | None:
    """Returns the bytes of a folder's files, unless they are so many that asking would hold training up."""
    try:
        names = listdir(path)
        return sum(stat(f"{path}/{name}").st_size for name in names) if len(names) <= MAX_FILES else None
    except (OSError, ValueError):
        return None


def on_one_device(path: str, destination: str) -> bool:
    try:
        return stat(path).st_dev == stat(destination.rpartition(os.sep)[0] or os.sep).st_dev
    except (OSError, ValueError):
        return True


def inode_of(path: str) -> int:
    try:
        return stat(path).st_ino
    except (OSError, ValueError):
        return 0


def modified(path: str) -> float:
    try:
        return stat(path).st_mtime
    except (OSError, ValueError):
        return 0.0


def is_open(path: str) -> bool:
    """Whether this process has the file open."""
    real = realpath(path)
    with contextlib.suppress(OSError):
        for descriptor in listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                if readlink(f"/proc/self/fd/{descriptor}") == real:
                    return True
    return False
