"""Keeps the profiler's messages off the script's stderr."""

import contextlib
import re
import sys
from collections.abc import Iterator
from os import O_CREAT, O_RDWR, O_TRUNC, close, dup, dup2, fstat, pread, unlink, write
from os import open as open_file

STDERR = 2
# Kineto's own lines, such as `USDT:2026-01-05 10:15:00 ...`, and the warnings of torch's C++ side of it.
_NATIVE = re.compile(
    rb"(?:(?:USDT|STAGE|INFO|WARNING|ERROR):\d{4}-\d\d-\d\d "
    rb"|(?:\[rank\d+\]:)?\[W[^]\n]*(?:kineto|collection|profiler)\w*\.cpp:).*\n"
)
_WARNINGS = "ignore", re.compile(r"(?is).*(profil|kineto|cupti)"), Warning, None, 0


@contextlib.contextmanager
def quietly(scratch_file: str) -> Iterator[None]:
    """Diverts stderr to a file, and afterwards passes on what the script's other threads have written there.

    KINETO_LOG_LEVEL would not do: it is read only once, so it also mutes a profiler of the script's.
    """
    filters = sys.modules["warnings"].filters  # `catch_warnings` would show the script's old warnings again
    with contextlib.ExitStack() as undo:
        diverted = open_file(scratch_file, O_RDWR | O_CREAT | O_TRUNC, 0o600)
        undo.callback(close, diverted)
        unlink(scratch_file)
        original = dup(STDERR)
        undo.callback(close, original)
        filters.insert(0, _WARNINGS)
        undo.callback(filters.remove, _WARNINGS)
        dup2(diverted, STDERR)
        try:
            yield
        finally:
            dup2(original, STDERR)
            if others := _NATIVE.sub(b"", pread(diverted, fstat(diverted).st_size, 0)):
                write(STDERR, others)
