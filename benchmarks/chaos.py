"""Random kills, freezes, scales, restarts, GPU faults and bugs, some during a rendezvous or a save.

    python -m benchmarks.chaos [--faults 100] [--seed 1] [--log FOLDER]

The job must finish, and no healthy node may be excluded. Each node has one GPU of the stand-in for NVML.
A GPU stays broken, also when it passes to another node.
"""

import argparse
import contextlib
import os
import random
import secrets
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from benchmarks import injected
from benchmarks.chaos_audit import Deeds, audit, gpu_of
from benchmarks.nodes import STEPPER, steps
from elasticboard import events as ev
from elasticboard.launcher import Cluster, Plan
from elasticboard.reading.feed import CommandError
from elasticboard.state import Job, excluded_nodes, incidents
from tests.health.nvml import FakeGpus

MARK = "CHAOS_MARK"
MOST_NODES = 4
PATIENCE = 120.0  # seconds for any one recovery
LAST_ROUNDS = 40  # for the bugs and broken GPUs that are left at the end
GPUS = 48
MOST_BROKEN = GPUS - 2 * MOST_NODES  # nodes that are leaving still hold their GPUs
PROCESS_FAULTS = ("kill", "kill worker", "freeze", "scale", "scale", "restart", "restart all")
FAULTS = (*PROCESS_FAULTS, *injected.GPU_FAULTS, "bug", "bug", "restart excluded")
ALL_WELL = (
    "The job finished, no healthy node was excluded, no process leaked, and the log accounts for every fault."
)


class Chaos:
    def __init__(self, cluster: Cluster, seed: int, folder: Path, gpus: FakeGpus) -> None:
        self.cluster = cluster
        self.folder = folder
        self.gpus = gpus
        self.random = random.Random(seed)
        self.frozen: set[str] = set()
        self.deeds = Deeds()
        self.tally: Counter[str] = Counter()

    @property
    def job(self) -> Job:
        return self.cluster.feed.refresh().job

    def until(
        self, condition: Callable[[Job], object], what: str, patience: float = PATIENCE, must: bool = True
    ) -> None:
        deadline = time.monotonic() + patience
        while not condition(self.job):
            if time.monotonic() > deadline or not self.cluster.running:
                if must and not condition(self.job):
                    raise AssertionError(f"gave up waiting for {what}")
                return
            time.sleep(0.02)

    def command(self, verb: ev.Verb, node: str = "", count: int = 0) -> bool:
        try:
            self.deeds.commands.append(self.cluster.feed.run(verb, node, count, origin="python"))
        except CommandError as error:
            if "refused" not in str(error):
                raise
            return False  # the node had gone already, or no round was running
        return True

    def nodes(self, *wanted: str) -> list[str]:
        states = self.job.node_states(time.time())
        return [name for name, state in states.items() if state in wanted and name not in self.frozen]

    def awake(self) -> list[str]:
        return self.nodes("active", "waiting")

    def is_training(self, job: Job) -> bool:
        round = job.round
        return bool(
            round and round.first_step and not round.ending and set(round.members) <= set(self.awake())
        )

    def thaw(self) -> None:
        while self.frozen:
            self.command("thaw", self.frozen.pop())

    def wait_for_a_moment(self) -> str:
        moment = self.random.choice(["training", "training", "save", "rendezvous", "start-up"])
        for name in self.nodes("excluded")[:-2]:  # idle agents would fill the memory
            self.command("drain", name)
        if not self.awake():
            self.thaw()
            self.command("scale", count=2)
            self.until(lambda _: self.awake(), "a node")
        if moment == "rendezvous":  # on the heels of the last fault
            self.until(lambda job: job.round and job.round.ending, "a rendezvous", 1.0, must=False)
        elif moment == "start-up":
            time.sleep(self.random.uniform(0.5, 2.0))
        else:
            self.until(lambda job: self.is_training(job) or not self.awake(), "training")
            if moment == "save":
                self.until(
                    lambda job: job.round and any(not save.ended for save in job.round.saves()),
                    "a save",
                    3.0,
                    must=False,
                )
            if self.random.random() < 0.6:
                self.thaw()
        return moment

    def break_gpu(self, node: str, fault: str) -> bool:
        job, broken = self.job, self.deeds.broken
        gpu = gpu_of(job.nodes[node])
        out = {gpu_of(job.writers[event.writer]) for event in excluded_nodes(job).values()}
        # Two nodes that crash alike look like a bug, and rightly stay.
        second_flaky = fault == "flaky" and any(broken[other][0] == fault for other in broken.keys() - out)
        if gpu in broken or len(broken) >= MOST_BROKEN or second_flaky:
            return False
        broken[gpu] = fault, time.time()
        if fault == "xid":
            self.gpus.fall_off_the_bus(gpu)
        injected.break_gpu(self.folder, gpu, fault)
        return True

    def plant_bug(self) -> str:
        """Plants a bug of one rank, once the last has run its course."""
        self.thaw()
        self.until(lambda _: not injected.pending_bug(self.folder), "the last bug's end", must=False)
        bug, rank = self.random.choice(injected.BUGS), self.random.choice([0, 1, -1])
        injected.plant_bug(self.folder, rank, bug, times=self.random.randint(1, 6))
        return f"bug ({bug})"

    def is_sound(self, job: Job) -> bool:
        """Whether two nodes train, and nothing is left to strike them."""
        if not self.is_training(job) or job.world_size != 2 or injected.pending_bug(self.folder):
            return False
        return not any(gpu_of(job.nodes[name]) in self.deeds.broken for name in job.round.members)

    def recover(self) -> None:
        """Keeps the job at two nodes until the last bug is gone and the last broken GPU is excluded."""
        self.thaw()
        for _ in range(LAST_ROUNDS):
            number = self.job.round_number
            self.command("scale", count=2)
            self.until(
                lambda job, number=number: self.is_sound(job) or job.round_number > number,
                "the last recovery",
            )
            if self.is_sound(self.job):
                return
        raise AssertionError(f"the job has not recovered in {LAST_ROUNDS} rounds")

    def strike(self, kinds: Sequence[str]) -> str | None:
        """Injects one fault and returns its name, or None if the one chosen is not possible now."""
        fault = self.random.choice(kinds)
        node = self.random.choice(self.awake() or ["node-0"])
        if fault in injected.GPU_FAULTS:
            return fault if self.break_gpu(node, fault) else None
        if fault == "bug":
            return self.plant_bug()
        if fault == "restart excluded":
            return fault if any(self.command("restart", name) for name in self.nodes("excluded")) else None
        if fault == "scale":
            self.thaw()
            return fault if self.command("scale", count=self.random.randint(1, MOST_NODES)) else None
        if fault == "kill worker":
            round = self.job.round
            alive = (
                [w for w in round.workers.values() if w.node == node and w.rank not in round.exits]
                if round and not round.ending
                else []
            )
            with contextlib.suppress(ProcessLookupError, IndexError):
                os.kill(alive[0].pid, signal.SIGKILL)
                self.deeds.killed_workers.append(alive[0])
                return fault
            return None
        if not self.command(fault.split()[0], "" if fault == "restart all" else node):
            return None
        if fault == "freeze":
            self.frozen.add(node)
        return fault


def _survivors(mark: str) -> list[str]:
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(MARK) == mark:
                found.append(" ".join(process.cmdline())[:120])
    return found


def run(
    faults: int,
    seed: int,
    folder: Path,
    log: str | None = None,
    say: Callable[[str], None] = print,
    kinds: Sequence[str] = FAULTS,
) -> list[str]:
    """The problems found; none if all is well."""
    mark = secrets.token_hex(8)
    gpus = FakeGpus(folder / "gpus", count=GPUS)
    plan = Plan(
        script=STEPPER,
        args=(str(folder), "0.3"),
        nodes=3,
        max_nodes=MOST_NODES,
        max_restarts=100 * faults,  # the audit accounts for each
        rdzv_conf="keep_alive_interval=1,keep_alive_max_attempt=5",
        env={MARK: mark, "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(GPUS))), **gpus.env},
    )
    with Cluster(plan, log or folder / "log", quiet=True) as cluster:
        chaos = Chaos(cluster, seed, folder, gpus)
        chaos.until(chaos.is_training, "the first step")
        moments: Counter[str] = Counter()
        while chaos.tally.total() < faults:
            moment = chaos.wait_for_a_moment()
            if fault := chaos.strike(kinds):
                chaos.tally[fault] += 1
                moments[moment] += 1
                say(f"{chaos.tally.total():>3} {fault} during {moment}")
        chaos.recover()
        (folder / "stop").touch()
        problems = [] if cluster.wait(PATIENCE) == 0 else ["the job did not succeed"]
        job = chaos.job
    deadline = time.monotonic() + 10
    while (leaked := _survivors(mark)) and time.monotonic() < deadline:
        time.sleep(0.1)
    downtimes = [incident.downtime for incident in incidents(job) if incident.downtime]
    say(f"faults: {dict(chaos.tally)}\nmoments: {dict(moments)}")
    say(
        f"{job.round_number} rounds, {job.restarts} restarts spent, step {steps(folder)[-1].number}, "
        f"longest downtime {max(downtimes, default=0):.0f} s"
    )
    hits = injected.hits(folder)
    grounds = Counter(event.grounds for event in excluded_nodes(job).values())
    say(f"{len(chaos.deeds.broken)} GPUs broken; nodes excluded: {dict(grounds)}")
    say(f"workers struck: {dict(Counter(hit.fault for hit in hits))}")
    return problems + audit(job, chaos.deeds, hits) + [f"leaked: {name}" for name in leaked]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--log", help="keep the log here")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        problems = run(args.faults, args.seed, Path(folder), args.log, lambda text: print(text, flush=True))
    print("\n".join(problems) or ALL_WELL)
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
