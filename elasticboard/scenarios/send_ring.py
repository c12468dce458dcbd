"""Trains a linear model with DDP and passes a replay buffer to the next rank in a ring
after each epoch."""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
rank = dist.get_rank()
world = dist.get_world_size()
model = DDP(torch.nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
replay = torch.randn(32, 8)
for epoch in range(3):
    for step in range(40):
        loss = model(torch.randn(16, 8)).pow(2).mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        if rank == 0:
            print(f"step {step} loss {loss.item():.4f}")
        time.sleep(0.05)
    incoming = torch.empty_like(replay)
    dist.send(replay, dst=(rank + 1) % world)
    dist.recv(incoming, src=(rank - 1) % world)
    replay = incoming
dist.destroy_process_group()
