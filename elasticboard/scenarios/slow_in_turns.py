"""Trains a linear model with DDP. After the first epoch, the ranks take turns at fetching the next shard."""

import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP


def batches(steps: int, cached_steps: int) -> Iterator[torch.Tensor]:
    for step in range(steps):
        if step >= cached_steps and step % dist.get_world_size() == dist.get_rank():
            time.sleep(0.15)  # stands for the download
        yield torch.randn(16, 8)


dist.init_process_group("gloo")
model = DDP(torch.nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in batches(steps=120, cached_steps=40):
    loss = model(batch).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    time.sleep(0.1)
dist.destroy_process_group()
