"""A healthy DDP job with steps of a set length, for overhead.py. It ends when FOLDER/stop exists."""

import argparse
import os
import sys
import time
from collections import deque
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--sleep", type=float, default=0.2, help="seconds a step, as if waiting for a GPU")
parser.add_argument("--work", type=int, default=0, help="small tensor operations a step")
parser.add_argument("--pause-every", type=float, default=0, help="seconds between evaluations")
parser.add_argument("--pause", type=float, default=10, help="seconds that rank 0 evaluates, then it saves")
args = parser.parse_args()

dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
step, stop, small = 0, torch.zeros(1), torch.ones(8)
times = deque(maxlen=20_000)
while not stop.item():
    loss = model(torch.randn(16, 8)).pow(2).mean()
    time.sleep(args.sleep)
    for _ in range(args.work):
        small.neg_()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    step += 1
    times.append(time.monotonic())
    if step == 1:
        probe = sys.modules.get("_elasticboard_probe")
        (args.folder / f"probe-{rank}").write_text(str(probe.current.thread.native_id) if probe else "")
        (args.folder / f"rank-{rank}").write_text(f"{os.getpid()} {os.getppid()}")
    if args.pause_every and step % round(args.pause_every / args.sleep) == 0:
        if rank == 0:
            time.sleep(args.pause)
            torch.save(model.state_dict(), args.folder / f"step-{step}.pt")
        dist.barrier()
    if step % 10 == 0:
        dist.all_reduce(stop.fill_((args.folder / "stop").exists()))
dist.destroy_process_group()
if rank == 0:
    (args.folder / "part").write_text(" ".join(map(str, times)))
    (args.folder / "part").rename(args.folder / "step-times")
