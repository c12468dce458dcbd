"""The scheduler of an embedded cluster, which starts each node as a process of this machine."""

import contextlib
import ctypes
import itertools
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence

import psutil

from elasticboard.events import Event
from elasticboard.launcher.agent_command import agent_command, agent_environment
from elasticboard.launcher.config import SupervisorConfig
from elasticboard.launcher.local.process import NodeProcess
from elasticboard.launcher.plan import MAX_NODES
from elasticboard.launcher.scheduler import NodeStatus, Refused, Scheduler
from elasticboard.state import Job
from elasticboard.system.python import module_command
from elasticboard.system.reaper import REAPER_NAME, Reaper

_SET_CHILD_SUBREAPER = 36


class LocalScheduler(Scheduler):
    """Runs agents here, each with GPUs of its own. A node's id is its agent's pid."""

    name = "local"

    def __init__(self, config: SupervisorConfig, port: int, gpus: list[str]) -> None:
        self._config = config
        self._port = port
        self._gpus = gpus
        self._reaper = Reaper(config.scratch)
        self._starts = itertools.count()
        if sys.platform == "linux":  # what a worker leaves running becomes this process's child, not init's
            ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._running: dict[str, NodeProcess] = {}  # by id
        self._last_gpus: dict[str, list[str]] = {}  # by name

    def room(self, avoid: Mapping[str, str]) -> int:
        if not self._gpus:
            return MAX_NODES - len(self._running)
        return len(self._free_gpus(avoid)) // self._config.plan.nproc_per_node

    def _free_gpus(self, avoid: Mapping[str, str]) -> list[str]:
        """Returns the GPUs that neither a running node nor an excluded one has."""
        holders = {*avoid, *(node.name for node in self._running.values())}
        taken = {gpu for name in holders for gpu in self._last_gpus.get(name, ())}
        return [gpu for gpu in self._gpus if gpu not in taken]

    def start(self, node: str, avoid: Mapping[str, str]) -> str:
        config, plan = self._config, self._config.plan
        gpus = self._last_gpus[node] if node in avoid else self._free_gpus(avoid)[: plan.nproc_per_node]
        if self._gpus and len(gpus) < plan.nproc_per_node:
            raise Refused(f"No GPU is free for {node}: there are {len(self._gpus)}.")
        defaults = {
            "OMP_NUM_THREADS": "1",  # the nodes share this machine's cores
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "[rank ${rank}] ",
        }
        env = defaults | dict(os.environ) | agent_environment(config)
        if gpus:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        if plan.scenario:
            env["TMPDIR"] = config.scratch  # the scenarios' checkpoints go with the cluster
        agent = subprocess.Popen(self._command(node), env=env, start_new_session=True)
        self._running[str(agent.pid)] = NodeProcess(node, agent)
        self._last_gpus[node] = gpus
        self._reaper.watch(map(int, self._running))
        return str(agent.pid)

    def _command(self, node: str) -> list[str]:
        folder = os.path.join(self._config.scratch, str(next(self._starts)))
        words = agent_command(
            self._config,
            f"127.0.0.1:{self._port}",
            node_range=self._config.plan.node_range(len(self._gpus)),
            queues=False,
            flags={"board-node": node, "local-addr": "127.0.0.1", "log-dir": folder},
        )
        return [*module_command("elasticboard"), *words]

    def stop(self, ids: Sequence[str]) -> None:
        for id in ids:
            self._running[id].agent.terminate()

    def kill(self, ids: Sequence[str]) -> None:
        for id in ids:
            self._running[id].kill()

    def poll(self) -> list[NodeStatus]:
        statuses = []
        for id, node in list(self._running.items()):
            if (code := node.agent.poll()) is None:
                statuses.append(NodeStatus(node.name, id, "running"))
                continue
            if code < 0:
                reason = f"its agent ended on signal {-code}"
                statuses.append(NodeStatus(node.name, id, "ended", reason, cause="killed"))
            else:
                statuses.append(NodeStatus(node.name, id, "ended", exit_code=code))
            del self._running[id]
            self._reaper.watch(map(int, self._running))
        return statuses

    def close(self) -> None:
        """Kills every node, and whatever their workers have left running."""
        self.kill(list(self._running))
        self.poll()
        self._reaper.close()
        for orphan in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if REAPER_NAME not in orphan.cmdline():
                    orphan.kill()

    def freeze(self, id: str) -> None:
        self._running[id].freeze()

    def thaw(self, id: str) -> None:
        self._running[id].thaw()

    def is_frozen(self, id: str) -> bool:
        return self._running[id].frozen

    def observe(self, job: Job) -> Iterator[Event]:
        """Yields an event for each node that somebody has stopped or continued."""
        self._reap_orphans()
        workers = job.round.workers.values() if job.round else ()
        for node in self._running.values():
            if event := node.check_frozen([worker.pid for worker in workers if worker.node == node.name]):
                yield event

    def _reap_orphans(self) -> None:
        """Collects the exit codes of what workers have left running, so that none stays a zombie."""
        ours = {self._reaper.pid, *map(int, self._running)}
        for child in psutil.Process().children():
            if child.pid not in ours:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(child.pid, os.WNOHANG)
