"""Trains a linear model with DDP; the main process tracks the validation score and ends the
run when it has stopped improving."""

import sys
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(torch.nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
scores = iter([0.9, 0.7, 0.71, 0.72, 0.73, 0.74])
best, stale = float("inf"), 0
for step in range(60):
    loss = model(torch.randn(16, 8)).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    if rank == 0:
        print(f"step {step} loss {loss.item():.4f}")
    time.sleep(0.05)
    if rank == 0 and step % 10 == 9:
        score = next(scores)
        best, stale = (score, 0) if score < best else (best, stale + 1)
        if stale == 2:
            sys.exit(0)
dist.destroy_process_group()
