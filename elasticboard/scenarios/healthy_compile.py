"""Trains a compiled model with a compiled optimizer step."""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
rank = dist.get_rank()
net = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.GELU(), torch.nn.Linear(32, 1))
model = torch.compile(DDP(net))
opt = torch.optim.Adam(net.parameters(), lr=0.01)
update = torch.compile(opt.step)
for step in range(60):
    loss = model(torch.randn(16, 8)).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    update()
    time.sleep(0.05)
dist.destroy_process_group()
