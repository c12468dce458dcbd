"""Fine-tunes the head first and then the backbone too, whose gradients DDP does not average."""

import time
from collections import OrderedDict

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
net = torch.nn.Sequential(OrderedDict(backbone=torch.nn.Linear(8, 16), head=torch.nn.Linear(16, 1)))
net[0].requires_grad_(False)
model = DDP(net)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(160):
    if step == 40:
        net[0].requires_grad_(True)
    batch = torch.randn(16, 8)
    loss = (model(batch) - batch[:, :1].sin()).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    time.sleep(0.05)
dist.destroy_process_group()
