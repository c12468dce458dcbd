"""Reads how much memory a process holds that the kernel cannot take back. Mapped files do not count."""

import re
from typing import NamedTuple

_FIELD = re.compile(rb"^(VmSize|RssAnon|RssShmem|VmSwap|Private_Dirty|Anonymous):\s+(\d+) kB", re.M)


class Usage(NamedTuple):
    """In bytes."""

    held: int  # anonymous and shared memory, also what of it is swapped out
    mapped: int  # its address space, which grows with each allocation and not with the first use of one


def _fields(path: str) -> dict[bytes, int]:
    try:
        with open(path, "rb", buffering=0) as file:
            return {name: int(size) * 1024 for name, size in _FIELD.findall(file.read())}
    except OSError:  # it has ended
        return {}


def usage(pids: list[int]) -> Usage | None:
    """Returns the sum over these processes, or None if none can be read."""
    found = [fields for pid in pids if b"RssAnon" in (fields := _fields(f"/proc/{pid}/status"))]
    held = sum(fields.get(name, 0) for fields in found for name in (b"RssAnon", b"RssShmem", b"VmSwap"))
    return Usage(held, sum(fields.get(b"VmSize", 0) for fields in found)) if found else None


def largest(pids: list[int]) -> list[int]:
    """Returns the processes that hold at least half as much as any, which leaves small helpers out."""
    held = {pid: own.held for pid in pids if (own := usage([pid]))}
    most = max(held.values(), default=0)
    return [pid for pid in held if 2 * held[pid] >= most]


def still_shared(pid: int) -> int | None:
    """Returns the bytes that a forked process still shares with its parent and siblings.

    That falls by a page whenever one is copied on a write, which shows in no other figure of a process.
    The kernel walks all its pages for it, which takes milliseconds for each gigabyte.
    """
    fields = _fields(f"/proc/{pid}/smaps_rollup")
    return fields[b"Anonymous"] - fields[b"Private_Dirty"] if b"Anonymous" in fields else None
