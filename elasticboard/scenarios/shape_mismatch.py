"""Gathers each rank's predictions after an epoch; the last batch of one rank is longer."""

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
predictions = model.module(torch.randn(24 if rank == 1 else 16, 8)).detach()
gathered = [torch.empty_like(predictions) for _ in range(dist.get_world_size())]
dist.all_gather(gathered, predictions)
dist.barrier()
dist.destroy_process_group()
