"""What watching costs a training node, beside torchrun.

python -m benchmarks.overhead memory [--minutes M]
"""

import argparse
import contextlib
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.nodes import ELASTICBOARD, TORCHRUN, Node, free_port, worker_and_agent

PACED = str(Path(__file__).with_name("paced.py"))
MB = 1e6


@dataclass(frozen=True)
class Job:
    folder: Path
    agent: psutil.Process
    ranks: list[psutil.Process]


@contextlib.contextmanager
def training(watched: bool, ranks: int, *options: str) -> Iterator[Job]:
    """A job of paced.py in which every rank has made its first step."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        command = [*ELASTICBOARD, f"--board-log={folder}/log"] if watched else [*TORCHRUN]
        command += [f"--nproc-per-node={ranks}", f"--master-port={free_port()}", PACED, scratch, *options]
        node = Node(command, folder / "output", {"TMPDIR": scratch})
        try:
            notes = [folder / f"rank-{rank}" for rank in range(ranks)]
            while not all(note.exists() and note.stat().st_size for note in notes):
                if node.agent.poll() is not None:
                    raise SystemExit(node.output)
                time.sleep(0.1)
            workers = [psutil.Process(worker_and_agent(folder, rank)[0]) for rank in range(ranks)]
            yield Job(folder, psutil.Process(node.agent.pid), workers)
        finally:
            node.kill()


def memory(minutes: float) -> None:
    """A rank's memory includes its probe's, and torch's Flight Recorder, which is full after 7 minutes."""
    with training(True, 2, "--pause-every=60", "--pause=5") as job:
        processes = {"agent": job.agent, "rank 0": job.ranks[0], "rank 1": job.ranks[1]}
        began, times = time.monotonic(), []
        sizes: dict[str, list[float]] = {name: [] for name in processes}
        for sample in range(61):
            time.sleep(max(0.0, began + sample * minutes - time.monotonic()))
            times.append((time.monotonic() - began) / 3600)
            for name, process in processes.items():
                info = process.memory_info()
                sizes[name].append((info.rss - info.shared) / MB)  # the kernel may drop mapped files at will
            now = "  ".join(f"{name} {values[-1]:.2f} MB" for name, values in sizes.items())
            print(f"{times[-1] * 60:5.1f} min  {now}", flush=True)
    for name, values in sizes.items():
        slope = statistics.linear_regression(times[30:], values[30:]).slope
        marks = " → ".join(f"{value:.1f}" for value in values[::15])
        print(f"{name:<7} {marks} MB by quarters; second half {slope:+.2f} MB an hour")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = parser.add_subparsers(required=True)
    part = parts.add_parser("memory")
    part.add_argument("--minutes", type=float, default=60)
    part.set_defaults(part=memory)
    options = vars(parser.parse_args())
    options.pop("part")(**options)


if __name__ == "__main__":
    main()
