"""Trains a linear model with DDP; after each epoch the main process writes the weights to
slow shared storage and every rank reloads them."""

import io
import os
import tempfile
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(torch.nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
path = os.path.join(tempfile.gettempdir(), f"weights-{os.environ['TORCHELASTIC_RUN_ID']}.pt")
for epoch in range(2):
    for step in range(40):
        loss = model(torch.randn(16, 8)).pow(2).mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        if rank == 0:
            print(f"step {step} loss {loss.item():.4f}")
        time.sleep(0.05)
    if rank == 0:
        blob = io.BytesIO()
        torch.save(model.module.state_dict(), blob)
        with open(path, "wb", buffering=0) as f:
            for start in range(0, blob.tell(), 128):
                f.write(blob.getvalue()[start : start + 128])
                time.sleep(0.5)
    while not os.path.exists(path):
        time.sleep(0.2)
    model.module.load_state_dict(torch.load(path))
dist.destroy_process_group()
