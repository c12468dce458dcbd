"""Trains a linear model with DDP from a cached dataset read by a loader worker, while one
rank refreshes the cache in a background thread between epochs."""

import threading
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

cache_lock = threading.Lock()


class Cached(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return 640

    def __getitem__(self, index: int) -> torch.Tensor:
        with cache_lock:
            return torch.randn(8)


def refresh_cache() -> None:
    with cache_lock:
        time.sleep(1.0)


dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(torch.nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(Cached(), 16, num_workers=1, multiprocessing_context="fork")
for epoch in range(3):
    for step, batch in enumerate(loader):
        loss = model(batch).pow(2).mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        if rank == 0:
            print(f"step {step} loss {loss.item():.4f}")
        time.sleep(0.05)
    if rank == 1:
        threading.Thread(target=refresh_cache).start()
    time.sleep(0.1)
dist.destroy_process_group()
