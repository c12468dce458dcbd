"""Runs the scenarios on real agents and checks each verdict, and how long it took.

python -m benchmarks.diagnosis [NAME ...] [--show] [--log FOLDER]
"""

import argparse
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass

from benchmarks.answers import ANSWERS, Answer, false_alarm, verdict
from elasticboard.events import Finding, FindingRaised, Record
from elasticboard.launcher import Cluster, scenario_plan
from elasticboard.reading.feed import Moment

GIVE_UP = 200.0  # seconds


@dataclass(frozen=True)
class Result:
    complaint: str
    latency: float | None  # seconds from when a hang's first rank stood still until the verdict was printed
    moment: Moment  # the one that was judged
    records: list[Record]  # all that a live reader saw, until the cluster was closed


def _told_hang(answer: Answer, moment: Moment) -> FindingRaised | None:
    """The first verdict on a standstill that a node has printed in the round that is going on."""
    round = moment.job.round
    if not round or round.ending:
        return None
    told = (item for item in moment.job.all(FindingRaised) if item.finding.round == round.number)
    return next((item for item in told if answer.is_judged(item.finding)), None)


def _complaint_at_the_end(answer: Answer, moment: Moment, ever: list[Finding]) -> str:
    if moment.state != answer.state:
        return f"the job is {moment.state}"
    if answer.family == "healthy":
        return false_alarm(ever, moment.findings, answer.worst)
    return answer.complaint(verdict(moment.findings))


def run(name: str, log: str) -> Result:
    """Runs one scenario to its end, or to the first verdict if it is a hang, and judges it."""
    answer, ever, records, hang = ANSWERS[name], [], [], None
    with Cluster(scenario_plan(name), log, quiet=True) as cluster:
        reader = cluster.feed.log.reader(cluster.feed.job_id)
        deadline = time.monotonic() + GIVE_UP
        ended = False
        while not (ended or hang):
            ended = cluster.wait(0.1) is not None or time.monotonic() > deadline
            records += reader.poll().records
            moment = cluster.feed.refresh()
            ever += moment.findings
            if answer.family == "hang":
                hang = _told_hang(answer, moment)
    records += reader.poll().records
    if hang:  # the first verdict is judged, not the one that it might have become
        return Result(answer.complaint(hang.finding), hang.time - hang.finding.time, moment, records)
    return Result(_complaint_at_the_end(answer, moment, ever), None, moment, records)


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
