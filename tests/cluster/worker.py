"""A worker that starts quickly, notes its place in the file `running`, and ends when `stop` exists.

worker.py idle      imports no torch
worker.py step      makes one optimizer step, after which an agent starts its warm spares
worker.py reduce    makes collectives with the others, and rank 0 saves step-N.pt after every tenth

None but `step` has an optimizer, whose first use takes as long as importing torch.
"""

import itertools
import os
import sys
import time
from pathlib import Path

PAUSE = 0.05  # seconds a step


def note_place():
    place = [os.environ[name] for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")]
    with open("running", "a") as running:
        running.write(f"{os.getpid()} {' '.join(place)}\n")


def idle():
    while not Path("stop").exists():
        time.sleep(PAUSE)


def step():
    import torch

    torch.optim.SGD([torch.ones(1)]).step()


def reduce():
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    dist.barrier()
    note_place()
    for number in itertools.count(1):
        dist.all_reduce(stop := torch.tensor(int(Path("stop").exists())))
        if stop:
            break
        if dist.get_rank() == 0 and number % 10 == 0:
            torch.save({"step": number}, f"step-{number}.pt")
        time.sleep(PAUSE)
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1] == "reduce":
        reduce()
    else:
        note_place()
        if sys.argv[1] == "step":
            step()
        idle()
