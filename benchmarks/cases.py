"""Runs the cases of a truth.json under `elasticboard run --standalone`, and judges each verdict.

python -m benchmarks.cases TRUTH [NAME ...] [--jobs N] [--keep FOLDER] [--show]

The scripts lie beside TRUTH. benchmarks/truth.py has its fields, and says what counts as right.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import msgspec

from benchmarks import truth
from benchmarks.nodes import ELASTICBOARD, Node
from benchmarks.truth import Case, Observed
from elasticboard import events as ev
from elasticboard.log import LogError
from elasticboard.reading.feed import Feed

GIVE_UP = 120.0  # seconds; the longest healthy case takes about 50 on an idle machine
POLL = 0.2  # seconds; more often than a node writes its pulse, so that none is missed


@dataclass(frozen=True)
class Result:
    complaint: str
    seen: Observed
    records: list[ev.Record]  # all that a live reader saw
    output: str  # of the agent and its workers


def _start(case: Case, scripts: Path, log: Path, scratch: Path) -> Node:
    command = [
        *ELASTICBOARD,
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={case.nproc}",
        f"--board-log={log}",
        f"--board-name={case.name}",
        *case.torchrun_args,
        scripts / case.file,
        *case.args,
    ]
    env = {"TMPDIR": str(scratch), "CUDA_VISIBLE_DEVICES": "", **case.env}
    stdin = subprocess.PIPE if case.needs_open_stdin else subprocess.DEVNULL
    return Node(command, log / "output.txt", env, stdin, cwd=scratch)


def _wait_for_job(node: Node, log: Path, deadline: float) -> Feed:
    while True:
        running = node.agent.poll() is None
        if any(log.glob("*/job.json")):
            return Feed.open(log)
        if not running or time.monotonic() > deadline:
            raise LogError(f"The agent has logged no job. Its last output: {node.output[-500:]}")
        time.sleep(POLL)


def _first_raised(records: list[ev.Record]) -> ev.FindingRaised | None:
    raised = (record for record in records if isinstance(record, ev.FindingRaised))
    return next((record for record in raised if record.finding.severity != "info"), None)


def run(case: Case, scripts: Path, log: Path, give_up: float = GIVE_UP) -> Result:
    """Runs one case to its end, or to its first verdict if it would not end, and judges it."""
    log.mkdir(parents=True)
    deadline = time.monotonic() + give_up
    records: list[ev.Record] = []
    ever: dict[tuple[str, str], ev.Finding] = {}
    with tempfile.TemporaryDirectory(prefix="case-", ignore_cleanup_errors=True) as scratch:
        node = _start(case, scripts.resolve(), log.resolve(), Path(scratch))
        try:
            feed = _wait_for_job(node, log, deadline)
            reader = feed.log.reader(feed.job_id)
            while True:
                ended = node.agent.poll() is not None or time.monotonic() > deadline
                records += reader.poll().records
                moment = feed.refresh()
                for finding in moment.findings:
                    ever.setdefault((finding.key, finding.severity), finding)
                first = _first_raised(records)
                if ended or (first and case.family in ("hang", "silent")):
                    break
                time.sleep(POLL)
        finally:
            node.kill()
    logged = [record.finding for record in records if isinstance(record, ev.FindingRaised)]
    seen = Observed(
        first=first.finding if first else None,
        latency=case.latency(first.finding, first.time, records) if first else None,
        ever=[*logged, *ever.values()],
        at_end=moment.findings,
        succeeded=node.agent.returncode == 0,
    )
    return Result(case.complaint(seen), seen, records, node.output)


def report(case: Case, result: Result, show: bool) -> str:
    """Returns a line on a case, and its findings in full if it is wrong or `show` is set."""
    seen = result.seen
    seconds = "" if seen.latency is None else f"{seen.latency:.1f} s"
    remark = result.complaint or (seen.first.kind if seen.first else "")
    lines = [f"{case.name:<34} {'WRONG' if result.complaint else 'right':<6} {seconds:>7}  {remark}"]
    if not (show or result.complaint):
        return lines[0]
    details = [f"first: {seen.first.severity} {seen.first}"] if seen.first else []
    for finding in seen.at_end:
        if str(finding) != str(seen.first):
            details.append(f"last: {finding.severity}{'' if finding.active else ', resolved'} {finding}")
    if case.notes:
        details.append(f"notes: {case.notes}")
    if result.complaint and not seen.first:
        details.append(f"output: {result.output[-600:]}")
    return "\n".join([*lines, *(textwrap.indent(detail, "    ") for detail in details)])


def run_all(cases: list[Case], scripts: Path, logs: Path, args: argparse.Namespace) -> list[Result]:
    def run_and_print(case: Case) -> Result:
        result = run(case, scripts, logs / case.name, args.give_up)
        print(report(case, result, args.show), flush=True)
        return result

    pool = ThreadPoolExecutor(args.jobs)
    try:
        return list(pool.map(run_and_print, cases))
    finally:
        pool.shutdown(cancel_futures=True)  # after Ctrl-C, only those that have begun are finished


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("truth", type=Path, metavar="TRUTH")
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    parser.add_argument("--jobs", type=int, default=1, help="cases at once (default: 1)")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep each case's log in FOLDER/NAME")
    parser.add_argument("--show", action="store_true", help="print the findings of right cases too")
    parser.add_argument("--give-up", type=float, default=GIVE_UP, metavar="S", help="seconds for one case")
    args = parser.parse_intermixed_args()
    try:
        known = truth.load(args.truth)
    except (OSError, msgspec.DecodeError) as error:
        parser.error(f"cannot read {args.truth}: {error}")
    if unknown := set(args.names) - known.keys():
        parser.error(f"{args.truth} has no case {min(unknown)}")
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")
    cases = [known[name] for name in dict.fromkeys(args.names or known)]
    if args.keep and (taken := [case.name for case in cases if (args.keep / case.name).exists()]):
        parser.error(f"{args.keep / taken[0]} exists already")
    with tempfile.TemporaryDirectory() as scratch:
        results = run_all(cases, args.truth.parent, args.keep or Path(scratch), args)
    right = [(case, result) for case, result in zip(cases, results, strict=True) if not result.complaint]
    print(f"\n{len(right)} of {len(cases)} right")
    hangs = [result.seen.latency for case, result in right if case.family == "hang"]
    if hangs:
        print(
            f"hang to right verdict: median {statistics.median(hangs):.1f} s, worst {max(hangs):.1f} s, "
            f"over {len(hangs)} hangs"
        )
    return int(len(right) < len(cases))


if __name__ == "__main__":
    sys.exit(main())
