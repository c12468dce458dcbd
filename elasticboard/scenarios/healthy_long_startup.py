"""Builds a dataset index on every rank, joins the process group, prepares the model and
then trains it with DDP."""

import os
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP


def build_index(files: int) -> None:
    for _ in range(files):
        time.sleep(0.5)


build_index(16 + 4 * int(os.environ["RANK"]))
dist.init_process_group("gloo")
rank = dist.get_rank()
build_index(12)
model = DDP(torch.nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(40):
    loss = model(torch.randn(16, 8)).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    if rank == 0:
        print(f"step {step} loss {loss.item():.4f}")
    time.sleep(0.05)
dist.destroy_process_group()
