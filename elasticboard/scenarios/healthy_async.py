"""Trains with DDP while a reduction of statistics stays pending in another group for seconds."""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(torch.nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
statistics, total, pending = dist.new_group(), torch.ones(1), []
for step in range(40):
    if step == (10 if rank == 0 else 30):
        pending.append(dist.all_reduce(total, group=statistics, async_op=True))
    if step == 20:
        time.sleep(4)
    loss = model(torch.randn(16, 8)).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    time.sleep(0.05)
pending[0].wait()
dist.destroy_process_group()
