"""Trains a sharded model with FSDP and saves it in the background with torch.distributed.checkpoint."""

import os
import tempfile
import time
from concurrent.futures import Future

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
rank = dist.get_rank()
folder = os.path.join(tempfile.gettempdir(), os.environ["TORCHELASTIC_RUN_ID"])
os.makedirs(folder, exist_ok=True)
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
model = torch.nn.Sequential(torch.nn.Linear(8, 12), torch.nn.Linear(12, 6))
fully_shard(model, mesh=mesh)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
background, saving = dist.new_group(), None
for step in range(60):
    loss = model(torch.randn(16, 8)).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    time.sleep(0.05)
    if step % 20 == 19:
        if isinstance(saving, Future):
            saving.result()
        saving = dcp.async_save(
            model.state_dict(), checkpoint_id=f"{folder}/{step}", process_group=background
        )
if isinstance(saving, Future):
    saving.result()
dist.destroy_process_group()
