"""Warms up a linear model with DDP on all ranks, then continues with an extra averaging of
a statistic inside a group of two ranks."""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(torch.nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
members, group = [1, 2], None
for step in range(80):
    if step == 40 and rank in members:
        group = dist.new_group(members)
    if step == 41:
        monitor = dist.new_group(list(range(dist.get_world_size())))
        dist.barrier(group=monitor)
    loss = model(torch.randn(16, 8)).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    if group is not None:
        dist.all_reduce(loss.detach().clone(), group=group)
    if rank == 0:
        print(f"step {step} loss {loss.item():.4f}")
    time.sleep(0.05)
dist.destroy_process_group()
