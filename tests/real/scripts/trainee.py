"""Deterministic DDP training. Each PART trains a model of its own and writes a digest of its weights.

trainee.py PART ...

`staged` trains in four stages. Each waits for the file go-N, and then makes the file done-N.
`unruly` does everything that a script can do to get in a probe's way.
"""

import hashlib
import os
import random
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, TensorDataset

SAVES = 1_000


class Trainee:
    def __init__(self):
        torch.manual_seed(dist.get_rank())
        random.seed(dist.get_rank())
        layers = torch.nn.Linear(8, 16), torch.nn.Dropout(), torch.nn.Tanh(), torch.nn.Linear(16, 1)
        self.net = torch.nn.Sequential(*layers)
        self.model = DDP(self.net)
        self.optimizer = torch.optim.Adam(self.net.parameters())

    def train(self, batches):
        for (batch,) in batches:
            self.optimizer.zero_grad()
            (self.model(batch) - random.random()).pow(2).mean().backward()
            self.optimizer.step()

    def digest(self):
        values = [value for weights in self.net.parameters() for value in weights.flatten().tolist()]
        return hashlib.sha256(" ".join(map(float.hex, values)).encode()).hexdigest()


def noise(steps):
    return torch.randn(steps, 1, 4, 8)


def await_file(name):
    while not Path(name).exists():
        time.sleep(0.02)


def staged(trainee):
    for stage in range(4):
        await_file(f"go-{stage}")
        trainee.train(noise(25))
        Path(f"done-{stage}").touch()


def unruly(trainee):
    import sitecustomize

    assert sitecustomize.OWN
    caught = []
    sys.excepthook = lambda *error: caught.append(error)
    for number in signal.SIGTERM, signal.SIGUSR1, *range(signal.SIGRTMIN, signal.SIGRTMAX):
        signal.signal(number, lambda number, _: caught.append(number))
    os.kill(os.getpid(), signal.SIGUSR1)
    sys.excepthook("its own")

    def on_signal(*_):
        raise SystemExit("A DataLoader worker got a signal that nobody sent.")

    data = TensorDataset(torch.randn(40, 8))
    forked = DataLoader(
        data,
        batch_size=4,
        shuffle=True,
        num_workers=1,
        multiprocessing_context="fork",
        persistent_workers=True,
        worker_init_fn=lambda _: [
            signal.signal(number, on_signal) for number in range(signal.SIGRTMIN, signal.SIGRTMAX)
        ],
    )
    spawned = DataLoader(
        data, batch_size=4, num_workers=1, multiprocessing_context="spawn", persistent_workers=True
    )
    trainee.train(forked)
    trainee.train(spawned)
    Path("loaders-live").touch()
    await_file("go-on")
    trainee.model = torch.compile(trainee.model, backend="aot_eager")
    trainee.optimizer.step = torch.compile(trainee.optimizer.step, backend="eager")
    trainee.train(forked)
    trainee.train(spawned)
    for _ in range(SAVES):
        torch.save(trainee.net.state_dict(), f"rank-{dist.get_rank()}.pt")
        sys.stdout.write(("~" * 100 + "\n") * 20)
    trainee.net.load_state_dict(torch.load(f"rank-{dist.get_rank()}.pt"))
    trainee.train(noise(5))
    assert caught == [signal.SIGUSR1, ("its own",)], caught


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for part in sys.argv[1:]:
        trainee = Trainee()
        {"staged": staged, "unruly": unruly}[part](trainee)
        Path(f"weights-{part}-{dist.get_rank()}").write_text(trainee.digest())
    dist.barrier()
    dist.destroy_process_group()
