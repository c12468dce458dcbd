"""Trains a linear model with DDP and checks that every input batch is within the expected
range."""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(torch.nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
table = torch.randn(300, 16, 8)
table[121] *= 1000
for step, batch in enumerate(table[rank :: dist.get_world_size()]):
    if batch.abs().max() > 100:
        breakpoint()
    loss = model(batch).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    if rank == 0:
        print(f"step {step} loss {loss.item():.4f}")
    time.sleep(0.05)
dist.destroy_process_group()
