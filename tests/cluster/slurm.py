"""A real Slurm inside a network namespace.

Its partition `all` has the two nodes n1 and n2, of one CPU each. A job in `urgent` preempts one there, and
`service` has a third node for a supervisor.
"""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil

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
NodeName=n3 NodeHostname=localhost Port=17003 CPUs=1
PartitionName=all Nodes=n1,n2 Default=YES GraceTime=300
PartitionName=urgent Nodes=n1,n2 PriorityTier=2
PartitionName=service Nodes=n3
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
ReturnToService=2
"""


class Slurm:
    def __init__(self, folder: Path):
        self._host, self._daemons, self._folder = Host("localhost"), {}, folder
        self._host.run("ip addr add 127.0.0.2/8 dev lo")  # Slurm resolves no name with 127.0.0.1 alone
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
        (folder / "munge.key").write_bytes(os.urandom(64))
        (folder / "munge.key").chmod(0o600)
        self.variables = {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        self._daemon_env = os.environ | self.variables  # of no test, also for one that a test starts again
        self.entered = self._host.entered

    def start(self):
        files = (f"--{name}-file={self._folder}/munge.{name}" for name in ("key", "pid", "seed", "log"))
        self._daemon("munge", "munged", "-F", "--force", f"--socket={self._folder}/munge.sock", *files)
        wait_for((self._folder / "munge.sock").exists, "munge")
        self.start_controller()
        for name in ("n1", "n2", "n3"):
            self.start_node(name)
        wait_for(lambda: set(self.run("sinfo", "-hN", "-o", "%t").split()) == {"idle"}, "idle nodes")

    def _daemon(self, name, *command):
        with (self._folder / "daemons.out").open("a") as file:
            self._daemons[name] = subprocess.Popen(
                [*self._host.within, *command], env=self._daemon_env, stdout=file, stderr=file
            )

    def start_controller(self):
        self._daemon("controller", "slurmctld", "-D")

    def stop_controller(self):
        controller = self._daemons.pop("controller")
        controller.terminate()  # it saves its state first
        controller.wait()

    def start_node(self, name):
        self._daemon(name, "slurmd", "-D", "-N", name)

    def processes_on(self, name):
        """The processes of this Slurm's jobs on a node."""
        wanted, found = {"SLURMD_NODENAME": name, "SLURM_CONF": self.variables["SLURM_CONF"]}, []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if wanted.items() <= process.environ().items():
                    found.append(process)
        return found

    def fail_node(self, name):
        """A power cut, of which the controller learns at once and not after its usual five minutes."""
        jobs = self.processes_on(name)
        steps = {parent for job in jobs if (parent := job.parent()) and parent.name() == "slurmstepd"}
        daemon = self._daemons.pop(name)
        for process in (daemon, *steps, *jobs):
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        daemon.wait()
        self.run("scontrol", "update", f"NodeName={name}", "State=DOWN", "Reason=power")

    def repair_node(self, name):
        self.start_node(name)
        self.run("scontrol", "update", f"NodeName={name}", "State=RESUME")

    def run(self, *command):
        command, env = [*self._host.within, *map(str, command)], os.environ | self.variables
        return subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True).stdout.strip()

    def queue(self):
        """The names of the jobs that are queued or running."""
        return self.run("squeue", "-h", "-o", "%j").splitlines()

    def reset(self):
        """Undoes what a test has done, also one that has failed halfway."""
        if "controller" not in self._daemons:
            self.start_controller()
        for name in {"n1", "n2"} - self._daemons.keys():
            self.repair_node(name)
        self.cancel_all()

    def cancel_all(self):
        self.run("scancel", "--user=root")
        wait_for(lambda: not self.queue(), "Slurm's jobs to end")

    def close(self):
        for daemon in self._daemons.values():
            daemon.terminate()
        for daemon in self._daemons.values():
            daemon.wait()
        self._host.close()
