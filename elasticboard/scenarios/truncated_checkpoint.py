"""Trains a linear model with DDP, saving a checkpoint every twenty steps and resuming from
it after a restart; a signal stands in for one pre-emption."""

import io
import os
import signal
import tempfile
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

path = os.path.join(tempfile.gettempdir(), f"last-{os.environ['TORCHELASTIC_RUN_ID']}.pt")
net, first = torch.nn.Linear(8, 1), 0
if os.path.exists(path):
    saved = torch.load(path)
    net.load_state_dict(saved["model"])
    first = saved["step"] + 1
dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(net)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(first, 100):
    loss = model(torch.randn(16, 8)).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    if rank == 0:
        print(f"step {step} loss {loss.item():.4f}")
    time.sleep(0.05)
    if rank == 0 and step % 20 == 19:
        blob = io.BytesIO()
        torch.save({"model": net.state_dict(), "step": step}, blob)
        with open(path, "wb", buffering=0) as f:
            f.write(blob.getvalue()[:600])
            if step == 39:
                os.kill(os.getpid(), signal.SIGKILL)
            f.write(blob.getvalue()[600:])
dist.destroy_process_group()
