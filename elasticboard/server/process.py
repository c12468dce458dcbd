"""Runs the board's server as a child process, which stays responsive whatever its owner is doing."""

import importlib.util
import os
import select
import subprocess
import weakref

import msgspec

from elasticboard.system.installation import BOARD_MODULES, explain_missing
from elasticboard.system.python import module_command
from elasticboard.system.reaper import Reaper

START_TIMEOUT = 120.0  # seconds; importing Panel from a cold network file system can take a minute
STOP_TIMEOUT = 25.0  # seconds; it may have a demo's cluster to stop


class ServeError(OSError):
    """The board cannot be served. The message says why."""


class Request(msgspec.Struct):
    """What the owner asks of the child."""

    job: str | None
    port: int | None
    address: str | None


class Answer(msgspec.Struct):
    """The one line that the child writes back."""

    url: str = ""
    error: str = ""


def _stop(child: subprocess.Popen[bytes], reaper: Reaper, owner: int) -> None:
    if os.getpid() != owner:  # a forked child
        return
    child.terminate()
    try:
        child.wait(STOP_TIMEOUT)
    except subprocess.TimeoutExpired:
        child.kill()
        child.wait()
    if child.stdout:
        child.stdout.close()
    reaper.watch([])
    reaper.close()


class Dashboard:
    """Serves the jobs of `source` until `close`, or until this object or this process ends.

    Without `port` it takes 5006, or any free port if that is taken.
    """

    def __init__(
        self, source: str, *, job: str | None = None, port: int | None = None, address: str | None = None
    ) -> None:
        for module in BOARD_MODULES:
            if not importlib.util.find_spec(module):
                raise ServeError(explain_missing(module))
        request = msgspec.json.encode(Request(job, port, address)).decode()
        reaper = Reaper()
        self._answer: Answer | None = None
        self._child = subprocess.Popen(
            [*module_command("elasticboard.server.standalone"), request],
            env=os.environ | {"ELASTICBOARD_LOG": source},  # it may hold a password
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C and a kernel's interrupt are for the owner alone
        )
        reaper.watch([self._child.pid])
        self._finalizer = weakref.finalize(self, _stop, self._child, reaper, os.getpid())

    @property
    def url(self) -> str:
        """The address to open, with the token and the job. Blocks until the server listens."""
        if self._answer is None:
            self._answer = self._read_answer()
        if self._answer.error:
            self.close()
            raise ServeError(self._answer.error)
        return self._answer.url

    def _read_answer(self) -> Answer:
        pipe = self._child.stdout
        if pipe is None or pipe.closed:
            return Answer(error="The dashboard has been closed.")
        poller = select.poll()
        poller.register(pipe, select.POLLIN)
        if not poller.poll(START_TIMEOUT * 1000):
            return Answer(error=f"The dashboard did not start within {START_TIMEOUT:.0f} s.")
        try:
            return msgspec.json.decode(pipe.readline(), type=Answer)
        except msgspec.DecodeError:
            return Answer(error="The dashboard ended before it could serve. Its own message is above.")

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def running(self) -> bool:
        return self._child.poll() is None

    def close(self) -> None:
        """Stops the server."""
        self._finalizer()

    def __enter__(self) -> "Dashboard":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
