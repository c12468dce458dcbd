"""Trains with DDP; after the other ranks are done, the last one fails to export the model."""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(torch.nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(30):
    loss = model(torch.randn(16, 8)).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    time.sleep(0.05)
last = rank == dist.get_world_size() - 1
dist.destroy_process_group()
if last:
    time.sleep(3)
    raise PermissionError("the model registry refused the upload")
