"""Implements `elasticboard jobs`, and the note on other jobs that `diagnose` adds."""

import argparse
import contextlib
import shlex
import threading
import time

import msgspec

from elasticboard.cli.printing import clock, complain, json_head, say, say_json, say_table
from elasticboard.events.text import plural
from elasticboard.listing import Listing, Summary, matching
from elasticboard.log import Log, LogError, open_log
from elasticboard.reading.sources import ImportedLog, open_sources

TROUBLE_WIDTH = 100  # characters in the table
OTHERS_SHOWN = 5
OTHERS_TIME = 1.0  # seconds that `diagnose` spends on other jobs at most


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "list the jobs in one or more logs, those in trouble first"
    parser = commands.add_parser("jobs", help=summary, description=summary)
    parser.set_defaults(run=jobs, only="all")
    parser.add_argument(
        "source",
        nargs="*",
        metavar="SOURCE",
        help="logs (default: $ELASTICBOARD_LOG, else ./elasticboard-logs), or dumps or text logs",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--filter",
        default="",
        metavar="WORDS",
        help="only jobs with these in their id, name, state or trouble",
    )
    only = parser.add_mutually_exclusive_group()
    only.add_argument(
        "--live", dest="only", action="store_const", const="live", help="only jobs that are live"
    )
    only.add_argument(
        "--trouble", dest="only", action="store_const", const="trouble", help="only jobs that are in trouble"
    )


def _in_brief(item: Summary) -> str:
    text = " ".join((item.trouble or "").split())
    return text if len(text) <= TROUBLE_WIDTH else f"{text[: TROUBLE_WIDTH - 1]}…"


def _cells(item: Summary) -> list[object]:
    goodput = "-" if item.goodput is None else f"{item.goodput:.0%}"
    started = clock(item.started, date=True)
    return [item.job, item.state, item.round, item.world_size, started, item.step, goodput, _in_brief(item)]


def _as_json(item: Summary, listing: Listing) -> dict[str, object]:
    row = msgspec.structs.asdict(item)
    if isinstance(listing.log_of(item.job), ImportedLog):
        row |= json_head(listing.feed(item.job).refresh())
    return row


def jobs(args: argparse.Namespace) -> int:
    """Prints a row for each job. Exits 2 if one of several logs cannot be read."""
    listing = Listing(*open_sources(args.source))
    summaries = listing.summaries()
    for problem in [*listing.problems, *(item.trouble for item in summaries if item.state == "unreadable")]:
        complain(problem)
    found = matching(summaries, args.filter, args.only)
    if args.json:
        say_json([_as_json(item, listing) for item in found])
    elif found:
        header = ["JOB", "STATE", "VERSION", "WORLD SIZE", "STARTED", "STEP", "GOODPUT", "TROUBLE"]
        say_table(header, [*map(_cells, found)])
    elif summaries:
        say(f"No job matches, of {len(summaries):,}.")
    else:
        say(f"There is no job in {' or '.join(log.source for log in listing.logs)}.")
    return 2 if listing.problems else 0


def others_in_trouble(log: Log, job: str) -> tuple[list[Summary], bool]:
    """Returns the log's other live jobs that are in trouble, and whether there was time to read all."""
    listing, found = Listing(log), []

    def read() -> None:
        with contextlib.suppress(LogError):  # the job that was asked for has been read all the same
            for entry in listing.maybe_live(but=job):
                if (item := listing.summary(entry)).live and item.trouble:
                    found.append(item)

    reader = threading.Thread(target=read, daemon=True)  # a single large job can take many seconds
    reader.start()
    reader.join(OTHERS_TIME)
    read_all, now = not reader.is_alive(), time.time()
    return sorted(found, key=lambda item: item.urgency(now)), read_all


def say_others(others: list[Summary], read_all: bool, sources: list[str]) -> None:
    """Prints what `others_in_trouble` has found. `sources` are as the user named them."""
    # A log's `source` is its URL without the password.
    public = (open_log(item).source if item.startswith("etcd://") else item for item in sources)
    named = "".join(f" {shlex.quote(source)}" for source in public)
    if others:
        say(f"\n{plural(len(others), 'other live job')} {'is' if len(others) == 1 else 'are'} in trouble:")
        for item in others[:OTHERS_SHOWN]:
            say(f"  {item.job} ({item.state}): {_in_brief(item)}")
        say(f"See `elasticboard diagnose{named} --job ID`, or all of them with `elasticboard jobs{named}`.")
    if not read_all:
        say(f"\nThere was no time to read every other job. `elasticboard jobs{named} --live` does.")
