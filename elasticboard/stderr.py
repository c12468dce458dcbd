"""What a node tells the user, among the job's own output."""

import contextlib
import sys

from elasticboard.events.text import printable


def warn(text: str, *, fresh_line: bool = False) -> None:
    """Never raises: stderr may be closed, or a file on the very disk that is full.

    `fresh_line` is for when a progress bar or a prompt may have left its line open.
    """
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write("\n" * fresh_line + f"[elasticboard] {printable(text)}\n")
        sys.stderr.flush()
