"""Averages a statistic in two overlapping groups; after a while the last rank takes them in the other
order."""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(torch.nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
everyone, tail = dist.new_group([0, 1, 2, 3]), dist.new_group([1, 2, 3])
for step in range(80):
    loss = model(torch.randn(16, 8)).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    time.sleep(0.05)
    order = [everyone, tail] if rank else [everyone]
    if step >= 30 and rank == 3:
        order.reverse()
    for group in order:
        dist.all_reduce(loss.detach(), group=group)
dist.destroy_process_group()
