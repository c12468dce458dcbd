"""A number in memory that the monitor can read, also after this process has been killed."""

import ctypes
import os

_READ_WRITE, _SHARED = 3, 1  # for mmap
_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_ssize_t


def shared_count() -> tuple[ctypes.c_int64, int]:
    """The number and a descriptor of its memory, which the caller passes on and closes.

    Python's `mmap` would keep a descriptor of its own, and close that number whoever has it by then.
    """
    size = ctypes.sizeof(ctypes.c_int64)
    descriptor = os.memfd_create("elasticboard-steps")
    os.write(descriptor, bytes(size))
    address = _libc.mmap(None, ctypes.c_size_t(size), _READ_WRITE, _SHARED, descriptor, ctypes.c_long(0))
    if address == -1:
        os.close(descriptor)
        raise OSError("the step count cannot be shared")
    return ctypes.c_int64.from_address(address), descriptor
