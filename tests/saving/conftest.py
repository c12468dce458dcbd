import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from torch.distributed import HashStore

from agent_plugin.membership.records import Records
from agent_plugin.saving.attempt import Attempt
from agent_plugin.saving.ranks import Ranks
from agent_plugin.saving.voting import Voting
from tests.probe.watched import Watched
from tests.real.conftest import site  # noqa: F401
from tests.waiting import wait_for

POLL = 0.005  # seconds


def voters(nodes, dead=()):
    """Returns the `Voting` of each node of a round, on a store in memory."""
    records, names = Records(HashStore(), "round"), [f"node-{rank}" for rank in range(nodes)]
    shared = {
        "records": records,
        "roster": SimpleNamespace(nodes=names),
        "assignment": SimpleNamespace(ids=names),
    }
    return [Voting(SimpleNamespace(rank=rank, **shared), POLL, lambda: dead) for rank in range(nodes)]


class Pair:
    """Two ranks of forking_job.py under a real monitor, with the agent's part left to the test."""

    def __init__(self, watched, server, folder, traits):
        self.monitor, self._pids = watched.monitor, []
        watched.begin_round()
        for rank in range(2):
            env = watched.environment(rank) | {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
            print(
                json.dumps({"folder": str(folder), "env": env, "traits": traits}),
                file=server.stdin,
                flush=True,
            )
            self._pids.append(int(server.stdout.readline()))
            self.monitor.started(rank, self._pids[-1], ())
        self.ranks = Ranks(self.monitor)

    def steps(self):
        return min(worker.pace.tick.step for worker in self.ranks.workers)

    def wait_for_steps(self, steps):
        wait_for(lambda: self.steps() >= steps, f"step {steps}")

    def attempt(self, token="first", timeout=60.0, last=None):
        return Attempt(voters(1)[0], self.ranks, self.monitor, token, timeout, last)

    def kill(self):
        for worker in self.ranks.workers:
            with contextlib.suppress(ProcessLookupError):
                if worker.connection or not worker.probed:
                    os.kill(worker.pid, signal.SIGKILL)
        wait_for(lambda: not any(worker.connection for worker in self.ranks.workers), "the ranks to end")


@pytest.fixture(scope="module")
def forking_server(tmp_path_factory):
    with Watched(tmp_path_factory.mktemp("server"), ranks=2) as watched:
        own = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
        with subprocess.Popen(
            [sys.executable, Path(__file__).with_name("forking_job.py")],
            env=os.environ | own | watched.monitor.environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as server:
            yield watched, server


@pytest.fixture
def start(forking_server, tmp_path):
    """Gives a function that starts a `Pair` with some traits, in the test's folder."""
    pairs = []

    def start(*traits):
        pairs.append(Pair(*forking_server, tmp_path, traits))
        return pairs[-1]

    yield start
    for pair in pairs:
        pair.kill()
