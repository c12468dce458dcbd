"""Trains a linear model with DDP for three epochs and reports the mean training loss at the
end of each epoch."""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP


def mean_over_ranks(value: float) -> float:
    total = torch.tensor([value])
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(torch.nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for epoch in range(3):
    running = 0.0
    for step in range(40):
        loss = model(torch.randn(16, 8)).pow(2).mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        running += loss.item()
        if rank == 0:
            print(f"step {step} loss {loss.item():.4f}")
        time.sleep(0.05)
    if rank == 0:
        print(f"epoch {epoch} mean loss {mean_over_ranks(running / 40):.4f}")
    dist.barrier()
dist.destroy_process_group()
