"""A real Slurm of two nodes, inside a network namespace."""

import os
import subprocess
import sys
from pathlib import Path

from tests.cluster.hosts import Host
from tests.waiting import wait_for

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/ctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
NodeName=n1 NodeHostname=localhost Port=17001 CPUs=1
NodeName=n2 NodeHostname=localhost Port=17002 CPUs=1
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, folder: Path):
        self._host, self._daemons, self._folder = Host("localhost"), [], folder
        self._host.run("ip addr add 127.0.0.2/8 dev lo")  # Slurm resolves no name with 127.0.0.1 alone
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
        (folder / "munge.key").write_bytes(os.urandom(64))
        (folder / "munge.key").chmod(0o600)
        self._env = os.environ | {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "GLOO_SOCKET_IFNAME": "lo",
        }

    def start(self):
        files = (f"--{name}-file={self._folder}/munge.{name}" for name in ("key", "pid", "seed", "log"))
        self._daemon("munged", "-F", "--force", f"--socket={self._folder}/munge.sock", *files)
        wait_for((self._folder / "munge.sock").exists, "munge")
        self._daemon("slurmctld", "-D", "-c")
        for name in ("n1", "n2"):
            self._daemon("slurmd", "-D", "-N", name)
        wait_for(lambda: self.run("sinfo", "-hN", "-o", "%t").split() == ["idle"] * 2, "two idle nodes")

    def _daemon(self, *command):
        with (self._folder / "daemons.out").open("a") as file:
            process = subprocess.Popen(
                [*self._host.within, *command], env=self._env, stdout=file, stderr=file
            )
        self._daemons.append(process)

    def run(self, *command):
        command = [*self._host.within, *map(str, command)]
        return subprocess.run(command, env=self._env, stdout=subprocess.PIPE, text=True).stdout.strip()

    def cancel_all(self):
        self.run("scancel", "--user=root")
        wait_for(lambda: not self.run("squeue", "-h"), "Slurm's jobs to end")

    def close(self):
        try:
            self.cancel_all()
        finally:
            for daemon in self._daemons:
                daemon.kill()
                daemon.wait()
            self._host.close()
