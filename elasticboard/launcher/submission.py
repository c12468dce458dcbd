"""The owner's handle on a job that is submitted to a scheduler. The job and its supervisor run elsewhere."""

import contextlib
import os
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import msgspec

from elasticboard import events as ev
from elasticboard.alerts.receivers import Receiver
from elasticboard.launcher.cluster import STOP_MARGIN, LaunchError
from elasticboard.launcher.config import SupervisorConfig
from elasticboard.launcher.plan import Plan
from elasticboard.launcher.scheduler import Refused, Unreachable
from elasticboard.log import LogError, Recorder, Source, new_job_id, open_log
from elasticboard.reading.feed import CommandError, Feed
from elasticboard.state import has_supervisor, scheduled_nodes, scheduler_outage
from elasticboard.system.python import module_command

POLL = 0.2  # seconds between two readings of the log
ASK_EVERY = 2.0  # seconds between two questions to the scheduler about a supervisor that has not logged
START_PATIENCE = 60.0  # seconds that `submit` waits for a refusal; a later one fails the job instead


def new_config(
    plan: Plan, source: Source | None, receivers: Sequence[Receiver] = (), board_url: str = ""
) -> SupervisorConfig:
    """Returns the configuration of a new job. Nothing is written yet."""
    location, job = open_log(source).location, new_job_id(plan.job_name)
    return SupervisorConfig(plan, location, job, receivers=tuple(receivers), board_url=board_url)


class Submission(ABC):
    """Submits a job's supervisor, which submits its nodes, and ends the job on request.

    Making one has no effect, so it also serves to reattach to a job, or to show what would be submitted.
    The abstract methods may raise Refused or Unreachable.
    """

    def __init__(self, config: SupervisorConfig, source: Source | None = None) -> None:
        """`source` is the log as this process reaches it, where that is not as the nodes do."""
        self.config = config
        self.feed = Feed(open_log(source or config.source), config.job)
        self.files: dict[str, bytes] = {}  # to be put into `files_folder`, by name
        self._guard: subprocess.Popen[bytes] | None = None

    # What each scheduler provides.

    @property
    @abstractmethod
    def files_folder(self) -> str:
        """The folder in which the nodes find `files`."""

    @abstractmethod
    def preview(self) -> str:
        """Returns what will be submitted, as text."""

    @abstractmethod
    def start_supervisor(self) -> None:
        """Delivers `config` and `files`, and starts the supervisor or has it queued."""

    @abstractmethod
    def check_supervisor(self) -> None:
        """Raises Refused if a supervisor that has yet to submit its nodes will never do so."""

    @abstractmethod
    def remove(self) -> None:
        """Removes the supervisor, the nodes and all else of this job from the scheduler."""

    def discard(self) -> None:  # noqa: B027
        """Removes whatever else `start_supervisor` has made, after a refusal."""

    def expects_supervisor(self) -> bool:
        """Whether a supervisor is queued, so that a job with a silent log may yet go on."""
        return False

    def link_alerts_to(self, board_url: str) -> None:  # noqa: B027
        """Makes later alerts give this address of the board, where the supervisor can be told."""

    # What they share.

    def ship(self, files: Mapping[str, bytes], script: str) -> None:
        """Adds files for the nodes, of which the one called `script` is what they run."""
        self.files |= files
        self.config.plan = msgspec.structs.replace(self.config.plan, script=f"{self.files_folder}/{script}")

    def submit(self, *, detach: bool = True) -> None:
        """Submits the job. Raises LaunchError with the scheduler's message, and then leaves nothing behind.

        Unless it is to `detach`, the job is stopped when this process ends.
        """
        log = self.feed.log
        try:
            log.writer(self.config.job, "owner").append([])
        except OSError as error:
            raise LaunchError(f"Cannot write the log in {log.source}: {error.strerror}.") from None
        try:
            self.start_supervisor()
            self._wait_for_nodes()
        except BaseException as error:  # an interrupt too: the caller gets no handle to end the job with
            with contextlib.suppress(Refused, Unreachable):
                self.remove()
            self.discard()
            with contextlib.suppress(LogError):
                log.remove(self.config.job)
            if isinstance(error, Refused | Unreachable):
                raise LaunchError(str(error)) from None
            raise
        if not detach:
            self._guard = subprocess.Popen(
                [*module_command("elasticboard.launcher.guard"), self.config.job],
                env=os.environ | {"ELASTICBOARD_LOG": log.location},  # it may hold a password
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def _wait_for_nodes(self) -> None:
        """Waits until the scheduler has accepted every node, or for as long as that should take."""
        wanted = self.config.plan.nodes + self.config.plan.spares
        asked = began = time.monotonic()
        while time.monotonic() - began < START_PATIENCE:
            with contextlib.suppress(LogError):
                job = self.feed.refresh().job
                if len(scheduled_nodes(job)) >= wanted or scheduler_outage(job):
                    return
                if job.end:
                    raise Refused(job.end.cause)
            if time.monotonic() - asked >= ASK_EVERY:
                try:
                    self.check_supervisor()
                except Unreachable:
                    pass
                except Refused as reason:  # the log has the better one, if the supervisor got that far
                    end = self.feed.refresh().job.end
                    raise Refused(end.cause if end else reason) from None
                asked = time.monotonic()
            time.sleep(POLL)

    @property
    def running(self) -> bool:
        """Whether the job has yet to end."""
        return not self.feed.refresh().finished

    def wait(self, timeout: float | None = None) -> int | None:
        """Returns the exit code of `launch` once the job has ended, and None on a time-out."""
        began = time.monotonic()
        while not (end := self.feed.refresh().job.end):
            if timeout is not None and time.monotonic() - began >= timeout:
                return None
            time.sleep(POLL)
        if end.repeated:
            return ev.REPEAT_EXIT_CODE
        return 0 if end.outcome == "succeeded" else 1

    def close(self) -> None:
        """Stops the job in good order, and removes it from the scheduler. The log stays."""
        plan = self.config.plan
        with contextlib.suppress(CommandError, LogError):
            if (moment := self.feed.refresh()).job.end or has_supervisor(moment.job, moment.now):
                if not moment.job.end:
                    self.feed.run("stop", origin="python")
                self.wait(plan.stop_grace + plan.save_grace + STOP_MARGIN)
        try:
            self.remove()
        except (Refused, Unreachable) as error:
            raise LaunchError(f"Job {self.config.job} may still be with its scheduler. {error}") from None
        self.log_end("its owner closed it")
        if guard := self._guard:
            self._guard = None
            guard.kill()
            guard.communicate()

    def log_end(self, cause: str) -> None:
        """Logs that the job has stopped, if its supervisor was not there to do so."""
        with contextlib.suppress(LogError):
            if (job := self.feed.refresh().job).writers and not job.end:
                recorder = Recorder(self.feed.log, node="")
                recorder.attach(job.id)
                recorder.emit(ev.JobEnded("stopped", cause))
                recorder.close()
