"""Ends process groups when their owner dies, even by SIGKILL."""

import contextlib
import subprocess
from collections.abc import Iterable

REAPER_NAME = "elasticboard-reaper"  # in its command line

# The owner holds the only writing end of the shell's input, so its death ends the loop. A shell
# costs a tenth of the memory of a Python process.
_SCRIPT = """
while read -r line; do groups=$line; done
for group in $groups; do kill -KILL "-$group"; done
[ -z "$1" ] || rm -rf -- "$1"
"""


class Reaper:
    """A small shell process that kills the watched process groups when this process ends."""

    def __init__(self, scratch: str = "") -> None:
        """`scratch` is a folder that is removed at the end."""
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, REAPER_NAME, scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        self.pid = self._shell.pid

    def watch(self, groups: Iterable[int]) -> None:
        """Replaces the list of process groups to end."""
        if self._shell.stdin:
            with contextlib.suppress(OSError, ValueError):
                self._shell.stdin.write(" ".join(map(str, groups)).encode() + b"\n")

    def close(self) -> None:
        """Ends the watched groups now, and removes the scratch folder."""
        if self._shell.stdin:
            self._shell.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a forked child may hold the pipe a while
            self._shell.wait(2)
