"""Measures how soon an alert follows its verdict, and how long a list of many jobs takes.

python -m benchmarks.alerts latency [--repeats N]
python -m benchmarks.alerts listing [--jobs N]
"""

import argparse
import contextlib
import itertools
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import replay
from benchmarks.nodes import ELASTICBOARD, Node
from elasticboard import events as ev
from elasticboard.log import open_log
from elasticboard.reading.feed import Feed
from elasticboard.scenarios import SCENARIOS
from tests.alerts.inbox import Inbox

COMMAND = (sys.executable, "-m", "elasticboard")


def _one_latency(scenario: str, folder: Path) -> dict[str, float]:
    """Returns the seconds from the logged verdict to its alert's arrival, from the job and from outside."""
    log = str(folder / "log")
    with contextlib.closing(Inbox()) as inside, contextlib.closing(Inbox()) as outside:
        alerter = Node([*COMMAND, "alerts", log, "--alert", outside.url], folder / "alerter.out")
        flags = "--standalone", "--nproc-per-node=3", f"--board-log={log}", f"--alert={inside.url}"
        job = Node([*ELASTICBOARD, *flags, SCENARIOS[scenario].path], folder / "job.out", cwd=folder)
        try:
            inside.wait("incident")
            outside.wait("incident")
        finally:
            for node in (job, alerter):
                node.agent.send_signal(signal.SIGTERM)
                node.agent.wait()
        raised = Feed.open(log).refresh().job.all(ev.FindingRaised)
        verdict = next(event.time for event in raised if event.finding.severity == "error")
        epoch = time.time() - time.monotonic()
        return {"run": inside.tries[0] + epoch - verdict, "alerts": outside.tries[0] + epoch - verdict}


def latency(repeats: int) -> None:
    for scenario, _ in itertools.product(("nan_skip", "segfault"), range(repeats)):
        with tempfile.TemporaryDirectory() as folder:
            seconds = _one_latency(scenario, Path(folder))
        print(scenario, *(f"{sender} {late:+.2f} s" for sender, late in seconds.items()), sep="  ")


def write_jobs(folder: Path, count: int) -> None:
    """Fills a log with the recorded scenarios, over and over, as jobs of long ago."""
    recordings = [replay.load(path) for path in sorted(replay.RECORDINGS.iterdir())]
    for index, records in zip(range(count), itertools.cycle(recordings)):
        job = f"job-{index}"
        for writer in {record.writer for record in records}:
            open_log(folder).writer(job, writer).append([item for item in records if item.writer == writer])
        for file in (folder / job).iterdir():
            os.utime(file, (records[-1].time, records[-1].time))


def _cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def listing(count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        log, env = Path(folder, "log"), os.environ | {"ELASTICBOARD_CACHE": f"{folder}/cache"}
        write_jobs(log, count)
        for label, command in (("diagnose", "diagnose"), ("jobs, first", "jobs"), ("jobs, again", "jobs")):
            began, cpu = time.monotonic(), _cpu_of_children()
            subprocess.run([*COMMAND, command, log], env=env, stdout=subprocess.DEVNULL)
            print(f"{label}: {time.monotonic() - began:.2f} s, {_cpu_of_children() - cpu:.2f} s of CPU")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["latency", "listing"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=500)
    args = parser.parse_args()
    if args.what == "latency":
        latency(args.repeats)
    else:
        listing(args.jobs)
