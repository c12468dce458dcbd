"""Finds the id of the job that a node belongs to, and the node's name."""

import contextlib
import hashlib
import itertools
import os
import socket
import sys
import threading
from concurrent import futures
from concurrent.futures import Future

from elasticboard.log import LogError, Recorder, new_job_id

SHOW_AFTER = 1.0  # seconds without the store before a node shows itself under a provisional id
LOG_TIMEOUT = 1.0  # seconds for the log to answer; its file system may hang

_held: list[socket.socket] = []


def launch_key(*parts: object) -> str:
    """Returns a hash of these parts and the Slurm job, which is equal on all nodes of one launch."""
    return hashlib.sha256(repr((parts, os.environ.get("SLURM_JOB_ID"))).encode()).hexdigest()[:16]


def scheduled_name() -> str | None:
    """Returns the Slurm job's name with its number, or None outside Slurm."""
    name, number = os.environ.get("SLURM_JOB_NAME"), os.environ.get("SLURM_JOB_ID")
    return f"{name[:40]}-{number}" if name and number else None


def node_name(launch: str) -> str:
    """Returns the host's name, with a number where several agents of a launch share a host.

    A name is held as an abstract socket, which the kernel frees with the process, so an agent that is
    started again gets its old name back.
    """
    host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    if sys.platform != "linux":
        return f"{host}-{os.getpid()}"
    lock = socket.socket(socket.AF_UNIX)
    _held.append(lock)
    for number in itertools.islice(itertools.count(1), 1024):
        with contextlib.suppress(OSError):
            lock.bind(f"\0elasticboard/{launch}/{host[:40]}/{number}")
            return host if number == 1 else f"{host}-{number}"
    return f"{host}-{os.getpid()}"


class JobIdentity:
    """Finds the id under which this node logs. The one in the rendezvous store is final.

    Nodes that cannot reach it yet agree on one through the log, so that they are visible together, and
    the store's host adopts it when it arrives.
    """

    def __init__(self, recorder: Recorder, name: str, launch: str, given: str | None) -> None:
        self._recorder = recorder
        self._launch = launch
        self._own = given or new_job_id(name)
        self._claimed: Future[str] = Future()
        self._settled = threading.Event()
        self._attaching = threading.Lock()
        if given:
            self._claimed.set_result(given)
            recorder.attach(given)
        else:
            threading.Thread(target=self._claim, name="elasticboard-identity", daemon=True).start()

    def proposal(self) -> str:
        """Returns the id that this node suggests to the store."""
        try:
            return self._claimed.result(LOG_TIMEOUT)
        except futures.TimeoutError:  # the log's file system is not answering
            return self._own

    def settle(self, job: str, final: bool) -> None:
        """Logs under this id from now on. One that is not `final` may still be replaced."""
        with self._attaching:
            self._settled.set()
            self._recorder.attach(job, final)

    def give_up(self) -> None:
        """Settles on the proposed id, so that a node that never reached the store still has its events
        logged.
        """
        if not self._settled.is_set():
            self.settle(self.proposal(), final=True)
            releasing = threading.Thread(target=self._release, daemon=True)
            releasing.start()
            releasing.join(LOG_TIMEOUT)

    def _release(self) -> None:
        with contextlib.suppress(OSError, LogError):
            self._recorder.log.release(self._launch)

    def _renew(self, job: str) -> str:
        try:
            return self._recorder.log.claim(self._launch, job)
        except (OSError, LogError):  # the recorder says what is wrong with the log
            return job

    def _claim(self) -> None:
        job = self._renew(self._own)
        self._claimed.set_result(job)
        while not self._settled.wait(SHOW_AFTER):
            job = self._renew(job)
            with self._attaching:
                if not self._settled.is_set():
                    self._recorder.attach(job, final=False)
        self._release()
