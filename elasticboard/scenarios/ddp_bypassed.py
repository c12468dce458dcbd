"""Trains a linear model with DDP in two phases, a squared-error warm-up followed by fine-
tuning with an absolute error, and prints a checksum of the weights."""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(torch.nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(120):
    batch = torch.randn(16, 8)
    if step < 40:
        loss = model(batch).pow(2).mean()
    else:
        loss = (model.module(batch) - 1).abs().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    if rank == 0:
        print(f"step {step} loss {loss.item():.4f}")
    time.sleep(0.05)
    if step in (39, 119):
        print(f"rank {rank} checksum {model.module.weight.sum().item():.6f}")
dist.destroy_process_group()
