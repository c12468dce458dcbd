"""Trains with DDP at a set pace, and has a known loss of time, or something that only resembles one.

`slowdowns.py` runs it. The steps sleep, so that their times are known whatever the machine.
"""

import argparse
import gc
import json
import random
import statistics
import time
from collections.abc import Iterator
from itertools import pairwise

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, IterableDataset

parser = argparse.ArgumentParser()
parser.add_argument("trouble")
parser.add_argument("--step", type=float, default=0.1, help="seconds")
parser.add_argument("--loss", type=float, default=0.1, help="the share of a step that is added")
parser.add_argument("--who", default="all", help="a rank, `all` or `turns`")
parser.add_argument("--after", type=float, default=6.0, help="seconds of healthy steps")
parser.add_argument("--seconds", type=float, default=45.0, help="of healthy steps, that the job would take")
parser.add_argument("--loader", action="store_true", help="a DataLoader gives the batches, not a generator")
args = parser.parse_args()
dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
onset, step, extra = round(args.after / args.step), 0, args.loss * args.step
chance = random.Random(rank)


def strikes(trouble: str) -> bool:
    chosen = args.who in ("all", str(rank)) or (args.who == "turns" and step % world_size == rank)
    return args.trouble == trouble and step >= onset and chosen


class Batches(IterableDataset[torch.Tensor]):
    def __iter__(self) -> Iterator[torch.Tensor]:
        while True:
            time.sleep(0.05 * args.step)
            if strikes("data"):
                time.sleep(extra)  # slow data
            length = chance.randint(25, 175) if args.trouble == "lengths" else 100
            yield torch.randn(150 if strikes("curriculum") else length, 8)


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        time.sleep(0.3 * args.step * len(batch) / 100)
        if strikes("forward"):
            time.sleep(extra)  # slow forward
        output: torch.Tensor = self.layer(batch)
        if output.requires_grad:
            output.register_hook(lambda _: time.sleep(0.5 * args.step * len(batch) / 100))  # type: ignore[no-untyped-call]
        return output


def litter() -> list[list[object]]:
    """Returns so many objects that a collection takes `extra` seconds."""
    gc.collect()
    gc.freeze()
    objects: list[list[object]] = [[] for _ in range(200_000)]
    gc.collect()
    began = time.thread_time()
    gc.collect()
    return [[] for _ in range(round(len(objects) * extra / (time.thread_time() - began)))]


def unsorted() -> list[float]:
    """Returns so many numbers that sorting them takes about `extra` seconds, with the GIL held throughout."""
    trial = [chance.random() for _ in range(200_000)]
    began = time.thread_time()
    sorted(trial)
    return [chance.random() for _ in range(round(len(trial) * extra / (time.thread_time() - began)))]


model = DDP(Model())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
kept = litter() if args.trouble == "gc" else []
numbers = unsorted() if args.trouble == "sorting" else []
batches = iter(DataLoader(Batches(), batch_size=None) if args.loader else Batches())
starts: list[float] = []
for step in range(round(args.seconds / args.step)):
    starts.append(time.monotonic())
    if step == onset > 0:  # a step takes some milliseconds more than it sleeps
        extra = args.loss * statistics.median(later - earlier for earlier, later in pairwise(starts))
    if step == onset and rank == 0:
        print(json.dumps({"onset": time.time()}), flush=True)
    loss = model(next(batches)).pow(2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    time.sleep(0.15 * args.step)
    if strikes("logging"):
        until = time.thread_time() + extra
        any(time.thread_time() > until for _ in iter(int, 1))  # slow logging
    if strikes("sorting"):
        sorted(numbers)  # slow sorting
    if strikes("growing"):
        time.sleep(extra * (step - onset) * args.step / 5)  # slow growing
    if strikes("gc"):
        gc.collect()  # slow gc
    if strikes("warm-up") and step * args.step < args.after + 3:
        time.sleep(args.step)
    if strikes("pauses") and step % round(3 / args.step) == 0:
        model.eval()
        with torch.no_grad():
            for _ in range(round(3 / args.step)):
                model.module(next(batches))
        model.train()
        if rank == 0:
            torch.save([model.state_dict(), torch.zeros(10_000_000)], "checkpoint.pt")
dist.destroy_process_group()
