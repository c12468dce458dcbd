"""Calls sbatch, squeue and scancel for one job."""

import os
import re
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from elasticboard.alerts.receivers import VARIABLE
from elasticboard.launcher.agent_command import agent_environment
from elasticboard.launcher.scheduler import Refused, Unreachable
from elasticboard.launcher.slurm.job import SUPERVISOR, SlurmJob

TIMEOUT = 45.0  # seconds; Slurm's own commands give up on a silent controller after about half of that
_NO_ANSWER = re.compile(
    r"unable to contact slurm controller|timed out|connection (refused|reset|failure)"
    r"|zero bytes were transmitted|standby mode|temporarily (unavailable|unable)|try again"
    r"|communication \w+ failure",
    re.IGNORECASE,
)
_HAS_ENDED = re.compile(r"invalid job id|already (completing|completed|finished)", re.IGNORECASE)
# These would pass an allocation that this process runs in on to the nodes, filter the queue, or outrank a
# directive that the supervisor relies on.
_NOT_PASSED_ON = re.compile(
    r"SLURM_(?!CONF$|CONF_SERVER$|JWT$|SACK_)|SLURMD_|SRUN_|SQUEUE_|SCANCEL_|PMIX?_|CUDA_VISIBLE_DEVICES$"
    r"|SBATCH_(EXPORT|SIGNAL|WAIT|ARRAY_INX|REQUEUE|CLUSTERS)$"
    rf"|{VARIABLE}$"  # the supervisor sends the alerts
)
# sbatch lets these variables outrank the script, so each is dropped where its flag is given.
_OUTRANKING = {
    "--partition": "SBATCH_PARTITION",
    "--account": "SBATCH_ACCOUNT",
    "--qos": "SBATCH_QOS",
    "--time": "SBATCH_TIMELIMIT",
    "--mem": "SBATCH_MEM_PER_NODE",
    "--gpus-per-node": "SBATCH_GPUS_PER_NODE",
}
_COLUMNS = ("JobID", "State", "NodeList", "exit_code", "PreemptTime", "Name", "Reason")  # free text is last


class BatchJob(NamedTuple):
    """One line of squeue."""

    id: str
    state: str
    host: str
    wait_status: int  # as from waitpid
    preempted: bool  # it has been chosen for preemption, whatever its state says
    node: str  # or SUPERVISOR
    reason: str


def parse_queue(text: str, prefix: str) -> list[BatchJob]:
    """Returns the jobs in squeue's output whose names begin with `prefix`, the oldest first."""
    jobs = []
    for line in text.splitlines():
        cells = [cell.strip() for cell in line.removesuffix("|").split("|", len(_COLUMNS) - 1)]
        if len(cells) == len(_COLUMNS) and cells[0].isdecimal() and cells[5].startswith(prefix):
            id, state, host, status, preempted_at, name, reason = cells
            code, preempted = int(status) if status.isdecimal() else 0, preempted_at[:1].isdigit()
            jobs.append(BatchJob(id, state, host, code, preempted, name.removeprefix(prefix), reason))
    return sorted(jobs, key=lambda job: int(job.id))


class Slurm:
    """Slurm's commands. Each raises Refused with Slurm's message, or Unreachable."""

    def __init__(self, job: SlurmJob) -> None:
        self._job = job
        outranking = {_OUTRANKING.get(flag) for flag, _ in job.options.node_flags()}
        kept = (name for name in os.environ if not _NOT_PASSED_ON.match(name) and name not in outranking)
        self.env = {name: os.environ[name] for name in kept} | {"SLURM_TIME_FORMAT": "standard"}

    def _run(self, *command: str, env: dict[str, str] | None = None) -> str:
        try:
            done = subprocess.run(
                command,
                env=self.env | (env or {}),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=TIMEOUT,
            )
        except FileNotFoundError:
            raise Refused(f"There is no {command[0]} here. Run this where you submit Slurm jobs.") from None
        except subprocess.TimeoutExpired:
            raise Unreachable(f"{command[0]} did not return within {TIMEOUT:.0f} s.") from None
        except OSError as error:  # such as a login node's limit on processes
            raise Unreachable(f"{command[0]} could not be started: {error.strerror}.") from None
        if done.returncode:
            message = done.stderr.strip() or f"{command[0]} exited with code {done.returncode}."
            raise (Unreachable if _NO_ANSWER.search(message) else Refused)(message)
        return done.stdout

    def submit(self, node: str, *flags: str, argument: str = "") -> str:
        """Submits a node or the SUPERVISOR, and returns the batch job's number."""
        job = self._job
        printed = self._run(
            "sbatch",
            "--parsable",
            f"--job-name={job.batch_name(node)}",
            f"--chdir={job.workdir}",
            f"--output={str(job.folder).replace('%', '%%')}/{node}.%j.out",
            *flags,
            str(job.script_file(of_supervisor=node == SUPERVISOR)),
            argument or node,
            env=agent_environment(job.config),
        )
        # A site's wrapper may print more, and a federation adds ";cluster".
        if not (numbers := re.findall(r"^(\d+)(?:;\S+)?$", printed, re.MULTILINE)):
            raise Refused(f"sbatch gave no job number: {printed.strip()!r}")
        return str(numbers[-1])

    def queue(self) -> list[BatchJob]:
        """Returns this job's batch jobs. Slurm lists one for some minutes after its end."""
        columns = ",".join(f"{column}:|" for column in _COLUMNS)
        printed = self._run("squeue", "--noheader", "--all", "--me", "--states=all", f"--Format={columns}")
        return parse_queue(printed, self._job.batch_name(""))

    def cancel(self, ids: Sequence[str], *flags: str) -> None:
        """Cancels or signals these batch jobs. One that has ended is no error."""
        try:
            if ids:
                self._run("scancel", *flags, *ids)
        except Refused as reason:
            if not all(map(_HAS_ENDED.search, str(reason).splitlines())):
                raise
