"""The CPU time that all measuring adds to a step: a job of paced.py against one with --no-metrics.

python -m benchmarks.measuring [--pairs N] [--seconds S] [--sleep S]

Both jobs run at once, with one rank each, and the scheduler tells what each thread has used. A step that
sleeps, as for a GPU, finds the caches cold, so the same code costs more than with `--sleep 0`.
"""

import argparse
import contextlib
import os
import time
from unittest import mock

from benchmarks.overhead import WARM_UP, Job, cpu_seconds, interval, training

PARTS = ("training thread", "probe's thread", "agent")


def used(job: Job) -> list[float]:
    """The time, and the seconds of CPU of each part so far."""
    [rank], probe = job.ranks, (job.folder / "probe-0").read_text()
    return [
        time.monotonic(),
        cpu_seconds(rank, str(rank.pid)),
        cpu_seconds(rank, probe),
        cpu_seconds(job.agent),
    ]


def microseconds_a_step(job: Job, before: list[float], after: list[float]) -> list[float]:
    while not (note := job.folder / "step-times").exists():
        job.ranks[0].status()  # raises if it has died
        time.sleep(0.05)
    times = list(map(float, note.read_text().split()))
    if times[0] > before[0]:
        raise SystemExit("The job has made more steps than it remembers. Give fewer --seconds.")
    steps = sum(before[0] <= when < after[0] for when in times)
    return [1e6 * (now - then) / steps for now, then in zip(after[1:], before[1:], strict=True)]


def pair(seconds: float, sleep: float) -> list[list[float]]:
    """The cost of each part without measuring, and with it."""
    with contextlib.ExitStack() as running:
        jobs = []
        for off in ("metrics", ""):  # what --no-metrics sets
            with mock.patch.dict(os.environ, ELASTICBOARD_PROBE_OFF=off):
                jobs.append(running.enter_context(training(True, 1, f"--sleep={sleep}")))
        time.sleep(WARM_UP)
        before = list(map(used, jobs))
        time.sleep(seconds)
        after = list(map(used, jobs))
        for job in jobs:
            (job.folder / "stop").touch()
        return list(map(microseconds_a_step, jobs, before, after))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pairs", type=int, default=6)
    parser.add_argument("--seconds", type=float, default=10.0)
    parser.add_argument("--sleep", type=float, default=0.01, help="seconds a step")
    args = parser.parse_args()
    pairs = [pair(args.seconds, args.sleep) for _ in range(args.pairs)]
    print(f"{'µs of CPU a step':<18}{'--no-metrics':>14}  added by measuring (95%, {args.pairs} pairs)")
    for index, part in enumerate(PARTS):
        without = sum(off[index] for off, _ in pairs) / len(pairs)
        print(f"{part:<18}{without:>14.0f}  {interval([on[index] - off[index] for off, on in pairs], 1)}")


if __name__ == "__main__":
    main()
