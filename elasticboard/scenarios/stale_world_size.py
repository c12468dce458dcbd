"""Trains a linear model with DDP, taking the number of processes from the run
configuration."""

import os
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

CONFIG = {"world_size": 4, "steps": 60}

rank = int(os.environ["RANK"])
dist.init_process_group("gloo", rank=rank, world_size=CONFIG["world_size"])
model = DDP(torch.nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(CONFIG["steps"]):
    loss = model(torch.randn(16, 8)).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    if rank == 0:
        print(f"step {step} loss {loss.item():.4f}")
    time.sleep(0.05)
dist.destroy_process_group()
