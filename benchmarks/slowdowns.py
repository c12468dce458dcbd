"""Measures how soon a loss of a tenth of each step is named with its line, and counts false alarms.

python -m benchmarks.slowdowns [NAME ...] [--busy N] [--show] [--keep FOLDER]

Each case is a real job of `slow_steps.py`. With `--busy`, N processes burn CPU in spells of a few seconds
meanwhile. A slow-down may then be missed, but no verdict may be wrong.
"""

import argparse
import contextlib
import re
import statistics
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path

from benchmarks import cases
from benchmarks.truth import Case
from elasticboard import events as ev

WITHIN = 30.0  # seconds
MISSES = ("no finding", "no line", "too late")
WORDS = {
    "data": "data",
    "forward": "forward",
    "logging": "outside",
    "sorting": "outside",
    "gc": "garbage",
    "growing": "and slower",
}
BURNER = """
import time
time.sleep(12)
while True:
    until = time.monotonic() + 15
    while time.monotonic() < until:
        pass
    time.sleep(5)
"""


def _case(name: str, words: str) -> Case:
    trouble, who = words.split()[0], re.search(r"--who=(\d)", words)
    if trouble not in WORDS:
        return Case(name, 3, "healthy", "slow_steps.py", (*words.split(), "--seconds=30"), worst="info")
    return Case(
        name,
        3,
        "silent",
        "slow_steps.py",
        tuple(words.split()),
        culprit_ranks=[int(who[1])] if who else None,
        must_mention=(WORDS[trouble], f"# slow {trouble}", *(["take turns"] if "turns" in words else [])),
    )


CASES = {
    name: _case(name, words)
    for name, words in {
        "data_one": "data --who=1",
        "data_all_loader": "data --loader",
        "forward_one": "forward --who=2",
        "forward_all": "forward",
        "logging_one": "logging --who=0",
        "gc_all": "gc",
        "gc_turns": "gc --who=turns",
        "data_turns": "data --who=turns",
        "data_one_from_start": "data --who=1 --after=0 --loader",
        "gc_turns_from_start": "gc --who=turns --after=0",
        "data_turns_from_start": "data --who=turns --after=0",
        "growing": "growing",
        "data_one_10ms": "data --who=1 --step=0.01",
        "logging_all_10ms": "logging --step=0.01",
        "data_one_1s": "data --who=1 --step=1 --after=10",
        "forward_turns_1s": "forward --who=turns --step=1 --after=10",
        "sorting_one_1s": "sorting --who=1 --step=1 --after=10",
        "healthy": "none",
        "healthy_10ms": "none --step=0.01 --loader",
        "healthy_1s": "none --step=1",
        "healthy_lengths": "lengths",
        "healthy_curriculum": "curriculum",
        "healthy_warm_up": "warm-up --after=0",
        "healthy_pauses": "pauses",
    }.items()
}


@contextlib.contextmanager
def busy_machine(processes: int) -> Iterator[None]:
    burners = [subprocess.Popen([sys.executable, "-c", BURNER]) for _ in range(processes)]
    try:
        yield
    finally:
        for burner in burners:
            burner.kill()
            burner.wait()


def seconds_to_verdict(result: cases.Result) -> float | None:
    """Returns the time from the script's own word that its trouble begins to the first warning."""
    onset = re.search(r'"onset": ([\d.]+)', result.output)
    raised = [record.time for record in result.records if isinstance(record, ev.FindingRaised)]
    return raised[0] - float(onset[1]) if onset and raised else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--busy", type=int, default=0, metavar="N", help="processes that burn CPU")
    parser.add_argument("--show", action="store_true", help="print the findings of right cases too")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep each case's log in FOLDER/NAME")
    args = parser.parse_args()
    if unknown := set(args.names) - CASES.keys():
        parser.error(f"there is no case {min(unknown)}")
    found, missed, wrong = [], 0, 0
    for case in (CASES[name] for name in args.names or CASES):
        with tempfile.TemporaryDirectory() as scratch, busy_machine(args.busy):
            result = cases.run(case, Path(__file__).parent, (args.keep or Path(scratch)) / case.name)
        seconds, first = seconds_to_verdict(result), result.seen.first
        remark = result.complaint or ("too late" if seconds and seconds > WITHIN else "")
        if "does not mention" in remark and first and not first.locations:
            remark = "no line"
        missed += remark in MISSES
        wrong += remark not in ("", *MISSES)
        if seconds and not remark:
            found.append(seconds)
        print(f"{case.name:<24} {f'{seconds:.1f} s' if seconds else '':>7}  {remark or 'right'}", flush=True)
        if first and (args.show or remark):
            print(textwrap.indent(str(first), "    "), flush=True)
    print(
        f"\n{len(found)} found within {WITHIN:g} s, {missed} missed, {wrong} wrong verdicts or false alarms"
    )
    if found:
        print(f"onset to verdict: median {statistics.median(found):.1f} s, worst {max(found):.1f} s")
    return int(bool(wrong or (missed and not args.busy)))


if __name__ == "__main__":
    sys.exit(main())
