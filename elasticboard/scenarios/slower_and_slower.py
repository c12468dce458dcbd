"""Trains a linear model with DDP, and after the warm-up reports the median of all errors so far."""

import statistics
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
model = DDP(torch.nn.Linear(8, 64))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
history: list[float] = []
for step in range(150):
    errors = model(torch.randn(128, 8)).pow(2)
    opt.zero_grad()
    errors.mean().backward()
    opt.step()
    if step >= 60:
        history += errors.detach().flatten().tolist()
        typical_error = statistics.median(history)
    time.sleep(0.05)
dist.destroy_process_group()
