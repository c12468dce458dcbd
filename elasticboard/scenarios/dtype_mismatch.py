"""Trains a linear model with DDP and sums the number of correct validation answers and the
number of questions over the ranks after each epoch."""

import time

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(torch.nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
answers = [[1.0, 0.0], [1.0, np.float64(1.0)], [0.0, 1.0], [1.0, 1.0]][rank]
for epoch in range(2):
    for step in range(40):
        loss = model(torch.randn(16, 8)).pow(2).mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        if rank == 0:
            print(f"step {step} loss {loss.item():.4f}")
        time.sleep(0.05)
    totals = torch.tensor([sum(answers), len(answers)])
    dist.all_reduce(totals)
    print(f"rank {rank} accuracy {(totals[0] / totals[1]).item():.3f}")
dist.destroy_process_group()
