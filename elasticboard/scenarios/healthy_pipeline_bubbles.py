"""Trains a pipeline with one micro-batch; on the last, long sequences each stage waits for seconds."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, last = dist.get_rank(), dist.get_world_size() - 1
stage = torch.nn.Linear(8, 8)
opt = torch.optim.SGD(stage.parameters(), lr=0.01)
for step in range(33):
    inputs, gradient = torch.randn(16, 8), torch.ones(16, 8)
    if rank > 0:
        dist.recv(inputs, rank - 1)
    outputs = stage(inputs.requires_grad_())
    time.sleep(0.01 if step < 30 else 1.5)
    if rank < last:
        dist.send(outputs.detach(), rank + 1)
        dist.recv(gradient, rank + 1)
    opt.zero_grad()
    outputs.backward(gradient if rank < last else outputs.detach() / 16)  # of a squared error
    if rank > 0:
        assert inputs.grad is not None
        dist.send(inputs.grad, rank - 1)
    opt.step()
dist.barrier()
dist.destroy_process_group()
