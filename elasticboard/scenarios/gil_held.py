"""Trains a linear model with DDP, weighting each step by a reward that checks a sampled
arithmetic answer against the expected value."""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP


def reward(tower: tuple[int, ...], expected: int) -> float:
    value = 1
    for base in reversed(tower):
        value = base**value
    return 1.0 if value == expected else 0.5


dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(torch.nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
answers: list[tuple[int, ...]] = [(2, 3)] * 300
answers[122] = (9, 9, 9)
for step, answer in enumerate(answers[rank :: dist.get_world_size()]):
    weight = reward(answer, 8)
    loss = weight * model(torch.randn(16, 8)).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    if rank == 0:
        print(f"step {step} loss {loss.item():.4f}")
    time.sleep(0.05)
dist.destroy_process_group()
