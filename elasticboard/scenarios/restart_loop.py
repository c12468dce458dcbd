"""Trains with DDP on records of which one is malformed, so every restart fails in the same place."""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(torch.nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
records = ["1.0"] * 240
records[61] = "n/a"
for record in records[rank :: dist.get_world_size()]:
    scale = float(record)
    loss = model(scale * torch.randn(16, 8)).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    time.sleep(0.05)
dist.destroy_process_group()
