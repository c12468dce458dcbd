"""Saves the DDP wrapper's state and loads it into the bare model. `strict=False` hides the wrong keys."""

import os
import tempfile
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
rank = dist.get_rank()
path = os.path.join(tempfile.gettempdir(), os.environ["TORCHELASTIC_RUN_ID"] + ".pt")
net, first = torch.nn.Linear(8, 1), 0
if os.path.exists(path):
    saved = torch.load(path)
    net.load_state_dict(saved["model"], strict=False)
    first = saved["step"]
model = DDP(net)
opt = torch.optim.SGD(model.parameters(), lr=0.02)
for step in range(first + 1, 121):
    batch = torch.randn(16, 8)
    loss = (model(batch) - batch.sum(1, keepdim=True)).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    time.sleep(0.05)
    if rank == 0 and step == 60:
        torch.save({"model": model.state_dict(), "step": step}, path)
    if rank == 1 and step == 70 and not first:
        raise OSError("storage temporarily unavailable")
dist.destroy_process_group()
