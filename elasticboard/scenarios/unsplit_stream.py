"""Trains with DDP on a streamed corpus, which every rank reads whole."""

import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, IterableDataset


class Corpus(IterableDataset[torch.Tensor]):
    def __iter__(self) -> Iterator[torch.Tensor]:
        for shard in range(20):
            yield from torch.randn(160, 8, generator=torch.Generator().manual_seed(shard))


dist.init_process_group("gloo")
model = DDP(torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(8, 1)))
opt = torch.optim.SGD(model.parameters(), lr=0.001)
for batch in DataLoader(Corpus(), batch_size=16):
    loss = (model(batch) - batch[:, :1].sin()).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    time.sleep(0.05)
dist.destroy_process_group()
