"""The command that says why one job is slower than another."""

import argparse

from elasticboard.cli.printing import say, say_json
from elasticboard.comparison import compare_moments
from elasticboard.reading.naming import open_named


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "say why one job is slower than another, and what differs between them"
    parser = commands.add_parser("compare", help=summary, description=summary)
    parser.set_defaults(run=compare)
    parser.add_argument(
        "first", metavar="JOB", help="the earlier job: its id, the start of that, or its folder"
    )
    parser.add_argument("second", metavar="JOB", help="the job to compare with it")
    parser.add_argument(
        "--source", metavar="SOURCE", help="default: $ELASTICBOARD_LOG, else ./elasticboard-logs"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def compare(args: argparse.Namespace) -> int:
    """Prints the comparison. It exits 0 whichever job is slower."""
    comparison = compare_moments(open_named(args.first, args.source), open_named(args.second, args.source))
    if args.json:
        say_json(comparison)
    else:
        say(str(comparison))
    return 0
