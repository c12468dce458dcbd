"""What keeping the workers' output costs against torchrun, and how quickly a large job's output is read.

python -m benchmarks.output [printing] [reading] [--ranks N] [--megabytes M]

Printing: one worker prints lines of 80 characters to a file, every 10 ms and then as fast as it can. The
cost is the CPU time of the launcher and all below it, less that of a phase as long without printing.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from agent_plugin.output.store import Place, Store
from agent_plugin.output.transcript import Transcript
from benchmarks.nodes import ELASTICBOARD, TORCHRUN, Node
from elasticboard import events as ev
from elasticboard.log import Recorder, open_log
from elasticboard.reading.feed import Feed
from elasticboard.views.output import SEARCHING, output
from elasticboard.views.scene import Focus, Scene

PACED, FLOOD = 1_000, 200_000  # lines
PACE = 0.01  # seconds between the paced lines
SETTLE = 1.0  # seconds for a tee or a store to finish
WORKER = """
import sys, time
for order in sys.stdin:
    count, pause, prints = order.split()
    began = time.thread_time()
    for step in range(int(count)):
        if prints == "True":
            print(f"step {step:8} loss 0.123456 lr 3.0e-04".ljust(79, "."))
        if float(pause):
            time.sleep(float(pause))
    with open("done", "w") as done:
        done.write(str(time.thread_time() - began))
"""
LAUNCHERS = {
    "torchrun": TORCHRUN,
    "torchrun --tee 3": (*TORCHRUN, "--tee=3"),
    "elasticboard run --no-output": (*ELASTICBOARD, "--no-output"),
    "elasticboard run": ELASTICBOARD,
}


def cpu_seconds(pid: int) -> float:
    """Of every thread of a process and its descendants, in the scheduler's own nanoseconds."""
    family = [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
    threads = (path for member in family for path in Path(f"/proc/{member}/task").glob("*/schedstat"))
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def phase(node: Node, folder: Path, count: int, pause: float, prints: bool) -> tuple[float, float]:
    """Returns the CPU seconds of the worker's own thread, and of everything."""
    done, before = folder / "done", cpu_seconds(node.agent.pid)
    done.unlink(missing_ok=True)
    node.agent.stdin.write(f"{count} {pause} {prints}\n".encode())
    node.agent.stdin.flush()
    while not done.exists():
        time.sleep(0.05)
    time.sleep(SETTLE)
    return float(done.read_text()), cpu_seconds(node.agent.pid) - before


def printing() -> None:
    print(f"{'Microseconds of CPU a line':30}{'paced: worker':>20}{'all':>8}{'flood: worker':>16}{'all':>8}")
    for name, launcher in LAUNCHERS.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            (folder / "worker.py").write_text(WORKER)
            command = [*launcher, "--standalone", f"--log-dir={folder}", "worker.py"]
            env = {"ELASTICBOARD_LOG": str(folder / "log")}
            node, costs = Node(command, folder / "out", env, stdin=subprocess.PIPE, cwd=folder), []
            try:
                phase(node, folder, 100, PACE, False)
                for count, pause in ((PACED, PACE), (FLOOD, 0.0)):
                    silent, loud = (phase(node, folder, count, pause, prints) for prints in (False, True))
                    costs += [(more - less) / count * 1e6 for less, more in zip(silent, loud, strict=True)]
                node.agent.communicate(timeout=60)
            finally:
                node.kill()
        print(f"{name:30}{costs[0]:20.1f}{costs[1]:8.1f}{costs[2]:16.1f}{costs[3]:8.1f}")


def large_job(folder: Path, ranks: int, megabytes: int) -> None:
    """Writes a job in which rank 0 has printed so much, and each other rank 50 lines."""
    recorder = Recorder(open_log(folder), "node")
    recorder.attach("job")
    recorder.round = 1
    recorder.emit(ev.NodeStarted("job", "host", 1), ev.RoundStarted(0, 1, ranks, tuple(range(ranks))))
    recorder.close(60)
    stores = [Store(str(folder / "job"), "node") for _ in range(0, ranks, 8)]
    for rank in range(ranks):
        place, transcript = (
            Place(str(folder / "job"), "node", 1, rank, 8, 2 * megabytes << 20, 0.0),
            Transcript(),
        )
        lines = b"".join(b"step %8d loss 0.123456".ljust(74, b".") % step + b"\n" for step in range(50))
        for _ in range(1 if rank else megabytes):
            transcript.add(b"b", lines * (1 if rank else 215))
            stores[rank // 8].save(place, transcript)


def timed(what: str, work: Callable[[], object]) -> None:
    began = time.perf_counter()
    work()
    print(f"{what:60}{time.perf_counter() - began:8.3f} s")


def reading(ranks: int, megabytes: int) -> None:
    print(f"\n{ranks:,} ranks, of which rank 0 has stored about {megabytes} MiB")
    with tempfile.TemporaryDirectory() as scratch:
        large_job(Path(scratch), ranks, megabytes)
        for flags in ("--rank=1", "--rank=0 --tail=100", "--grep=NCCL", "--tail=100"):
            command = [sys.executable, "-m", "elasticboard", "logs", scratch, *flags.split()]
            timed(
                f"logs {flags}",
                lambda command=command: subprocess.run(command, capture_output=True, check=True),
            )
        grep = ["grep", "-r", "NCCL", f"{scratch}/job/output"]
        timed("grep -r NCCL, on the same files", lambda: subprocess.run(grep, check=False))
        moment = Feed.open(scratch).refresh()

        def draw(**focus: object) -> str:
            return output(Scene(moment, moment, Focus().changed(focus)))

        def search_to_the_end() -> None:
            while SEARCHING in draw(grep="nccl"):
                pass

        timed("The view of all ranks", draw)
        timed("The view of rank 0", lambda: draw(rank=0))
        timed("A search of all ranks that finds nothing: its first picture", lambda: draw(grep="nccl"))
        timed("  the rest", search_to_the_end)
        timed("  each later picture", lambda: draw(grep="nccl"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="printing | reading")
    parser.add_argument("--ranks", type=int, default=16_384)
    parser.add_argument("--megabytes", type=int, default=250)
    args = parser.parse_args()
    if not args.parts or "printing" in args.parts:
        printing()
    if not args.parts or "reading" in args.parts:
        reading(args.ranks, args.megabytes)


if __name__ == "__main__":
    main()
