"""Trains with DDP and checkpoints; signals stand in for rank 0's node, which freezes with its connections
open."""

import os
import signal
import tempfile
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

path = os.path.join(tempfile.gettempdir(), os.environ["TORCHELASTIC_RUN_ID"] + ".pt")
net, first = torch.nn.Linear(8, 1), 0
if os.path.exists(path):
    saved = torch.load(path)
    net.load_state_dict(saved["model"])
    first = saved["step"] + 1
dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(net)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(first, 120):
    loss = model(torch.randn(16, 8)).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    time.sleep(0.05)
    if rank == 0 and step % 20 == 19:
        torch.save({"model": net.state_dict(), "step": step}, path + ".part")
        os.replace(path + ".part", path)
    if rank == 0 and step == 50 and first == 0:
        os.kill(os.getppid(), signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
dist.destroy_process_group()
