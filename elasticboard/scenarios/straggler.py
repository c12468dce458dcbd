"""Trains a linear model with DDP on batches that come from a local cache when possible and
from remote storage otherwise."""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP


def fetch(step: int, cached_steps: int) -> torch.Tensor:
    if step >= cached_steps:
        time.sleep(0.5)
    return torch.randn(16, 8)


dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(torch.nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
cached_steps = [70, 70, 40, 70][rank]
for step in range(70):
    batch = fetch(step, cached_steps)
    loss = model(batch).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    if rank == 0:
        print(f"step {step} loss {loss.item():.4f}")
    time.sleep(0.05)
dist.destroy_process_group()
