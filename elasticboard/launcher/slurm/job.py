"""A Slurm job's settings, and the folder through which its owner, supervisor and nodes share them."""

import os
from pathlib import Path

import msgspec

from elasticboard.launcher.config import SupervisorConfig
from elasticboard.launcher.slurm.options import SlurmOptions
from elasticboard.log import Log
from elasticboard.log.directory import DirectoryLog

SUPERVISOR = "supervisor"  # in place of a node's name, in the name of its batch job and of its output
_SETTINGS = "settings.json"


def folder_of(log: Log, job: str) -> Path:
    """Returns a job's folder: beside its log or, where that is in etcd, below the current folder."""
    if isinstance(log, DirectoryLog):
        return log.slurm_folder(job)
    return Path("elasticboard-slurm", job).absolute()


class SlurmJob(msgspec.Struct):
    """All that a supervisor needs to run a job on Slurm. `config.scratch` is the job's folder."""

    config: SupervisorConfig
    options: SlurmOptions
    workdir: str  # where the script runs

    @classmethod
    def load(cls, folder: Path) -> "SlurmJob":
        return msgspec.json.decode((folder / _SETTINGS).read_bytes(), type=cls)

    def save(self) -> None:
        """Writes the settings so that only their owner can read them, since they may hold secrets."""
        with open(
            self.folder / _SETTINGS, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)
        ) as file:
            file.write(msgspec.json.encode(self))

    @property
    def folder(self) -> Path:
        return Path(self.config.scratch)

    @property
    def endpoint_file(self) -> Path:
        """Where the supervisor writes its HOST:PORT. Nodes read it again when they lose the rendezvous."""
        return self.folder / "rendezvous"

    def script_file(self, of_supervisor: bool) -> Path:
        return self.folder / f"{SUPERVISOR if of_supervisor else 'node'}.sbatch"

    def batch_name(self, node: str) -> str:
        """Returns the name of a node's batch job."""
        return f"{self.config.job}.{node}"

    def output_file(self, node: str, id: str) -> Path:
        return self.folder / f"{node}.{id}.out"
