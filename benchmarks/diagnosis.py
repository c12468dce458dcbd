"""Runs the scenarios on real agents and checks each verdict, and how long it took.

python -m benchmarks.diagnosis [NAME ...] [--show] [--log FOLDER]
"""

import argparse
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass

from benchmarks.answers import ANSWERS
from elasticboard.events import Finding, FindingRaised
from elasticboard.feed import Moment
from elasticboard.launcher import Cluster, scenario_plan

GIVE_UP = 200.0  # seconds


@dataclass(frozen=True)
class Result:
    complaint: str
    latency: (
        float | None
    )  # from when the first rank of a hang stood still until a node had printed the verdict
    moment: Moment


def _verdict(moment: Moment) -> Finding | None:
    return next((finding for finding in moment.findings if finding.severity != "info"), None)


def _told(moment: Moment) -> list[FindingRaised]:
    """What a node has printed of the latest round."""
    return [item for item in moment.job.all(FindingRaised) if item.finding.round == moment.job.round_number]


def run(name: str, log: str) -> Result:
    answer, wolves = ANSWERS[name], []
    with Cluster(scenario_plan(name), log, quiet=True) as cluster:
        deadline = time.monotonic() + GIVE_UP
        while cluster.wait(0.1) is None and time.monotonic() < deadline:
            moment = cluster.feed.refresh()
            wolves += [finding for finding in moment.findings if finding.severity == "error"]
            hangs = [item for item in _told(moment) if item.finding.blocking]
            if answer.family == "hang" and hangs and moment.job.round and not moment.job.round.ending:
                # The first verdict is judged, not the one that it might have become.
                latency = hangs[0].time - hangs[0].finding.time
                return Result(answer.complaint(hangs[0].finding), latency, moment)
        moment = cluster.feed.refresh()
    wanted = {"crash": "failed", "hang": "hung"}.get(answer.family, "succeeded")
    if moment.state != wanted:
        return Result(f"the job is {moment.state}", None, moment)
    if answer.family == "healthy":
        return Result(f"error: {wolves[0].summary}" if wolves else "", None, moment)
    return Result(answer.complaint(_verdict(moment)), None, moment)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(ANSWERS))
    parser.add_argument("--show", action="store_true", help="print every finding")
    parser.add_argument("--log", help="keep the logs here")
    args = parser.parse_args()
    if unknown := set(args.names) - ANSWERS.keys():
        parser.error(f"{min(unknown)} is no scenario with an answer")
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.names:
            result = results[name] = run(name, args.log or scratch)
            latency = "" if result.latency is None else f"{result.latency:.1f} s"
            warnings = sum(finding.severity == "warning" for finding in result.moment.findings)
            noise = f"({warnings} warnings)" if ANSWERS[name].family == "healthy" else ""
            print(
                f"{name:<30} {'WRONG' if result.complaint else 'right':<6} {latency:>6} "
                f"{result.complaint}{noise}",
                flush=True,
            )
            for finding in result.moment.findings if args.show or result.complaint else ():
                print(f"    {finding.severity} {finding}", flush=True)
    wrong = sum(bool(result.complaint) for result in results.values())
    print(f"\n{len(results) - wrong} of {len(results)} right")
    if latencies := [result.latency for result in results.values() if result.latency is not None]:
        print(
            f"hang to verdict: median {statistics.median(latencies):.1f} s, worst {max(latencies):.1f} s, "
            f"over {len(latencies)} hangs"
        )
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
