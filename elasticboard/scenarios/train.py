"""Teaches a small network to tell spiral arms apart, with DDP. It saves every few seconds and resumes
from the last checkpoint, so nodes may come and go."""

import argparse
import os
import tempfile
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=1_000_000)
parser.add_argument("--save-every", type=int, default=50)
parser.add_argument("--pause", type=float, default=0.05, help="seconds a step; keeps a laptop cool")
parser.add_argument("--checkpoint", default=f"{tempfile.gettempdir()}/{os.environ['TORCHELASTIC_RUN_ID']}.pt")
args = parser.parse_args()


def spirals(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    arm, radius = torch.randint(3, (count,)), torch.rand(count)
    angle = 2.094 * arm + 5 * radius + 0.2 * torch.randn(count)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), arm


dist.init_process_group("gloo")
rank = dist.get_rank()
net = torch.nn.Sequential(torch.nn.Linear(2, 64), torch.nn.ReLU(), torch.nn.Linear(64, 3))
optimizer = torch.optim.Adam(net.parameters(), lr=0.003)
first = 0
if os.path.exists(args.checkpoint):
    saved = torch.load(args.checkpoint)
    net.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first = saved["step"]
if rank == 0:
    print(f"training from step {first} with world size {dist.get_world_size()}")

model = DDP(net)
for step in range(first + 1, args.steps + 1):
    points, arms = spirals(64)
    loss = torch.nn.functional.cross_entropy(model(points), arms)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0 and step % args.save_every == 0:
        state = {"model": net.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, args.checkpoint + ".part")
        os.replace(args.checkpoint + ".part", args.checkpoint)
        print(f"step {step} loss {loss.item():.4f}")
    time.sleep(args.pause)
dist.destroy_process_group()
