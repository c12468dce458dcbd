"""Trains with DDP; every rank saves the weights under the same name."""

import os
import tempfile
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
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
    if step % 20 == 19:
        torch.save(model.module.state_dict(), f"{folder}/model.pt")
dist.destroy_process_group()
