"""The command that records a few steps of a running job with torch.profiler."""

import argparse
import re

from elasticboard.cli.printing import complain, say
from elasticboard.events.profiling import DEFAULT_PROFILED_STEPS, MOST_PROFILED_RANKS, MOST_PROFILED_STEPS
from elasticboard.reading.feed import Feed
from elasticboard.reading.profiles import profile


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "record a few steps with torch.profiler, for Perfetto"
    parser = commands.add_parser(
        "profile",
        help=summary,
        description=f"{summary}; prints the traces' paths, and exits 1 if one is missing",
    )
    parser.set_defaults(run=record)
    parser.add_argument(
        "--rank",
        type=_ranks,
        action="extend",
        metavar="R",
        help="a rank, or several as in 0,8-11; may be repeated (default: 0)",
    )
    parser.add_argument(
        "--steps",
        type=_steps,
        default=DEFAULT_PROFILED_STEPS,
        metavar="N",
        help=f"how many steps, at most {MOST_PROFILED_STEPS} (default: %(default)s)",
    )
    parser.add_argument(
        "--source", metavar="SOURCE", help="default: $ELASTICBOARD_LOG, else ./elasticboard-logs"
    )
    parser.add_argument("--job", metavar="ID", help="default: the newest")


def _ranks(text: str) -> list[int]:
    ranks: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*", part)
        run = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not run:
            raise argparse.ArgumentTypeError(f"{text!r} is not a rank, or a list such as 0,8-11")
        if len(ranks) + len(run) > MOST_PROFILED_RANKS:
            raise argparse.ArgumentTypeError(f"at most {MOST_PROFILED_RANKS} ranks are profiled at once")
        ranks += run
    return ranks


def _steps(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not 1 <= int(text) <= MOST_PROFILED_STEPS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of steps from 1 to {MOST_PROFILED_STEPS}")
    return int(text)


def record(args: argparse.Namespace) -> int:
    """Prints each trace's path on stdout, and all else on stderr."""
    traces = profile(Feed.open(args.source, args.job), args.rank or [0], args.steps, origin="cli")
    for trace in traces:
        if trace.path:
            say(f"{trace.host}:{trace.path}" if trace.host else str(trace.path))
        for remark in trace.remarks:
            complain(remark)
    if any(trace.path for trace in traces):
        complain("Open a trace at https://ui.perfetto.dev.")
    return int(not all(trace.path for trace in traces))
