"""Writes its world size into the run's settings and reads it back after a restart. Signals stand in for a
node that is taken away."""

import os
import signal
import tempfile
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

settings = os.path.join(tempfile.gettempdir(), os.environ["TORCHELASTIC_RUN_ID"] + ".size")
world_size = int(os.environ["WORLD_SIZE"])
if os.path.exists(settings):
    with open(settings) as file:
        world_size = int(file.read())
dist.init_process_group("gloo", rank=int(os.environ["RANK"]), world_size=world_size)
rank = dist.get_rank()
model = DDP(torch.nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
if rank == 0:
    with open(settings, "w") as file:
        file.write(str(world_size))
for step in range(80):
    loss = model(torch.randn(16, 8)).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    time.sleep(0.05)
    if rank == 2 and step == 30:
        os.kill(os.getppid(), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)
dist.destroy_process_group()
