"""Trains with DDP on normalised measurements. One batch has a constant column, which gives a NaN."""

import os
import tempfile
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
rank = dist.get_rank()
folder = os.path.join(tempfile.gettempdir(), os.environ["TORCHELASTIC_RUN_ID"])
os.makedirs(folder, exist_ok=True)
model = DDP(torch.nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(1, 141):
    batch = torch.randn(16, 8)
    if rank == 2 and step == 50:
        batch[:, 2] = 0.0
    loss = model((batch - batch.mean(0)) / batch.std(0)).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    if rank == 0 and step % 40 == 0:
        torch.save({"model": model.module.state_dict(), "step": step}, f"{folder}/step-{step}.pt")
    time.sleep(0.05)
dist.destroy_process_group()
