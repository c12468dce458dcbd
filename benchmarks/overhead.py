"""What watching costs a training node, beside torchrun.

python -m benchmarks.overhead steps [--pairs N] [--seconds S] [--step S] [--busy] [--control]
python -m benchmarks.overhead start [--pairs N] [--ranks R]
python -m benchmarks.overhead cost [--pairs N] [--seconds S]
python -m benchmarks.overhead log [--minutes M] [--pause-every S] [--pause S]
python -m benchmarks.overhead memory [--minutes M]

Every run is a fresh job of paced.py. The launchers take turns, and so does the one that goes first.
"""

import argparse
import compileall
import contextlib
import itertools
import json
import math
import signal
import statistics
import tempfile
import time
import timeit
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import psutil

from benchmarks.nodes import ELASTICBOARD, TORCHRUN, Node, free_port, worker_and_agent

PACED = str(Path(__file__).with_name("paced.py"))
MB = 1e6
DAY = 86_400
MEASURED = (".measurements.jsonl", ".spikes.jsonl")
WARM_UP = 5.0  # seconds; the probe samples stacks densely in the first three
TURN = 0.3  # seconds; too short for the monitor to take the stop for a stall
SETTLE = 0.03  # seconds at the start of a turn that are not timed
# Student's t for 95%, by degrees of freedom. Between two entries, the wider one serves.
STUDENT = {
    1: 12.71,
    2: 4.30,
    3: 3.18,
    4: 2.78,
    5: 2.57,
    7: 2.36,
    9: 2.26,
    11: 2.20,
    15: 2.13,
    19: 2.09,
    29: 2.05,
}

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    folder: Path
    node: Node
    size: int

    @property
    def first_step(self) -> float | None:
        """When the last rank made it, by the wall clock."""
        if self.node.agent.poll() is not None:
            raise SystemExit(self.node.output)
        notes = [self.folder / f"rank-{rank}" for rank in range(self.size)]
        if all(note.exists() and note.stat().st_size for note in notes):
            return max(note.stat().st_mtime for note in notes)
        return None

    @cached_property
    def agent(self) -> psutil.Process:
        return psutil.Process(self.node.agent.pid)

    @cached_property
    def ranks(self) -> list[psutil.Process]:
        return [psutil.Process(worker_and_agent(self.folder, rank)[0]) for rank in range(self.size)]


@contextlib.contextmanager
def launched(watched: bool, ranks: int, *options: str) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        command = [*ELASTICBOARD, f"--board-log={folder}/log"] if watched else [*TORCHRUN]
        command += [f"--nproc-per-node={ranks}", f"--master-port={free_port()}", PACED, scratch, *options]
        node = Node(command, folder / "output", {"TMPDIR": scratch})
        try:
            yield Job(folder, node, ranks)
        finally:
            node.kill()


@contextlib.contextmanager
def training(watched: bool, ranks: int, *options: str) -> Iterator[Job]:
    """A job in which every rank has made its first step."""
    with launched(watched, ranks, *options) as job:
        while not job.first_step:
            time.sleep(0.1)
        yield job


def in_pairs(count: int, measure: Callable[[bool], T]) -> Iterator[tuple[T, T]]:
    """(torchrun's, ours)"""
    for number in range(count):
        found = {watched: measure(watched) for watched in ((False, True), (True, False))[number % 2]}
        yield found[False], found[True]


def interval(values: list[float], digits: int) -> str:
    mean = f"{statistics.mean(values):.{digits}f}"
    if len(values) < 2:
        return mean
    factor = STUDENT[max(freedom for freedom in STUDENT if freedom < len(values))]
    return f"{mean} ± {factor * statistics.stdev(values) / math.sqrt(len(values)):.{digits}f}"


def private(process: psutil.Process) -> float:
    """Resident megabytes without mapped files, which are shared and which the kernel may drop at will."""
    info = process.memory_info()
    return (info.rss - info.shared) / MB


def cpu_seconds(process: psutil.Process, thread: str = "*") -> float:
    """From the scheduler: the times in /proc/PID/stat count in hundredths of a second."""
    files = Path(f"/proc/{process.pid}/task").glob(f"{thread}/schedstat")
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def step_times(jobs: list[Job], seconds: float) -> list[float]:
    """The jobs run in short turns, the other stopped with its agent, so that they meet the same noise."""
    for job in jobs:
        job.node.send_all(signal.SIGSTOP)
    turns: list[list[tuple[float, float]]] = [[] for _ in jobs]
    for _ in range(round(seconds / TURN)):
        for job, own in zip(jobs, turns, strict=True):
            job.node.send_all(signal.SIGCONT)
            began = time.monotonic()
            time.sleep(TURN)
            own.append((began + SETTLE, time.monotonic()))
            job.node.send_all(signal.SIGSTOP)
    means = []
    for job, own in zip(jobs, turns, strict=True):
        job.node.send_all(signal.SIGCONT)
        (job.folder / "stop").touch()
        while not (note := job.folder / "step-times").exists():
            job.ranks[0].status()  # raises if it has died
            time.sleep(0.05)
        times = [float(word) for word in note.read_text().split()]
        spans = [[when for when in times if start <= when <= end] for start, end in own]
        whole = [span for span in spans if len(span) > 1]
        means.append(sum(span[-1] - span[0] for span in whole) / sum(len(span) - 1 for span in whole))
    return means


def steps(pairs: int, seconds: float, step: float, busy: bool, control: bool) -> None:
    """Two ranks. A step waits as for a GPU or, if `busy`, keeps a core and the GIL at work.

    With `control`, both jobs are torchrun's, which shows what the method itself is worth.
    """
    options = [f"--sleep={step}"]
    if busy:
        timings = timeit.repeat("small.neg_()", "import torch; small = torch.ones(8)", number=10_000)
        options = ["--sleep=0", f"--work={round(step / min(timings) * 10_000)}"]
    ratios = []
    for number in range(pairs):
        order = (False, True) if number % 2 else (True, False)
        with contextlib.ExitStack() as running:
            jobs = [running.enter_context(training(ours and not control, 2, *options)) for ours in order]
            time.sleep(WARM_UP)
            found = dict(zip(order, step_times(jobs, seconds), strict=True))
        ratios.append(found[True] / found[False])
        print(f"{found[False] * 1e3:.3f} ms, {found[True] * 1e3:.3f} ms: {ratios[-1]:.4f}×", flush=True)
    print(f"step time  {interval(ratios, 4)}× (95%, {pairs} pairs)")


def start(pairs: int, ranks: int) -> None:
    """From the launch to the first step. The jobs run in turns, so timers fire more often than usual."""
    differences = []
    for number in range(pairs):
        spent, jobs, done = {False: 0.0, True: 0.0}, {}, set()
        with contextlib.ExitStack() as running:
            for ours in itertools.cycle((False, True) if number % 2 else (True, False)):
                if len(done) == 2:
                    break
                if ours in done:
                    continue
                began = time.time()
                job = jobs[ours] = jobs.get(ours) or running.enter_context(launched(ours, ranks))
                job.node.send_all(signal.SIGCONT)
                time.sleep(TURN)
                job.node.send_all(signal.SIGSTOP)
                if first_step := job.first_step:
                    done.add(ours)
                spent[ours] += (first_step or time.time()) - began
        differences.append(spent[True] - spent[False])
        print(f"{spent[False]:.2f} s, {spent[True]:.2f} s: {differences[-1]:+.2f} s", flush=True)
    print(f"to the first step  {interval(differences, 2)} s more (95%, {pairs} pairs)")


def cost(pairs: int, seconds: float) -> None:
    """Eight ranks. The probe's CPU is its thread's; what its hooks cost is in the step time."""

    def measure(watched: bool) -> dict[str, float]:
        with training(watched, 8) as job:
            threads = [(job.folder / f"probe-{rank}").read_text() or "none" for rank in range(8)]

            def spent() -> tuple[float, float, float]:
                return time.monotonic(), cpu_seconds(job.agent), sum(map(cpu_seconds, job.ranks, threads)) / 8

            time.sleep(3)
            before = spent()
            time.sleep(seconds)
            elapsed, agent, probe = (now - then for now, then in zip(spent(), before, strict=True))
            helpers = [child for child in job.agent.children() if child not in job.ranks]
            return {
                "probe, % of a core": 100 * probe / elapsed,
                "rank, MB": statistics.mean(map(private, job.ranks)),
                "agent, % of a core": 100 * agent / elapsed,
                "agent, MB": sum(map(private, (job.agent, *helpers))),
            }

    found = list(in_pairs(pairs, measure))
    print(f"{'':<22}{'torchrun':>10}{'ours':>10}  difference (95%, {pairs} pairs)")
    for name in found[0][0]:
        stock, ours = (statistics.mean(pair[side][name] for pair in found) for side in (0, 1))
        difference = interval([pair[1][name] - pair[0][name] for pair in found], 2)
        print(f"{name:<22}{stock:>10.2f}{ours:>10.2f}  {difference}")


def log(minutes: float, pause_every: float, pause: float) -> None:
    """Eight ranks. Waits until the pauses are routine, and then for the five minutes of dense history.

    Measurements are left out. They thin out over hours, so minutes say nothing of a day: see `scale.curves`.
    """
    with training(True, 8, f"--pause-every={pause_every}", f"--pause={pause}") as job:

        def written() -> Counter[str]:
            sizes: Counter[str] = Counter()
            for file in job.folder.glob("log/*/*.jsonl"):
                if file.name.endswith(MEASURED):
                    continue
                for line in file.read_bytes().split(b"\n")[:-1]:
                    sizes[f"{file.suffixes[-2][1:]}: {json.loads(line)['kind']}"] += len(line) + 1
            return sizes

        # Whole periods, so that no pause is counted too many or too few.
        period = pause_every + pause if pause_every else 30.0
        time.sleep(period * (2 * bool(pause_every) + math.ceil(300 / period) + 0.25))
        before, seconds = written(), period * max(1, round(minutes * 60 / period))
        time.sleep(seconds)
        grown = written() - before
    for name, size in [*grown.most_common(), ("all", grown.total())]:
        print(f"{name:<32}{size / seconds * DAY / MB:6.2f} MB a day")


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
                sizes[name].append(private(process))
            now = "  ".join(f"{name} {values[-1]:.2f} MB" for name, values in sizes.items())
            print(f"{times[-1] * 60:5.1f} min  {now}", flush=True)
    for name, values in sizes.items():
        slope = statistics.linear_regression(times[30:], values[30:]).slope
        marks = " → ".join(f"{value:.1f}" for value in values[::15])
        print(f"{name:<7} {marks} MB by quarters; second half {slope:+.2f} MB an hour")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = parser.add_subparsers(required=True)
    for function, defaults in (
        (steps, {"pairs": 12, "seconds": 10.0, "step": 0.01, "busy": False, "control": False}),
        (start, {"pairs": 8, "ranks": 8}),
        (cost, {"pairs": 4, "seconds": 20.0}),
        (log, {"minutes": 10.0, "pause-every": 0.0, "pause": 10.0}),
        (memory, {"minutes": 60.0}),
    ):
        part = parts.add_parser(function.__name__, description=function.__doc__)
        part.set_defaults(part=function)
        for name, default in defaults.items():
            kind = {"action": "store_true"} if default is False else {"type": type(default)}
            part.add_argument(f"--{name}", default=default, **kind)
    options = vars(parser.parse_args())
    for package in ("elasticboard", "agent_plugin"):  # as an installation does, and as torch's has done
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
    options.pop("part")(**options)


if __name__ == "__main__":
    main()
