"""Starts jobs under stock torchrun, attaches to each, and checks the verdict and how long it took.

python -m benchmarks.attach [NAME ...] [--cases FOLDER] [--show]

Without --cases it runs the bundled scenarios that hang or are healthy. A folder of cases holds scripts and a
truth.json with each one's name, nproc, family, culprit_ranks, culprit_line and origin_line.
"""

import argparse
import contextlib
import json
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.answers import ANSWERS
from benchmarks.nodes import TORCHRUN, Node, free_port
from elasticboard.events import Finding, FindingRaised, Location
from elasticboard.reading.feed import Feed
from elasticboard.scenarios import SCENARIOS

ATTACH = (sys.executable, "-m", "elasticboard", "attach")
GIVE_UP = 120.0  # seconds
QUIET = 3.0  # seconds in which at most one worker uses the CPU, before a job counts as hung


@dataclass(frozen=True)
class Case:
    name: str
    script: Path
    nodes: int
    nproc: int
    healthy: bool
    culprits: list[int]
    is_the_line: Callable[[Location], bool]

    def judge(self, finding: Finding | None) -> str:
        """`undecided`: it names nobody, where somebody is at fault, and shows where the ranks are."""
        if not finding:
            return "missed"
        if finding.culprits not in (self.culprits, []):
            return "WRONG"
        if finding.culprits != self.culprits:
            return "undecided"
        places = [at for at in finding.locations if not self.culprits or set(at.ranks) & set(self.culprits)]
        return "right" if any(map(self.is_the_line, places)) else "rank only"


def bundled() -> Iterator[Case]:
    for name, answer in ANSWERS.items():
        scenario = SCENARIOS[name]
        # A livelock never stands still, which is what `run` waits for before it attaches.
        if answer.family in ("hang", "healthy") and answer.kind != "livelock" and not scenario.elastic:
            yield Case(
                name,
                scenario.path,
                scenario.nodes,
                scenario.nproc,
                answer.family == "healthy",
                list(answer.culprits),
                lambda at, line=answer.line: line in at.source,
            )


def in_folder(folder: Path) -> Iterator[Case]:
    for case in json.loads((folder / "truth.json").read_text()):
        if case["family"] in ("hang", "healthy"):
            yield Case(
                case["name"],
                (folder / f"{case['name']}.py").resolve(),
                1,
                case["nproc"],
                case["family"] == "healthy",
                case["culprit_ranks"] or [],
                lambda at, lines=(case["culprit_line"], case["origin_line"]): at.line in lines,
            )


def _workers(nodes: list[Node]) -> list[psutil.Process]:
    return [worker for node in nodes for worker in psutil.Process(node.agent.pid).children()]


def _cpu_seconds(workers: list[psutil.Process]) -> dict[int, float]:
    """Returns the CPU time of each worker that has not ended, by pid."""
    used = {}
    for worker in workers:
        with contextlib.suppress(psutil.NoSuchProcess):
            used[worker.pid] = sum(worker.cpu_times()[:2])
    return used


def _wait_until(case: Case, nodes: list[Node]) -> None:
    """A healthy job has its workers; a faulty one has stopped computing, but for one rank at most."""
    deadline, before = time.monotonic() + GIVE_UP, None
    while len(workers := _workers(nodes)) < case.nodes * case.nproc and time.monotonic() < deadline:
        time.sleep(0.1)
    while not case.healthy and time.monotonic() < deadline:
        used = _cpu_seconds(workers)
        if before and sum(seconds - before[pid] > 0.03 for pid, seconds in used.items()) <= 1:
            return
        before = used
        time.sleep(QUIET)


def run(case: Case, folder: Path) -> tuple[str, float, str]:
    """The judgement, the seconds from starting `attach` until every host had spoken, and what one said."""
    log = str(folder / "log")
    flags = (f"--nnodes={case.nodes}", f"--nproc-per-node={case.nproc}", f"--master-port={free_port()}")
    nodes = [
        Node(
            [*TORCHRUN, *flags, f"--node-rank={index}", case.script],
            folder / f"node-{index}.out",
            {"TMPDIR": str(folder)},
            subprocess.PIPE,
        )
        for index in range(case.nodes)
    ]
    attached: list[Node] = []
    try:
        _wait_until(case, nodes)
        began = time.monotonic()
        for index, node in enumerate(nodes):
            attached.append(
                Node([*ATTACH, node.agent.pid, "--board-log", log], folder / f"attach-{index}.out")
            )
        while time.monotonic() - began < GIVE_UP and not all(
            "saw stacks only" in one.output or one.agent.poll() is not None for one in attached
        ):
            time.sleep(0.02)
        seconds = time.monotonic() - began
        if case.healthy:
            faults = [
                f"Exit code {code}:\n{one.output[-2_000:]}"
                for one in (*nodes, *attached)
                if (code := one.agent.wait(GIVE_UP))
            ]
            moment = Feed.open(log).refresh()
            found = [*moment.findings, *(event.finding for event in moment.job.all(FindingRaised))]
            faults += [f"In the log: {item}" for item in found if item.severity == "error"]
            wrong = faults or "ERROR" in attached[0].output
            return "WRONG" if wrong else "right", seconds, "\n".join([attached[0].output, *faults])
        findings = Feed.open(log).refresh().findings
        verdict = next((item for item in findings if item.severity != "info"), None)
        return case.judge(verdict), seconds, attached[0].output
    finally:
        for one in (*attached, *nodes):
            one.send_all(signal.SIGKILL)
            one.agent.communicate()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--cases", type=Path, metavar="FOLDER")
    parser.add_argument("--show", action="store_true", help="print what `attach` printed")
    args = parser.parse_args()
    cases = list(in_folder(args.cases) if args.cases else bundled())
    if unknown := set(args.names) - {case.name for case in cases}:
        parser.error(f"no such hang or healthy case: {', '.join(sorted(unknown))}")
    hangs, healthy, times = [], [], []
    for case in (case for case in cases if case.name in args.names or not args.names):
        with tempfile.TemporaryDirectory() as folder:
            judgement, seconds, printed = run(case, Path(folder))
        (healthy if case.healthy else hangs).append(judgement)
        times += [] if case.healthy else [seconds]
        noise = f"({printed.count('WARNING')} warnings)" * case.healthy
        print(f"{case.name:<30} {judgement:<10} {seconds:4.1f} s {noise}", flush=True)
        if args.show or judgement != "right":
            print(printed, flush=True)
    print("\nhangs: " + ", ".join(f"{hangs.count(word)} {word}" for word in sorted(set(hangs), reverse=True)))
    print(f"healthy: {healthy.count('right')} of {len(healthy)} without an error")
    if times:
        print(f"seconds to the verdict: median {statistics.median(times):.1f}, worst {max(times):.1f}")
    return int(bool({"WRONG", "missed"} & {*hangs, *healthy}))


if __name__ == "__main__":
    sys.exit(main())
