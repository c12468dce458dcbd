"""An elastic job on Slurm, from Python."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Literal

from elasticboard.api.scheduled import ScheduledCluster
from elasticboard.launcher.config import SupervisorConfig
from elasticboard.launcher.slurm.options import SlurmOptions, words_of
from elasticboard.launcher.slurm.scripts import standalone_script
from elasticboard.launcher.slurm.submission import SlurmSubmission, find_job
from elasticboard.log import Source


def _lines(given: str | Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(map(str, given))


class SlurmCluster(ScheduledCluster):
    """Runs a script, or a function, on `nodes` nodes of Slurm. Each node is a batch job of its own.

    `gpus_per_node` is also the default of `nproc_per_node`. `time` is each batch job's limit: before it, the
    job saves and is submitted again. `directives` are more flags of sbatch, and `setup` are lines of bash
    that run before the agent. `program` is the command that runs elasticboard on a node, by default this
    Python. The `supervisor` runs "here" or as a "job"; "auto" takes a job inside one, or under JupyterHub.

    The other options and the methods are those of `LocalCluster`. The job goes on when this process ends,
    unless `detach` is False, and `from_job` finds it again. With `start=False`, nothing is submitted yet.
    """

    _cluster: SlurmSubmission

    def __init__(
        self,
        target: str | os.PathLike[str] | Callable[..., object],
        nodes: int = 2,
        *,
        gpus_per_node: int = 0,
        cpus_per_node: int = 0,
        memory: str | None = None,
        time: str | int | None = None,
        partition: str | None = None,
        account: str | None = None,
        qos: str | None = None,
        directives: str | Sequence[str] = (),
        setup: str | Sequence[str] = (),
        program: str | Sequence[str] = (),
        supervisor: Literal["auto", "here", "job"] = "auto",
        supervisor_directives: str | Sequence[str] = (),
        supervisor_address: str | None = None,
        **options: Any,
    ) -> None:
        self._options = SlurmOptions(
            gpus_per_node=gpus_per_node,
            cpus_per_node=cpus_per_node,
            memory=memory or "",
            time="" if time is None else str(time),
            partition=partition or "",
            account=account or "",
            qos=qos or "",
            directives=_lines(directives),
            setup=_lines(setup),
            program=words_of(program),
            supervisor=supervisor,
            supervisor_directives=_lines(supervisor_directives),
            supervisor_address=supervisor_address or "",
        )
        options.setdefault("nproc_per_node", gpus_per_node or 1)
        super().__init__(target, nodes, **options)

    def _submission(self, config: SupervisorConfig) -> SlurmSubmission:
        return SlurmSubmission.new(config, self._options)

    @classmethod
    def from_job(cls, job_id: str | int | None = None, *, log: Source | None = None) -> "SlurmCluster":
        """Reattach to a job, by its id, the start of that, or Slurm's number of one of its nodes.

        The default is the newest job in the log. If its supervisor has gone, a new one is started.
        """
        submission = SlurmSubmission.existing(find_job(job_id, log))
        submission.revive()
        return cls._attached(submission)

    def job_script(self, *, standalone: bool = False) -> str:
        """Returns the batch script that is submitted for each node.

        With `standalone`, returns instead one script for all nodes, which needs no supervisor and is yours to
        submit. Such a job cannot grow.
        """
        if not standalone:
            return self._cluster.preview()
        job = self._cluster.job
        if job.config.plan.script.startswith(f"{job.folder}/"):
            raise ValueError("A standalone script runs a script's path, and cannot run a function.")
        return standalone_script(job, os.path.relpath(job.config.plan.script, job.workdir))
