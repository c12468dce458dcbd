"""Tells a frozen node from one whose agent alone is silent. Training goes on without the agent.

There are two signs that a silent node's workers go on: its responder says so, or this node's own
collectives complete. The first holds however slow the steps are, the second also behind a firewall.
"""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable

from agent_plugin.membership import responder
from agent_plugin.membership.timing import Timing
from agent_plugin.startup.ports import ANY_PORTS, Ports
from elasticboard.system.stderr import warn

Address = tuple[str, int]

# As shares of `Timing.silence`. Together they stay below 1, so a frozen node is found no later for them.
ASK_AFTER = 0.25  # until then, a collective that completes may have been under way before the freeze
SIGN_LASTS = 0.7
ANSWER_WITHIN = 0.25


class Vitals:
    """Shows peers that this node trains, through its responder and its count of completed collectives."""

    def __init__(self, completed: Callable[[], int]) -> None:
        self.completed = completed
        self.address: Address | None = None
        self._process: subprocess.Popen[bytes] | None = None

    def start_responder(self, host: str, ports: Ports = ANY_PORTS) -> None:
        """Starts the responder once, if there is a /proc for it to read. The node also works without it."""
        if self._process or not os.path.exists("/proc/self/stat"):
            return
        with contextlib.suppress(OSError), ports.listen(host, backlog=1024) as listener:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", responder.__file__, str(listener.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                pass_fds=[listener.fileno()],
                start_new_session=True,  # like the workers, it is out of reach of Ctrl-Z
            )
            self.address = listener.getsockname()[:2]

    def set_workers(self, round: int, pids: Iterable[int]) -> None:
        """Tells the responder which workers have not succeeded yet.

        After round 0, peers count them as failed.
        """
        if self._process and self._process.stdin:
            with contextlib.suppress(OSError):
                self._process.stdin.write(" ".join(map(str, (round, *pids))).encode() + b"\n")

    def close(self) -> None:
        """Ends the responder. So does the end of this process."""
        if self._process:
            self._process.kill()
            self._process.communicate()
        self._process = self.address = None


class ResponderClient:
    """Asks a peer's responder over and over, and never waits for it."""

    def __init__(self, address: Address | None, round: int, timing: Timing) -> None:
        self._address = address
        self._round = round
        self._timing = timing
        self._connection: socket.socket | None = None
        self._asked = float("-inf")

    def poll(self, now: float) -> str | None:
        """Returns the answer that has come since the last call. Workers of another round count as failed."""
        answer = self._read()
        if now - self._asked >= (
            ANSWER_WITHIN * self._timing.silence if self._connection else self._timing.beat
        ):
            self._asked = now
            self._ask()
        return answer

    def _ask(self) -> None:
        self.close()
        if self._address:
            with contextlib.suppress(OSError):
                self._connection = socket.socket(
                    socket.AF_INET6 if ":" in self._address[0] else socket.AF_INET
                )
                self._connection.setblocking(False)
                self._connection.connect_ex(self._address)

    def _read(self) -> str | None:
        try:
            data = self._connection.recv(64) if self._connection else b""
        except BlockingIOError:
            return None
        except OSError:
            data = b""
        self.close()
        if not data:
            return None
        round, _, answer = data.decode(errors="replace").partition(" ")
        return answer if round == str(self._round) else responder.FAILED

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None


class PeerWorkers:
    """What is known of a silent node's workers. Times are seconds into its silence."""

    def __init__(self, timing: Timing) -> None:
        self._timing = timing
        self._answer: str | None = None
        self._completed: int | None = None
        self._sign = float("-inf")
        self._progress = 0.0
        self.alive = False  # they go on or have succeeded, so the node still counts as present

    def update(self, silent_for: float, answer: str | None, completed: int) -> None:
        """Takes in its responder's answer, if one has come, and this node's count of collectives."""
        self._answer = answer or self._answer
        if self._completed is not None and completed > self._completed:  # it falls when a worker exits
            self._sign = self._progress = silent_for
        self._completed = completed
        if answer in (responder.RUNNING, responder.SUCCEEDED):
            self._sign = silent_for
        self.alive = (
            self._answer not in (responder.STOPPED, responder.FAILED)
            and silent_for - self._sign < SIGN_LASTS * self._timing.silence
            # The workers may be waiting for that very agent, which may host their store.
            and silent_for - self._progress < self._timing.join
        )

    @property
    def trained_on(self) -> bool:
        """Whether the workers still ran after their agent fell silent, even if they have failed since."""
        return self._sign >= 0 or self._answer == responder.FAILED

    @property
    def succeeded(self) -> bool:
        return self._answer == responder.SUCCEEDED


class SilentPeer:
    """Keeps asking how one silent node's workers are, and warns once if they go on without their agent."""

    def __init__(self, address: Address | None, round: int, vitals: Vitals, timing: Timing) -> None:
        self.workers = PeerWorkers(timing)
        self._client = ResponderClient(address, round, timing)
        self._vitals = vitals
        self._timing = timing
        self._warned = False

    def update(self, name: str, silent_for: float) -> None:
        self.workers.update(silent_for, self._client.poll(silent_for), self._vitals.completed())
        if self.workers.alive and silent_for >= self._timing.silence and not self._warned:
            self._warned = True
            warn(f"The agent of {name} has been silent for {silent_for:.0f} s, but its workers go on.")

    def close(self) -> None:
        self._client.close()
