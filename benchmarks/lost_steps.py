"""Steps that are lost when a job with `eb.on_save` is killed, scaled, drained and preempted at random.

    python -m benchmarks.lost_steps [--incidents N] [--nodes N] [--seed S] [SIZE ...]

The job is resumable.py. With SIZE `constant` it keeps its number of nodes, and its final weights are compared
with those of an undisturbed run. With `elastic` it is scaled too. Steps are counted by the script itself.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path

import elasticboard as eb
from benchmarks.nodes import TORCHRUN, Node
from elasticboard.events import JustInTimeSave
from elasticboard.reading.feed import Feed
from elasticboard.state import RUNNING, just_in_time_saves

SCRIPT = str(Path(__file__).with_name("resumable.py"))
SIZES = ("constant", "elastic")
# "preempt" is SIGTERM to an agent and its worker at once, as from Slurm. "preempt all" leads to a new job.
INCIDENTS = ("kill a worker", "kill a node", "drain", "preempt", "preempt all", "restart")
PAUSE = 0.03  # seconds for each of a step's two batches
STEPS_AN_INCIDENT = 250  # more than are made between two incidents
SETTLED_AFTER = 3  # steps of a round
GIVE_UP = 240.0  # seconds


@dataclass(frozen=True)
class Outcome:
    saves: list[JustInTimeSave]
    lost: list[int]  # steps, at each restart


def lost_steps(folder: Path) -> list[int]:
    """Returns, for each restart, how many steps that some rank had finished were made again."""
    lines = [line.split() for line in (folder / "steps").read_text().splitlines()]
    rounds = [[int(step) for _, step in own] for _, own in groupby(lines, lambda line: line[0])]
    return [max(before) - min(after) + 1 for before, after in pairwise(rounds)]


def undisturbed(folder: Path, steps: int, ranks: int) -> None:
    """Runs the job under torchrun, where `eb.on_save` does nothing."""
    folder.mkdir()
    node = Node(
        [*TORCHRUN, "--standalone", f"--nproc-per-node={ranks}", SCRIPT, folder, steps], folder / "out"
    )
    if node.agent.wait():
        raise RuntimeError(node.output)


def differences(first: Path, second: Path) -> list[str]:
    """Returns the names of the tensors that two finished runs do not have bit for bit the same."""
    import torch

    one, other = (torch.load(folder / "final.pt") for folder in (first, second))
    return [name for name in one if not one[name].equal(other[name])]


class DisturbedJob:
    """Runs resumable.py on one-worker nodes, and makes incidents happen to it."""

    def __init__(self, folder: Path, steps: int, nodes: int, elastic: bool) -> None:
        folder.mkdir()
        self._folder, self._steps, self._elastic = folder, steps, elastic
        self._size = self._most = nodes
        self._saves: list[JustInTimeSave] = []
        self._launch()

    def _launch(self) -> None:
        self._cluster = eb.LocalCluster(
            SCRIPT,
            self._size,
            args=[self._folder, self._steps, PAUSE],
            min_nodes=1 if self._elastic else self._size,
            max_nodes=self._most,
            max_restarts=1000,
            log=self._folder / "log",
            quiet=True,
        )
        self._feed = Feed.open(self._folder / "log", self._cluster.job.id)
        self._round = 0

    def _end_job(self) -> None:
        self._cluster.wait(timeout=GIVE_UP, progress=False)
        self._saves += just_in_time_saves(self._feed.refresh().job)
        self._cluster.close()

    def _trains(self) -> bool:
        """Whether a new round of the wanted size trains. Starts the nodes that are missing."""
        moment = self._feed.refresh()
        round, running = moment.job.round, moment.job.node_states(moment.now).values()
        if self._round and sum(state in RUNNING for state in running) < self._size:
            self._cluster.scale(self._size)
        is_new = round and round.number > self._round and not round.ending
        return bool(is_new and round.world_size == self._size and round.steps >= SETTLED_AFTER)

    def settle(self) -> None:
        self._cluster.wait(self._trains, timeout=GIVE_UP, progress=False)
        self._round = self._feed.refresh().job.round_number

    def disturb(self, incident: str, rank: int) -> None:
        job = self._feed.refresh().job
        worker = job.round.workers[rank % self._size]
        match incident:
            case "kill a worker":
                os.kill(worker.pid, signal.SIGKILL)
            case "kill a node":
                self._cluster.kill(worker.node)
            case "drain":
                self._cluster.drain(worker.node)
            case "restart":
                self._cluster.restart()
            case "scale":
                self._size += -1 if self._size == self._most else 1
                self._cluster.scale(self._size)
            case "preempt" | "preempt all":
                hit = [worker] if incident == "preempt" else list(job.round.workers.values())
                for each in hit:
                    os.kill(each.pid, signal.SIGTERM)
                    os.kill(job.nodes[each.node].started.pid, signal.SIGTERM)
                if len(hit) == self._size:
                    self._end_job()
                    self._launch()

    def run(self, incidents: Sequence[tuple[str, int]], chance: random.Random) -> Outcome:
        """Goes through these incidents, each with the rank that it hits, and lets the job finish."""
        try:
            for incident, rank in incidents:
                self.settle()
                time.sleep(chance.uniform(0, 4 * PAUSE))  # any moment of a step
                self.disturb(incident, rank)
            self.settle()
            (self._folder / "hurry").touch()
            self._end_job()
        finally:
            self._cluster.close()
        return Outcome(self._saves, lost_steps(self._folder))


def trial(folder: Path, size: str, count: int, nodes: int, seed: int) -> bool:
    """Prints what a disturbed run has lost, and returns whether that is within the promise."""
    chance, steps = random.Random(seed), STEPS_AN_INCIDENT * (count + 1)
    kinds = [*INCIDENTS, *(["scale"] * 3 if size == "elastic" else [])] * count
    order = chance.sample(kinds[: max(count, len(kinds) // count)], count)  # each kind about as often
    incidents = [(kind, chance.randrange(nodes)) for kind in order]
    print(f"{size}: {', '.join(f'{kind} ({rank})' for kind, rank in incidents)}", flush=True)
    outcome = DisturbedJob(folder / size, steps, nodes, size == "elastic").run(incidents, chance)
    for save in outcome.saves:
        print(f"  {save.describe()}")
    print(f"  Steps lost at each of {len(outcome.lost)} restarts: {outcome.lost}")
    unequal = []
    if size == "constant":
        undisturbed(folder / "undisturbed", steps, nodes)
        unequal = differences(folder / size, folder / "undisturbed")
        print(f"  Tensors that differ from an undisturbed run's: {', '.join(unequal) or 'none'}")
    return all(0 <= lost <= 1 for lost in outcome.lost) and not unequal


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", metavar="SIZE", default=SIZES)
    parser.add_argument("--incidents", type=int, default=12)
    parser.add_argument("--nodes", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if unknown := set(args.sizes) - set(SIZES):
        parser.error(f"{min(unknown)} is not one of {', '.join(SIZES)}")
    if args.nodes < 2 or args.incidents < 1:
        parser.error("it takes at least 2 nodes and 1 incident")
    with tempfile.TemporaryDirectory() as scratch:
        kept = [trial(Path(scratch), size, args.incidents, args.nodes, args.seed) for size in args.sizes]
    sys.exit(0 if all(kept) else 1)


if __name__ == "__main__":
    main()
