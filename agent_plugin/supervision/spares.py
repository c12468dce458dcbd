"""Keeps warm spares: the next round's workers, which wait with torch already imported."""

import contextlib
import json
import os
import socket
import subprocess
from pathlib import Path

from agent_plugin.probe import contract

START_AFTER = 15.0  # seconds into a round with no step; until then they would slow the workers' own start
_SPARE = str(Path(contract.__file__).with_name("spare.py"))


class Spares:
    """A pool of Python processes that have imported torch and wait to become workers."""

    def __init__(self, python: str, count: int) -> None:
        self._python = python
        self._count = count
        self._waiting: list[tuple[subprocess.Popen[bytes], socket.socket]] = []

    @property
    def pids(self) -> list[int]:
        return [process.pid for process, _ in self._waiting]

    def replenish(self, training: bool, round_age: float) -> None:
        """Starts spares until the pool is full, once they would no longer slow the workers' start.

        A spare exits when its socket closes, so none outlives the agent.
        """
        while len(self._waiting) < self._count and (training or round_age > START_AFTER):
            ours, theirs = socket.socketpair()
            with theirs:
                process = subprocess.Popen(
                    [self._python, "-u", _SPARE],
                    env=os.environ | {contract.SPARE_VARIABLE: str(theirs.fileno())},
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            self._waiting.append((process, ours))

    def take(
        self, args: tuple[str, ...], env: dict[str, str], stdout: int | None, stderr: int | None
    ) -> subprocess.Popen[bytes] | None:
        """Turns a spare into this worker and returns it, or None if the worker must start cold."""
        if args[:2] != (self._python, "-u") or not (args[2] == "-m" or os.path.isfile(args[2])):
            return None
        while self._waiting:
            process, channel = self._waiting.pop(0)
            with channel, contextlib.suppress(OSError):
                if process.poll() is None:
                    socket.send_fds(
                        channel, [b"!"], [1 if stdout is None else stdout, 2 if stderr is None else stderr]
                    )
                    channel.sendall(json.dumps({"argv": args[2:], "env": env}).encode())
                    return process
        return None

    def close(self) -> None:
        for process, channel in self._waiting:
            channel.close()
            process.kill()
            process.wait()
        self._waiting.clear()
