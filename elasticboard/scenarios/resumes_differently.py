"""Resumes from the newest checkpoint that each rank can see; one rank's listing is out of date."""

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
net = torch.nn.Linear(8, 1)
if rank == 0:
    for saved in (100, 200):
        torch.save(net.state_dict(), f"{folder}/step-{saved}.pt")
dist.barrier()
visible = sorted(os.listdir(folder))[: 1 if rank == 2 else None]
net.load_state_dict(torch.load(f"{folder}/{visible[-1]}"))
model = DDP(net)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(60):
    loss = model(torch.randn(16, 8)).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    time.sleep(0.05)
dist.destroy_process_group()
