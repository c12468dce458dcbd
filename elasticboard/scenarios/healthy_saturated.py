"""Trains with DDP while every rank also keeps a core busy with preprocessing."""

import threading
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP


def preprocess() -> None:
    while not done.is_set():
        torch.randn(256, 256).svd()


dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(torch.nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
done = threading.Event()
background = threading.Thread(target=preprocess)
background.start()
for step in range(150):
    loss = model(torch.randn(16, 8)).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    time.sleep(0.05)
done.set()
background.join()
dist.destroy_process_group()
