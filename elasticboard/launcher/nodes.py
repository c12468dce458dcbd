"""The agent processes of an embedded cluster."""

import contextlib
import ctypes
import itertools
import os
import signal
import subprocess
import sys
from collections.abc import Collection
from dataclasses import dataclass

import psutil

from elasticboard.events import NodeFrozen, NodeThawed
from elasticboard.launcher.cluster import SupervisorConfig
from elasticboard.launcher.plan import MAX_NODES
from elasticboard.system.python import module_command
from elasticboard.system.reaper import REAPER_NAME, Reaper

LIVE_NODES_KEY = "elasticboard.live_nodes"
RESERVE_KEY = "elasticboard.reserve"  # how many more agents the launcher could start for excluded nodes
_SET_CHILD_SUBREAPER = 36
LAST_CALL = 20  # seconds; only waited out if a node that is running fails to join
FROZEN_AFTER = 2  # checks; when everything is suspended and resumed, the launcher may be the first to wake


class Refused(Exception):
    """A command cannot be carried out. The message is the reason."""


def _status(pid: int) -> str:
    try:
        return psutil.Process(pid).status()
    except psutil.Error:
        return psutil.STATUS_DEAD


@dataclass
class NodeProcess:
    """One running agent, and what the launcher has asked of it."""

    name: str
    agent: subprocess.Popen[bytes]
    asked_to_go: bool = False
    start_again: bool = False
    replaces: bool = False  # it is starting in place of an excluded node, and no round waits for it
    stopped_checks: int = 0  # in a row, at which the launcher has found its agent stopped
    logged_freeze: NodeFrozen | None = None  # what the log says of it

    def family(self) -> list[psutil.Process]:
        """Returns the agent and its descendants. The agent is first, so that it cannot see its workers go."""
        try:
            agent = psutil.Process(self.agent.pid)
            return [agent, *agent.children(recursive=True)]
        except psutil.Error:
            return []

    def send_all(self, number: signal.Signals) -> None:
        for process in self.family():
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    @property
    def frozen(self) -> bool:
        return _status(self.agent.pid) == psutil.STATUS_STOPPED

    def check_frozen(self, workers: Collection[int]) -> NodeFrozen | NodeThawed | None:
        """Returns the event to log if anybody has stopped or continued it. `workers` are its own, by pid."""
        self.stopped_checks = self.stopped_checks + 1 if self.frozen else 0
        if not self.stopped_checks and self.logged_freeze:
            self.logged_freeze = None
            return NodeThawed(self.name)
        if self.stopped_checks >= FROZEN_AFTER:
            states = set(map(_status, workers)) - {psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD}
            freeze = NodeFrozen(self.name, workers_run=bool(states) and psutil.STATUS_STOPPED not in states)
            if freeze != self.logged_freeze:
                self.logged_freeze = freeze
                return freeze
        return None

    def freeze(self) -> None:
        self.send_all(signal.SIGSTOP)
        self.logged_freeze = NodeFrozen(self.name)  # by the command's result

    def thaw(self) -> None:
        self.send_all(signal.SIGCONT)


class Nodes:
    """Starts, stops and keeps track of the cluster's agents."""

    def __init__(self, config: SupervisorConfig, port: int, gpus: list[str]) -> None:
        self._config = config
        self._port = port
        self._gpus = gpus
        self._reaper = Reaper(config.scratch)
        self._starts = itertools.count()
        if sys.platform == "linux":  # what a worker leaves running becomes this process's child, not init's
            ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self.names: list[str] = []  # every node that there has been
        self.running: dict[str, NodeProcess] = {}
        self.excluded: set[str] = set()  # their names and GPUs go to no other node
        self._last_gpus: dict[str, list[str]] = {}

    @property
    def staying(self) -> list[NodeProcess]:
        """The nodes that have not been asked to leave, or will be started again, but for the excluded."""
        nodes = (node for node in self.running.values() if node.name not in self.excluded)
        return [node for node in nodes if not node.asked_to_go or node.start_again]

    @property
    def room(self) -> int:
        """How many more agents can be started."""
        if not self._gpus:
            return MAX_NODES - len(self.running)
        return len(self._free_gpus()) // self._config.plan.nproc_per_node

    def _free_gpus(self) -> list[str]:
        holders = self.excluded | self.running.keys()
        taken = {gpu for name in holders for gpu in self._last_gpus.get(name, ())}
        return [gpu for gpu in self._gpus if gpu not in taken]

    def start(self, name: str | None = None) -> str:
        """Starts an agent and returns its name, which by default is the first that is free."""
        config, plan = self._config, self._config.plan
        in_use = self.excluded | self.running.keys()
        name = name or next(free for n in itertools.count() if (free := f"node-{n}") not in in_use)
        gpus = self._last_gpus[name] if name in self.excluded else self._free_gpus()[: plan.nproc_per_node]
        if self._gpus and len(gpus) < plan.nproc_per_node:
            raise Refused(f"No GPU is free for {name}: there are {len(self._gpus)}.")
        folder = os.path.join(config.scratch, str(next(self._starts)))
        defaults = {
            "OMP_NUM_THREADS": "1",  # the nodes share this machine's cores
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "[rank ${rank}] ",
        }
        env = (
            defaults
            | dict(os.environ)
            | plan.env
            | {"PET_BOARD_LOG": config.source}  # it may hold a password, and anybody can read a command line
            | ({"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {})
        )
        if plan.scenario:
            env["TMPDIR"] = config.scratch  # the scenarios' checkpoints go with the cluster
        agent = subprocess.Popen(self._command(name, folder), env=env, start_new_session=True)
        self.running[name] = NodeProcess(name, agent)
        self._last_gpus[name] = gpus
        self._reaper.watch(node.agent.pid for node in self.running.values())
        if name not in self.names:
            self.names.append(name)
        return name

    def _command(self, name: str, folder: str) -> list[str]:
        config, plan = self._config, self._config.plan
        low, high = plan.node_range(len(self._gpus))
        keys = f"live_nodes_key={LIVE_NODES_KEY},reserve_key={RESERVE_KEY}"
        conf = f"is_host=0,{keys},last_call_timeout={LAST_CALL}"
        flags = {
            "nnodes": f"{low}:{high}",
            "nproc-per-node": plan.nproc_per_node,
            "max-restarts": plan.max_restarts,
            "rdzv-backend": "c10d",
            "rdzv-endpoint": f"127.0.0.1:{self._port}",
            "rdzv-id": config.job,
            "rdzv-conf": ",".join(filter(None, (conf, plan.rdzv_conf))),
            "local-addr": "127.0.0.1",
            "log-dir": folder,
            "tee": 3,
            "board-job": config.job,
            "board-name": plan.job_name,
            "board-node": name,
            "on-hang": plan.on_hang,
            "on-bad-node": plan.on_bad_node,
            "hang-timeout": plan.hang_timeout,
            "save-timeout": plan.save_timeout,
        }
        words = [f"--{flag}={value}" for flag, value in flags.items()] + ["--drain-on-sigterm"]
        if plan.warm_spares:
            words.append("--warm-spares")
        if plan.stop_on_repeat:
            words.append("--stop-on-repeat")
        if plan.gpu_timing:
            words.append("--gpu-timing")
        return [
            *module_command("elasticboard"),
            "run",
            *words,
            os.path.abspath(plan.script),
            *plan.args,
        ]

    def get(self, name: str) -> NodeProcess:
        if name not in self.running:
            raise Refused(f"{name} is not running.")
        return self.running[name]

    def drain(self, node: NodeProcess) -> None:
        """Asks a node to leave in good order."""
        frozen = node.frozen
        if not node.asked_to_go:  # a second signal would cut a save short
            node.agent.terminate()
        node.asked_to_go, node.start_again = True, False
        if frozen:
            node.thaw()

    def kill(self, node: NodeProcess) -> None:
        """Kills a node's processes at once, as a power cut would. Its reaper stays, to clear up."""
        node.asked_to_go, node.start_again = True, False
        frozen = node.frozen
        for process in node.family():
            with contextlib.suppress(psutil.Error):
                if REAPER_NAME not in process.cmdline():
                    process.kill()
                elif frozen:
                    process.resume()
        node.agent.wait()

    def collect(self) -> list[NodeProcess]:
        """Returns the nodes that have exited since the last call."""
        gone = [node for node in self.running.values() if node.agent.poll() is not None]
        for node in gone:
            del self.running[node.name]
        if gone:
            self._reaper.watch(node.agent.pid for node in self.running.values())
        return gone

    def close(self) -> None:
        """Kills every node, and whatever their workers have left running."""
        for node in self.running.values():
            self.kill(node)
        self.collect()
        self._reaper.close()
        for orphan in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if REAPER_NAME not in orphan.cmdline():
                    orphan.kill()

    def reap_orphans(self) -> None:
        """Collects the exit codes of what workers have left running, so that none stays a zombie."""
        ours = {self._reaper.pid, *(node.agent.pid for node in self.running.values())}
        for child in psutil.Process().children():
            if child.pid not in ours:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(child.pid, os.WNOHANG)
