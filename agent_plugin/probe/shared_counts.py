"""Keeps counts in shared memory, which the monitor can read while the GIL is held and after a SIGKILL."""

import ctypes
import os

_READ_WRITE, _SHARED = 3, 1  # for mmap
_CLOSE_ON_EXEC = 1  # for memfd_create
STEPS, SKIPPED, FORWARDS, BACKWARDS, REPLAYS = range(5)  # indexes
Counts = ctypes.c_int64 * 5
_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_ssize_t


def shared_memory(name: str, size: int) -> tuple[int, int]:
    """Returns the address of so many zero bytes, and their descriptor, which the caller passes on and closes.

    Python's `mmap` would keep a descriptor of its own, and close that number whoever has it by then.
    """
    descriptor = _libc.memfd_create(name.encode(), _CLOSE_ON_EXEC)  # conda's Python has no os.memfd_create
    if descriptor == -1:
        raise OSError("memory cannot be shared")
    try:
        os.ftruncate(descriptor, size)
        address = _libc.mmap(None, ctypes.c_size_t(size), _READ_WRITE, _SHARED, descriptor, ctypes.c_long(0))
        if address == -1:
            raise OSError("memory cannot be shared")
    except OSError:
        os.close(descriptor)
        raise
    return address, descriptor


def shared_counts() -> "tuple[ctypes.Array[ctypes.c_int64], int]":
    """Returns the counts and a descriptor of their memory."""
    address, descriptor = shared_memory("elasticboard-steps", ctypes.sizeof(Counts))
    return Counts.from_address(address), descriptor
