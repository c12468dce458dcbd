"""After an epoch each rank looks by itself whether the checkpoint exists. One looks late, finds the file
that rank 0 has just written, and takes the branch for a name that is in use."""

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
model = DDP(torch.nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(30):
    loss = model(torch.randn(16, 8)).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    time.sleep(0.05)
path = f"{folder}/epoch=0.ckpt"
time.sleep(1.0 if rank == 2 else 0.3 * (rank == 0))
if os.path.exists(path):
    path = f"{folder}/epoch=0-v1.ckpt"
    torch.save(model.module.state_dict(), path)
    dist.broadcast_object_list([path])
elif rank == 0:
    torch.save(model.module.state_dict(), path)
dist.barrier()
dist.destroy_process_group()
