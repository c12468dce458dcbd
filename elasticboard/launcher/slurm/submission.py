"""The owner's handle on a job on Slurm."""

import contextlib
import math
import os
import shutil
import socket
import subprocess
import time

import msgspec
import psutil
from msgspec.structs import replace

from elasticboard.alerts.receivers import VARIABLE
from elasticboard.launcher.cluster import LaunchError
from elasticboard.launcher.config import SupervisorConfig
from elasticboard.launcher.scheduler import Refused, Unreachable
from elasticboard.launcher.slurm.commands import Slurm
from elasticboard.launcher.slurm.job import SUPERVISOR, SlurmJob, folder_of
from elasticboard.launcher.slurm.options import SlurmOptions
from elasticboard.launcher.slurm.scheduler import SlurmScheduler, has_ended, last_lines
from elasticboard.launcher.slurm.scripts import node_script, supervisor_script
from elasticboard.launcher.submission import Submission
from elasticboard.log import Source, open_log
from elasticboard.reading.feed import Feed
from elasticboard.state import has_supervisor
from elasticboard.system.python import module_command

LAST_WORDS = 15.0  # seconds for a supervisor to send its last alert, once the job has ended
LEAVING_PATIENCE = 45.0  # seconds for cancelled jobs to leave the queue; Slurm's KillWait is usually 30
ASK_EVERY = 1.0  # seconds between two looks at the queue meanwhile
# Where one of these is set, every process ends together with an allocation, or with a hub's idle server.
_SHORT_LIVED = ("SLURM_JOB_ID", "JUPYTERHUB_SERVICE_PREFIX")


class _Process(msgspec.Struct):
    """A supervisor that is no batch job."""

    host: str
    pid: int


class SlurmSubmission(Submission):
    """Starts the supervisor, as a process that outlives this one or as a batch job, and removes the job."""

    def __init__(self, job: SlurmJob) -> None:
        super().__init__(job.config)
        self.job = job
        self._slurm = Slurm(job)
        self._expected = (-math.inf, False)  # when the queue was last asked for a supervisor, and its answer
        self._process_file = job.folder / "supervisor.json"

    @classmethod
    def new(cls, config: SupervisorConfig, options: SlurmOptions) -> "SlurmSubmission":
        """Returns the handle on a job that has yet to be submitted from the current folder."""
        if options.supervisor == "auto":
            is_confined = any(name in os.environ for name in _SHORT_LIVED)
            options = replace(options, supervisor="job" if is_confined else "here")
        config.scratch = str(folder_of(open_log(config.source), config.job))
        if config.plan.script:
            config.plan = replace(config.plan, script=os.path.abspath(os.path.expanduser(config.plan.script)))
        return cls(SlurmJob(config, options, os.getcwd()))

    @classmethod
    def existing(cls, feed: Feed) -> "SlurmSubmission":
        """Returns the handle on a job that was submitted earlier. Raises LaunchError."""
        folder = folder_of(feed.log, feed.job_id)
        try:
            return cls(SlurmJob.load(folder))
        except (OSError, msgspec.DecodeError) as error:
            raise LaunchError(
                f"Job {feed.job_id} is not a SlurmCluster of yours, or its settings are gone ({error}). "
                "`eb.open` reads and controls any job."
            ) from None

    @property
    def files_folder(self) -> str:
        return str(self.job.folder)

    def preview(self) -> str:
        return node_script(self.job)

    def start_supervisor(self) -> None:
        job, script = self.job, self.config.plan.script
        if not self.files and not job.options.program and not os.path.isfile(script):
            raise Refused(
                f"There is no script {script}."
            )  # with a program of the user's, it may be in an image
        if "\\" in str(job.folder):
            raise Refused(
                f"Slurm cannot write output to {job.folder}, since that has a backslash. Choose another log."
            )
        try:
            job.folder.mkdir(parents=True)
            for name, content in self.files.items():
                (job.folder / name).write_bytes(content)
            job.script_file(of_supervisor=False).write_bytes(os.fsencode(node_script(job)))
            job.script_file(of_supervisor=True).write_bytes(os.fsencode(supervisor_script(job)))
            job.save()
        except OSError as error:
            raise Refused(f"Cannot write in {job.folder}: {error.strerror}.") from None
        if (
            job.options.supervisor == "job"
        ):  # which may be queued for long, so Slurm is asked about a node now
            self._slurm.cancel([self._slurm.submit("check", "--hold")])
        self._run_supervisor()

    def _run_supervisor(self) -> None:
        job = self.job
        if job.options.supervisor == "job":
            try:
                self._slurm.submit(SUPERVISOR, argument="0")
            except Refused as reason:
                raise Refused(
                    f"{reason}\nThat was for the supervisor's own batch job, which has one CPU and no GPU. "
                    "Give it other flags with supervisor_directives, or choose supervisor='here'."
                ) from None
            return
        # The shell ends at once, so that the supervisor is no child of a kernel, which ends its children.
        in_background = ["/bin/sh", "-c", 'out=$1; shift; "$@" >> "$out" 2>&1 & echo $!', "sh"]
        command = [*module_command("elasticboard.launcher.slurm"), str(job.folder)]
        pid = subprocess.check_output(
            [*in_background, job.output_file(SUPERVISOR, "here"), *command],
            env={name: value for name, value in os.environ.items() if name != VARIABLE},
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._process_file.write_bytes(msgspec.json.encode(_Process(socket.gethostname(), int(pid))))

    def _recorded_process(self) -> _Process | None:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(self._process_file.read_bytes(), type=_Process)
        return None

    def _local_process(self) -> psutil.Process | None:
        """Returns the supervisor, if it is a process that runs on this machine."""
        if (recorded := self._recorded_process()) and recorded.host == socket.gethostname():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(recorded.pid)
                return process if str(self.job.folder) in process.cmdline() else None
        return None

    def _has_supervisor(self) -> bool:
        """Whether a supervisor runs or is queued."""
        if self.job.options.supervisor == "job":
            return any(job.node == SUPERVISOR and not has_ended(job) for job in self._slurm.queue())
        if (recorded := self._recorded_process()) and recorded.host == socket.gethostname():
            return self._local_process() is not None
        moment = self.feed.refresh()
        return has_supervisor(moment.job, moment.now)

    def check_supervisor(self) -> None:
        if not self._has_supervisor():
            outputs = self.job.folder.glob(f"{SUPERVISOR}.*.out")
            said = " ".join(map(last_lines, outputs)) or f"Can the nodes read {self.job.folder}?"
            raise Refused(f"The supervisor did not start. {said}")

    def expects_supervisor(self) -> bool:
        if time.monotonic() - self._expected[0] > SlurmScheduler.poll_every[1]:
            try:
                self._expected = time.monotonic(), self._has_supervisor()
            except (Refused, Unreachable):
                self._expected = time.monotonic(), True
        return self._expected[1]

    def revive(self) -> None:
        """Starts a new supervisor if the job goes on and has none."""
        try:
            if not self.feed.refresh().job.end and not self._has_supervisor():
                self._run_supervisor()
        except Unreachable:
            return  # a supervisor that is a batch job has a successor queued
        except Refused as reason:
            raise LaunchError(
                f"Job {self.config.job} has no supervisor, and cannot get one. {reason}"
            ) from None

    def remove(self) -> None:
        began = time.monotonic()
        last_words_until = began + (LAST_WORDS if self.feed.refresh().job.end else 0)
        while self._local_process() and time.monotonic() < last_words_until:
            time.sleep(0.05)
        if process := self._local_process():
            with contextlib.suppress(psutil.Error):
                process.kill()
        while time.monotonic() < began + LEAVING_PATIENCE:
            if not (left := [job for job in self._slurm.queue() if not has_ended(job)]):
                return
            if time.monotonic() < last_words_until:
                left = [job for job in left if (job.node, job.state) != (SUPERVISOR, "RUNNING")]
            self._slurm.cancel([job.id for job in left if job.state != "COMPLETING"])
            time.sleep(ASK_EVERY)

    def discard(self) -> None:
        shutil.rmtree(self.job.folder, ignore_errors=True)

    def link_alerts_to(self, board_url: str) -> None:
        if board_url:
            with contextlib.suppress(OSError):
                self.config.board_file.write_text(board_url.partition("?")[0], encoding="utf-8")


def find_job(job_id: str | int | None, source: Source | None) -> Feed:
    """Opens the newest job, the one with this id or start of an id, or that of a batch job's number."""
    if job_id is not None and str(job_id).isdecimal():
        log = open_log(source)
        for entry in log.jobs():
            if any(folder_of(log, entry.id).glob(f"*.{job_id}.out")):
                return Feed(log, entry.id)
    return Feed.open(source, None if job_id is None else str(job_id))
