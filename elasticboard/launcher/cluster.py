"""The owner's handle on an embedded cluster."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
import weakref
from collections.abc import Sequence

import msgspec

from elasticboard.alerts.receivers import VARIABLE, Receiver
from elasticboard.events import REPEAT_EXIT_CODE
from elasticboard.launcher.config import SupervisorConfig
from elasticboard.launcher.plan import Plan
from elasticboard.log import LogError, Source, new_job_id, open_log
from elasticboard.reading.feed import Feed
from elasticboard.system.python import module_command

START_TIMEOUT = 60.0  # seconds for the supervisor's first event; it comes before torch is imported
STOP_MARGIN = 18.0  # seconds for the supervisor's last alert and its end, after its nodes' grace


class LaunchError(Exception):
    """The cluster could not be started. The message says why."""


def _stop(supervisor: subprocess.Popen[bytes], owner: int, timeout: float) -> None:
    if os.getpid() == owner:  # not in a forked child
        supervisor.terminate()
        try:
            supervisor.wait(timeout)
        except subprocess.TimeoutExpired:
            supervisor.kill()
            supervisor.wait()


class Cluster:
    """Starts a supervisor process, which hosts the rendezvous and carries out the log's commands.

    The cluster ends with `close`, with this object or with this process. It imports no torch here.
    """

    def __init__(
        self,
        plan: Plan,
        source: Source | None = None,
        *,
        quiet: bool = False,
        receivers: Sequence[Receiver] = (),
    ) -> None:
        """With `quiet`, the nodes' output goes to the board only and not to this process's."""
        if not os.path.isfile(plan.script):
            raise LaunchError(f"There is no script {os.path.abspath(plan.script)}.")
        self.plan = plan
        log, job = open_log(source), new_job_id(plan.job_name)
        try:
            log.writer(job, "owner").append([])
        except OSError as error:
            raise LaunchError(f"Cannot write the log in {log.source}: {error.strerror}.") from None
        scratch = tempfile.mkdtemp(prefix="elasticboard-")
        plan = msgspec.structs.replace(plan, script=os.path.abspath(plan.script))
        self._config = SupervisorConfig(plan, log.location, job, os.getpid(), scratch, tuple(receivers))
        with tempfile.TemporaryFile() as config, tempfile.TemporaryFile() as error_file:
            config.write(msgspec.json.encode(self._config))
            config.seek(0)
            self._supervisor = subprocess.Popen(
                [*module_command("elasticboard.launcher.local"), str(error_file.fileno())],
                env={name: value for name, value in os.environ.items() if name != VARIABLE},
                stdin=config,
                stdout=subprocess.DEVNULL if quiet else None,
                stderr=subprocess.DEVNULL if quiet else None,
                pass_fds=[error_file.fileno()],
                start_new_session=True,  # Ctrl-C and a kernel's interrupt are for the owner alone
            )
            self._finalizer = weakref.finalize(
                self, _stop, self._supervisor, os.getpid(), plan.stop_grace + plan.save_grace + STOP_MARGIN
            )
            self.feed = Feed(log, job)
            if not self._wait_for_start():
                self.close()
                shutil.rmtree(scratch, ignore_errors=True)
                log.writer(job, "owner").discard()
                error_file.seek(0)
                raise LaunchError(error_file.read().decode(errors="replace") or "The launcher did not start.")

    def _wait_for_start(self) -> bool:
        deadline = time.monotonic() + START_TIMEOUT
        while time.monotonic() < deadline:
            running = self.running
            with contextlib.suppress(LogError):
                if self.feed.refresh().job.launcher:
                    return True
            if not running:
                break
            time.sleep(0.02)
        return False

    def link_alerts_to(self, board_url: str) -> None:
        """Makes later alerts give this address of the board, without its query."""
        with contextlib.suppress(OSError):  # the cluster has ended
            self._config.board_file.write_text(board_url.partition("?")[0], encoding="utf-8")

    @property
    def running(self) -> bool:
        return self._supervisor.poll() is None

    def wait(self, timeout: float | None = None) -> int | None:
        """Returns 0 once the job has succeeded, 1 if it failed or was stopped, and None on a time-out.

        A job that `stop_on_repeat` has ended gives REPEAT_EXIT_CODE.
        """
        try:
            code = self._supervisor.wait(timeout)
        except subprocess.TimeoutExpired:
            return None
        return code if code in (0, REPEAT_EXIT_CODE) else 1

    def close(self) -> None:
        """Stops every process and waits for that. The log stays."""
        self._finalizer()

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
