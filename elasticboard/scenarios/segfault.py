"""Trains a linear model with DDP on records that are decoded from native buffers listed in
an index of addresses."""

import ctypes
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP


def decode(address: int) -> torch.Tensor:
    raw = ctypes.string_at(address, 128)
    return torch.tensor(list(raw), dtype=torch.float32).view(16, 8) / 255


dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(torch.nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
storage = ctypes.create_string_buffer(bytes(range(128)))
index = [ctypes.addressof(storage)] * 300
index[121] = 8
for step, address in enumerate(index[rank :: dist.get_world_size()]):
    loss = model(decode(address)).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    if rank == 0:
        print(f"step {step} loss {loss.item():.4f}")
    time.sleep(0.05)
dist.destroy_process_group()
