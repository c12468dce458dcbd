"""Trains with DDP and gradient accumulation; rank 0 evaluates alone after every epoch."""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(torch.nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for epoch in range(3):
    for step in range(10):
        with model.no_sync():
            for _ in range(3):
                model(torch.randn(16, 8)).pow(2).mean().backward()
                time.sleep(0.03)
        model(torch.randn(16, 8)).pow(2).mean().backward()
        opt.step()
        opt.zero_grad()
    if rank == 0:
        time.sleep(3.5)
    dist.barrier()
dist.destroy_process_group()
