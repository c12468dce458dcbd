"""What reading a node's health costs, and how soon a GPU's fault is a verdict. The GPUs are a stand-in."""

import argparse
import contextlib
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from agent_plugin.health.faults import ProvenFaults
from agent_plugin.health.mapping import RankDevices
from agent_plugin.health.watch import HealthWatch
from agent_plugin.monitor.pulses import HEALTH_KEPT_EVERY
from benchmarks.nodes import ELASTICBOARD, Node
from benchmarks.overhead import private
from elasticboard import events as ev
from elasticboard.events.codec import encode
from elasticboard.reading.feed import Feed
from tests.health.machine import FakeMachine
from tests.health.nvml import FakeGpus
from tests.waiting import wait_for

GPUS = 8
PORTS = 8
FAULTS: dict[str, Callable[[FakeGpus], None]] = {
    "xid": lambda gpus: gpus.fall_off_the_bus(0),
    "ecc": lambda gpus: gpus.set(0, ecc_uncorrected=1),
}
SCRIPT = """
import time, torch
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
print("training", flush=True)
while True:
    optimizer.step()
    time.sleep(0.05)
"""


def _cpu_seconds(pid: int) -> float:
    """Returns the time that the scheduler has given to a process's threads."""
    return (
        sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9
    )


def cost(folder: Path, seconds: float) -> None:
    """A node of 8 GPUs and 8 ports, with this machine's own /proc, cgroups and /dev/shm."""
    machine = FakeMachine(folder / "root", real_host=True)
    for number in range(PORTS):
        machine.port(f"mlx5_{number}")
    os.environ.update(FakeGpus(folder / "gpus", GPUS).env | machine.env)
    ranks = [RankDevices(rank, rank, None) for rank in range(GPUS)]
    watch = HealthWatch(
        [].append, time.monotonic, lambda: ranks, ProvenFaults(), lambda _: contextlib.nullcontext()
    )
    watch.note_checkpoint(ev.CheckpointBegan(0, 0, "save", "torch.save", f"{folder}/model.pt"))
    time.sleep(3)
    assert (
        watch.driver and watch.health and (len(watch.health.gpus), len(watch.health.ports)) == (GPUS, PORTS)
    )
    pids = os.getpid(), watch.driver.pid
    before = list(map(_cpu_seconds, pids))
    time.sleep(seconds)
    agent, sampler = ((_cpu_seconds(pid) - used) / seconds for pid, used in zip(pids, before, strict=True))
    print(
        f"{agent + sampler:.2%} of a core: {agent:.2%} in the agent, and {sampler:.2%} in the sampler, "
        f"which holds {private(psutil.Process(pids[1])):.0f} MB"
    )
    pulse = ev.Pulse(health=watch.health)
    size = len(encode(pulse)) - len(encode(ev.Pulse()))
    print(
        f"A reading takes {size:,} bytes, or {size * 86_400 / HEALTH_KEPT_EVERY / 1e6:.1f} MB a node and day"
    )
    watch.close()


def verdict(folder: Path, trials: int) -> None:
    """From an Xid, or a rise of the ECC counter, to the verdict: in the log, and on the job's stderr."""
    for name, inject in FAULTS.items():
        times = [_trial(folder / f"{name}-{number}", inject) for number in range(trials)]
        for where, seconds in zip(("diagnosed", "printed"), zip(*times, strict=True), strict=True):
            print(f"{name}: {where} after {statistics.median(seconds):.2f} s, at worst {max(seconds):.2f} s")


def _trial(folder: Path, inject: Callable[[FakeGpus], None]) -> tuple[float, float]:
    """One node of one rank, which has to stay and trains on, so that nothing but the fault draws a look."""
    gpus, log = FakeGpus(folder, count=1), folder / "log"
    (folder / "train.py").write_text(SCRIPT)
    command = [*ELASTICBOARD, "--standalone", f"--board-log={log}", str(folder / "train.py")]
    node = Node(command, folder / "output", env=gpus.env)
    try:
        wait_for(lambda: "training" in node.output, "the job's start")
        feed = Feed.open(log)
        time.sleep(2 + random.random())
        inject(gpus)
        began = time.monotonic()
        wait_for(lambda: any(item.kind == "hardware_fault" for item in feed.refresh().findings), "a verdict")
        diagnosed = time.monotonic() - began
        wait_for(lambda: "ERROR GPU 0" in node.output, "the printed verdict")
        return diagnosed, time.monotonic() - began
    finally:
        node.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["cost", "verdict"])
    parser.add_argument("--trials", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=60)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.what == "cost":
            cost(Path(folder), args.seconds)
        else:
            verdict(Path(folder), args.trials)


if __name__ == "__main__":
    main()
