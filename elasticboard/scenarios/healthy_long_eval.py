"""Trains a linear model with DDP and runs a long local evaluation on every rank between the
two epochs."""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP


def evaluate(net: torch.nn.Module, batches: int) -> float:
    total = 0.0
    with torch.no_grad():
        for _ in range(batches):
            total += net(torch.randn(64, 8)).pow(2).mean().item()
            time.sleep(0.1)
    return total / batches


dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(torch.nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for epoch in range(2):
    for step in range(40):
        loss = model(torch.randn(16, 8)).pow(2).mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        if rank == 0:
            print(f"step {step} loss {loss.item():.4f}")
        time.sleep(0.05)
    if epoch == 0:
        print(f"rank {rank} validation loss {evaluate(model.module, 130):.4f}")
dist.destroy_process_group()
