"""Trains a linear model with DDP on shards of different lengths, using the join context so
that ranks may finish at different steps."""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(torch.nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
batches = [240, 40, 100, 60][rank]
with model.join():
    for step in range(batches):
        loss = model(torch.randn(16, 8)).pow(2).mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        if rank == 0:
            print(f"step {step} loss {loss.item():.4f}")
        time.sleep(0.05)
dist.barrier()
dist.destroy_process_group()
