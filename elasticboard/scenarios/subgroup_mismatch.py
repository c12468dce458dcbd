"""Trains two independent teams of ranks; in one of them, the leader alone shares a threshold."""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
rank = dist.get_rank()
teams = [dist.new_group([0, 1]), dist.new_group([2, 3])]
team = teams[rank // 2]
model = DDP(torch.nn.Linear(8, 1), process_group=team)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(60):
    loss = model(torch.randn(16, 8)).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    time.sleep(0.05)
    if step == 30 and rank == 3:
        dist.broadcast(torch.zeros(1), src=2, group=team)
dist.barrier()
dist.destroy_process_group()
