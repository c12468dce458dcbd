"""The command that prints what a job's workers have printed."""

import argparse
import itertools
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable

from elasticboard.cli.printing import clock, complain, say
from elasticboard.events.codec import encode
from elasticboard.log.output import Line
from elasticboard.reading.feed import Feed
from elasticboard.reading.output import OutputCursor, Pattern, check_choice

FOLLOW_EVERY = 0.25  # seconds
LAST_WRITES = 1.0  # seconds after a job's end in which its nodes may still store output
LINES_A_WRITE = 1_000


def _count(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 10):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of up to nine digits")
    return int(text)


def _pattern(text: str) -> Pattern:
    try:
        return Pattern(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "print what the workers have printed"
    parser = commands.add_parser("logs", help=summary, description=summary)
    parser.set_defaults(run=logs)
    add = parser.add_argument
    add("source", nargs="?", metavar="SOURCE", help="default: $ELASTICBOARD_LOG, else ./elasticboard-logs")
    add("--job", metavar="ID", help="default: the newest")
    add("--rank", type=_count, metavar="R", help="default: all")
    add("--round", type=_count, metavar="N", help="the rendezvous version, counted from 1 (default: all)")
    add("--grep", type=_pattern, metavar="PATTERN", help="only lines that match this regular expression")
    add("--follow", "-f", action="store_true", help="go on until the job or the round ends")
    add("--tail", type=_count, metavar="N", help="begin with the last N lines")
    add("--timestamps", "-t", action="store_true", help="print each line's time")
    add("--json", action="store_true", help="print one object a line")


def _as_json(line: Line) -> str:
    fields = ("time", "round", "rank", "stream", "text")
    return encode({name: getattr(line, name) for name in fields}).decode()


def _formatter(args: argparse.Namespace) -> Callable[[Line], str]:
    """Returns the function that writes a line, after whichever of its round and rank were not chosen."""
    if args.json:
        return _as_json
    labels = ["v{0.round}"] * (args.round is None) + ["rank {0.rank}"] * (args.rank is None)
    template = (f"[{' '.join(labels)}] " if labels else "") + "{0.text}"
    if args.timestamps:
        return lambda line: f"{clock(line.time, date=True)} {template.format(line)}"
    return template.format


def _print(lines: Iterable[Line], args: argparse.Namespace) -> None:
    texts = map(_formatter(args), lines)
    while batch := list(itertools.islice(texts, LINES_A_WRITE)):
        if args.json:
            sys.stdout.buffer.write("\n".join([*batch, ""]).encode())
            sys.stdout.buffer.flush()
        else:
            say("\n".join(batch))


def logs(args: argparse.Namespace) -> int:
    """Prints the output of the chosen ranks and rounds, and with --follow what comes until they end."""
    feed = Feed.open(args.source, args.job)
    moment = feed.refresh()
    moment.require_readable()
    is_last = not args.follow or moment.finished or bool(moment.job.imported)
    try:
        if is_last:  # otherwise the rank or the round may yet come
            check_choice(moment.job, args.rank, args.round)
    except ValueError as error:
        complain(error)
        return 2
    cursor = OutputCursor(moment.output.folder, args.rank, args.round, args.grep)
    moment = moment if args.round is None else moment.with_round(args.round)
    if args.tail is not None:
        cursor.skip_to_last(args.tail)
    lines = cursor.read(moment.job, is_last)
    _print(lines if args.tail is None else deque(lines, args.tail), args)
    while not is_last:
        is_last = moment.finished or (args.round is not None and moment.job.round_number > args.round)
        time.sleep(LAST_WRITES if is_last else FOLLOW_EVERY)
        moment = feed.refresh()
        _print(cursor.read(moment.job, is_last), args)
    if not cursor.found_output:
        complain(f"{feed.job_id} has no such output: nothing was printed, or it was not stored.")
    elif not (moment.output.folder and moment.output.folder.rounds()):
        complain("this log has only the last 2 kB of each rank's output.")
    return 0
