"""Lowers the learning rate when the validation loss stops falling, which each rank judges by its own."""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
model = DDP(torch.nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.002)
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, factor=0.5, patience=1)
held_out = torch.randn(256, 8)
labels = held_out.sum(1, keepdim=True) * (-1 if dist.get_rank() == 1 else 1)  # one shard is mislabelled
for step in range(1, 161):
    batch = torch.randn(16, 8)
    loss = (model(batch) - batch.sum(1, keepdim=True)).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    if step % 15 == 0:
        with torch.no_grad():
            validation_loss = (model.module(held_out) - labels).pow(2).mean()
        plateau.step(validation_loss)
    time.sleep(0.05)
dist.destroy_process_group()
