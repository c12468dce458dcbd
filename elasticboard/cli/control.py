"""The commands that act on a running job."""

import argparse

from elasticboard.cli.printing import say
from elasticboard.reading.feed import Feed


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    for verb, summary in (
        ("scale", "change the number of nodes"),
        ("kill", "kill a node and its workers"),
        ("restart", "restart a node, or all workers"),
        ("drain", "let a node leave cleanly"),
        ("exclude", "keep a node out of the job until it is readmitted"),
        ("readmit", "let an excluded node back in"),
        ("save", "have the script save now, through the function that it gave to eb.on_save"),
        ("stop", "stop the job"),
    ):
        parser = commands.add_parser(verb, help=summary, description=f"{summary}; exits 1 if it is refused")
        parser.set_defaults(run=send, verb=verb, node="", count=0)
        if verb == "scale":
            parser.add_argument("count", type=_count, metavar="N")
        elif verb not in ("save", "stop"):
            parser.add_argument("node", metavar="NODE", nargs="?" if verb == "restart" else None, default="")
        parser.add_argument(
            "--source", metavar="SOURCE", help="default: $ELASTICBOARD_LOG, else ./elasticboard-logs"
        )
        parser.add_argument("--job", metavar="ID", help="default: the newest")


def _count(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of nodes") from None


def send(args: argparse.Namespace) -> int:
    """Sends the command, waits for it, and prints its result."""
    say(Feed.open(args.source, args.job).run(args.verb, args.node, args.count, origin="cli").describe())
    return 0
