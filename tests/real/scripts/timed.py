"""Trains, saves, evaluates, stalls and crashes once. Rank 0 writes what it did, by its own clock."""

import contextlib
import os
import time

import torch
import torch.distributed as dist


class SlowToSave:
    def __reduce__(self):
        time.sleep(1.5)
        return int, ()


@contextlib.contextmanager
def noted(part, step):
    began = time.time()
    yield
    if rank == 0:
        with open("truth", "a") as truth:
            print(part, step, began, time.time(), file=truth)


rank, restarted = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
if rank == 1 and not restarted:
    time.sleep(3)
dist.init_process_group("gloo")
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters())
first = torch.load("last.pt", weights_only=False)["step"] if restarted else 0
dist.barrier()
for step in range(first + 1, 61):
    if step == 50:
        with noted("stalls", step):
            time.sleep(5 * rank)
            dist.barrier()
    with noted("training", step):
        time.sleep(0.15)
        dist.all_reduce(torch.ones(1))
        optimizer.step()
    if step in (10, 20, 55):
        with noted("saves", step):
            if rank == 0:
                torch.save({"model": model.state_dict(), "step": step, "slow": SlowToSave()}, "last.pt")
            dist.barrier()
    if step == 40:
        if rank == 0:
            model.eval()
            time.sleep(4)
        dist.barrier()
    if step == 35 and not restarted:
        with noted("fault", step):
            dist.barrier()
        raise RuntimeError("once")
dist.destroy_process_group()
