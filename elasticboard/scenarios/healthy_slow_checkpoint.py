"""Trains a linear model with DDP; between the two epochs the main process writes a
checkpoint to slow storage while the other ranks wait."""

import tempfile
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP


def save(state: dict[str, torch.Tensor], parts: int = 24) -> None:
    with tempfile.TemporaryFile() as f:
        for _ in range(parts):
            torch.save(state, f)
            f.flush()
            time.sleep(0.5)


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
    if rank == 0 and epoch == 0:
        save(model.state_dict())
    dist.barrier()
dist.destroy_process_group()
