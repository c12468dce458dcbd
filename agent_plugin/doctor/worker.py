"""The child process that uses CUDA and times all_reduce, either of which may hang. See `workers.py`.

It runs as a script, with its local rank as the argument. It answers its start, and each line of JSON on
stdin, with a line of JSON on stdout.
"""

import sys

if __name__ == "__main__" and not getattr(sys.flags, "safe_path", False):
    del sys.path[0]  # this file's folder, whose modules must not hide others

import json
import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist

REPEAT_FOR = 0.7  # seconds; more repetitions make it likelier that one is free of noise
MIN_REPEATS = 3
LONGEST = 5.0  # seconds after which it stops, even short of the least repetitions


def _time_once(data: torch.Tensor) -> float:
    start = time.perf_counter()
    dist.all_reduce(data)
    data[0].item()  # waits for the GPU
    seconds = time.perf_counter() - start
    if not (data == dist.get_world_size()).all():
        raise ArithmeticError("all_reduce gave a wrong sum")
    data.fill_(1)
    return seconds


def _repeat(data: torch.Tensor) -> list[float]:
    """Returns the seconds of each all_reduce, for as long as all ranks agree to go on."""
    _time_once(data)  # NCCL connects at the first call, which can take many seconds
    seconds: list[float] = []
    began = time.perf_counter()
    while True:
        limit = REPEAT_FOR if len(seconds) >= MIN_REPEATS else LONGEST
        is_enough = bool(seconds) and time.perf_counter() - began > limit
        stop = torch.tensor([float(is_enough)], device=data.device)
        dist.all_reduce(stop)  # also makes the ranks start together
        if stop.item():
            return seconds
        seconds.append(_time_once(data))


def time_all_reduce(
    backend: str, host: str, port: int, name: str, first_rank: int, world_size: int, size: int, timeout: float
) -> float:
    """Forms a group on the store at that address, and returns the seconds of its fastest all_reduce."""
    local_rank, limit = int(sys.argv[1]), timedelta(seconds=timeout)
    device = torch.device("cuda", local_rank) if backend == "nccl" else torch.device("cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    store = dist.PrefixStore(name, dist.TCPStore(host, port, timeout=limit))
    dist.init_process_group(
        backend, store=store, rank=first_rank + local_rank, world_size=world_size, timeout=limit
    )
    seconds = torch.tensor(_repeat(torch.ones(size // 4, device=device)), device=device)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)  # a rank that starts late finds its peers' data waiting
    fastest = seconds.min().item()
    dist.destroy_process_group()
    return fastest


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what NCCL prints must not get between the lines
    torch.set_num_threads(1)
    try:
        devices = torch.cuda.device_count() if torch.cuda.is_available() else 0
        print(json.dumps({"devices": devices}), file=answers, flush=True)
        for line in sys.stdin:
            print(json.dumps({"seconds": time_all_reduce(**json.loads(line))}), file=answers, flush=True)
    except Exception as error:
        print(json.dumps({"error": f"{type(error).__name__}: {error}"}), file=answers, flush=True)


if __name__ == "__main__":
    main()
    os._exit(0)  # a group that has failed may hang in its destructor
