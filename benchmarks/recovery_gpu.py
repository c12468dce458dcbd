"""The part of benchmarks.recovery in which a GPU fails. The GPUs are those of the stand-in for NVML."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import injected
from benchmarks.nodes import ELASTICBOARD, STEPPER, Node, rendezvous_store, steps
from elasticboard.reading.feed import Feed
from elasticboard.state import excluded_nodes
from tests.health.nvml import FakeGpus
from tests.waiting import wait_for

FAULTS = ("gpu-xid", "gpu-ecc")
SIZES = {"2:3": 3, "2": 2}  # the world size at first, by --nnodes; there are three agents in both
SETTLE = 2.0  # seconds of training before the fault
SPARES_READY = 8.0  # seconds more for warm spares to import torch


class Times(NamedTuple):
    """Seconds from the fault."""

    verdict: float  # until the log gives an error that names the node and the GPU
    training: float  # until the first step without the node


def _start(folder: Path, port: int, nnodes: str, warm: bool, gpus: FakeGpus, gpu: int) -> Node:
    flags = [
        f"--nnodes={nnodes}",
        "--max-restarts=0",  # a trial fails if a restart is spent
        "--rdzv-backend=c10d",
        "--rdzv-id=bench",
        f"--rdzv-endpoint=127.0.0.1:{port}",
        "--rdzv-conf=is_host=0",
        "--local-addr=127.0.0.1",
        f"--board-log={folder}/log",
        f"--board-node=node-{gpu}",
        *(["--warm-spares"] if warm else []),
    ]
    env = gpus.env | {"TMPDIR": str(folder), "CUDA_VISIBLE_DEVICES": str(gpu)}
    return Node([*ELASTICBOARD, *flags, STEPPER, folder], folder / f"node-{gpu}.out", env)


def _strike(folder: Path, gpus: FakeGpus, fault: str) -> Times:
    """Breaks the GPU of rank 1, and times what follows."""
    feed = Feed.open(folder / "log")
    name = feed.refresh().job.round.workers[1].node
    gpu, before, began = int(name.removeprefix("node-")), steps(folder)[-1].pid, time.time()
    injected.break_gpu(folder, gpu, fault.removeprefix("gpu-"))
    if fault == "gpu-xid":
        gpus.fall_off_the_bus(gpu)
    else:
        gpus.set(gpu, ecc_uncorrected=1)

    def is_named() -> bool:
        errors = [item for item in feed.refresh().findings if item.severity == "error"]
        return any(item.nodes == [name] and f"GPU {gpu}" in str(item) for item in errors)

    wait_for(is_named, "the verdict")
    verdict = time.time() - began
    step = wait_for(
        lambda: next((item for item in steps(folder) if item.pid != before and item.time > began), None),
        "a step",
    )
    job = feed.refresh().job
    assert (list(excluded_nodes(job)), job.restarts, step.world_size) == ([name], 0, 2)
    return Times(verdict, step.time - began)


def trial(fault: str, nnodes: str, warm: bool) -> Times:
    store, nodes = rendezvous_store(), []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        gpus = FakeGpus(folder / "gpus", count=3)
        try:
            nodes += [_start(folder, store.port, nnodes, warm, gpus, gpu) for gpu in range(3)]
            wait_for(lambda: any(step.world_size == SIZES[nnodes] for step in steps(folder)), "training")
            gpus.wait_for_listeners(3)
            time.sleep(SETTLE + SPARES_READY * warm)
            return _strike(folder, gpus, fault)
        finally:
            for node in nodes:
                node.kill()


def measure(fault: str, repeats: int) -> None:
    """Prints the median times for an elastic job and for one with a spare node, cold and warm."""
    for nnodes in SIZES:
        for warm in (False, True):
            times = [trial(fault, nnodes, warm) for _ in range(repeats)]
            verdict, training = map(statistics.median, zip(*times, strict=True))
            job = f"--nnodes={nnodes}" + (" --warm-spares" if warm else "")
            each = ", ".join(f"{item.verdict:.1f} and {item.training:.1f}" for item in times)
            print(
                f"{fault:<8} {job:<27} verdict {verdict:.1f} s, training {training:.1f} s  ({each})",
                flush=True,
            )
