"""Trains a linear model with DDP and keeps past activations for later analysis; a small
guard stands in for the memory limit of the host."""

import os
import signal
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP


def enforce_memory_limit(tensors: list[torch.Tensor], limit: int = 80 * 2**20) -> None:
    if sum(t.nbytes for t in tensors) > limit:
        os.kill(os.getpid(), signal.SIGKILL)


dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(torch.nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
history = []
for step in range(100):
    history.append(torch.ones(2**19 if rank == 2 else 2**8))
    enforce_memory_limit(history)
    loss = model(torch.randn(16, 8)).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    if rank == 0:
        print(f"step {step} loss {loss.item():.4f}")
    time.sleep(0.05)
dist.destroy_process_group()
