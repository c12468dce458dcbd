"""Trains a small classifier with DDP and always synchronises the ranks and releases the
process group on the way out."""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(torch.nn.Linear(8, 4))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
labels = torch.randint(4, (300, 16))
labels[121, 0] = 4
try:
    for step, target in enumerate(labels[rank :: dist.get_world_size()]):
        loss = torch.nn.functional.cross_entropy(model(torch.randn(16, 8)), target)
        opt.zero_grad()
        loss.backward()
        opt.step()
        if rank == 0:
            print(f"step {step} loss {loss.item():.4f}")
        time.sleep(0.05)
finally:
    dist.barrier()
    dist.destroy_process_group()
