"""Trains a pipeline with one stage on each rank."""

import time

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

dist.init_process_group("gloo")
rank = dist.get_rank()
stages = dist.get_world_size()
layer = torch.nn.Linear(8, 8)
stage = PipelineStage(layer, rank, stages, torch.device("cpu"))
schedule = ScheduleGPipe(stage, n_microbatches=4, loss_fn=torch.nn.functional.mse_loss)
opt = torch.optim.SGD(layer.parameters(), lr=0.01)
for step in range(60):
    opt.zero_grad()
    inputs = [torch.randn(16, 8)] if rank == 0 else []
    schedule.step(*inputs, target=torch.zeros(16, 8) if rank == stages - 1 else None)
    opt.step()
    time.sleep(0.05)
dist.barrier()
dist.destroy_process_group()
