"""The script of the tutorial. It has a bug, on purpose."""

import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
net = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.002)


def save(step):
    if rank == 0:
        torch.save({"net": net.state_dict(), "step": step}, "checkpoint.pt")


done = 0
if os.path.exists("checkpoint.pt"):
    checkpoint = torch.load("checkpoint.pt")
    net.load_state_dict(checkpoint["net"])
    done = checkpoint["step"]
model = torch.nn.parallel.DistributedDataParallel(net)

for step in range(done + 1, 5001):
    inputs = torch.randn(32, 8)
    loss = (model(inputs) - inputs.sum(1, keepdim=True)).pow(2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 100 == 0 and rank == 0:
        save(step)
        print(f"step {step}: loss {loss.item():.3f}")
        dist.barrier()
    time.sleep(0.05)
dist.destroy_process_group()
