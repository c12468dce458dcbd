"""Saves checkpoints and never loads them, so a restart begins again at step 0."""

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
for step in range(60):
    loss = model(torch.randn(16, 8)).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    time.sleep(0.05)
    if rank == 0 and step == 10:
        torch.save(model.module.state_dict(), f"{folder}/model.pt")
    if rank == 1 and step == 20 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        raise OSError("storage temporarily unavailable")
dist.destroy_process_group()
