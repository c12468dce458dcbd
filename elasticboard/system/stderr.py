"""What a node tells the user, among the job's own output."""

import contextlib
import sys

from elasticboard.events.text import printable


def warn(text: str, *, fresh_line: bool = False) -> None:
    """Prints a message to stderr. Never raises: stderr may be closed, or a file on a full disk.

    `fresh_line` is for when a progress bar or a prompt may have left its line open.
    """
    with contextlib.suppress(OSError, ValueError, AttributeError):
        start = "\n" if fresh_line else ""
        sys.stderr.write(f"{start}[elasticboard] {printable(text)}\n")
        sys.stderr.flush()
