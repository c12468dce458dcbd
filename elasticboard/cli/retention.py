"""The commands that copy and delete jobs."""

import argparse
import re

from elasticboard.cli.printing import say
from elasticboard.events import Event
from elasticboard.events.text import format_duration, plural
from elasticboard.log import LogError, open_log
from elasticboard.reading.feed import Feed

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_SOURCE = "default: $ELASTICBOARD_LOG, else ./elasticboard-logs"


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("export", help="copy a job to a folder")
    parser.set_defaults(run=export)
    parser.add_argument("source", nargs="?", metavar="SOURCE", help=_SOURCE)
    parser.add_argument("--job", metavar="ID", help="default: the newest")
    parser.add_argument("-o", "--output", metavar="DIR", required=True, help="the log folder to put it in")

    parser = commands.add_parser("prune", help="delete old finished jobs")
    parser.set_defaults(run=prune)
    parser.add_argument("source", nargs="?", metavar="SOURCE", help=_SOURCE)
    parser.add_argument(
        "--older-than", type=_age, metavar="AGE", required=True, help="since the job's end, such as 12h or 7d"
    )
    parser.add_argument("--lost", action="store_true", help="also jobs that fell silent without an end")
    parser.add_argument("--dry-run", action="store_true", help="only list what would be deleted")


def _age(text: str) -> float:
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhdw])", text.strip())):
        raise argparse.ArgumentTypeError(f"{text!r} is not an age such as 90m, 12h or 7d")
    return float(match[1]) * _UNITS[match[2]]


def export(args: argparse.Namespace) -> int:
    """Copies a job to a folder."""
    from elasticboard.log.export import export

    feed = Feed.open(args.source, args.job)
    folder, batch = export(feed.log, feed.job_id, args.output)
    events = sum(isinstance(record, Event) for record in batch.records)
    skipped = f", without {plural(batch.damaged, 'damaged line')}" if batch.damaged else ""
    say(f"Copied {plural(events, 'event')} to {folder}{skipped}.")
    return 0


def prune(args: argparse.Namespace) -> int:
    """Deletes old finished jobs. Exits 2 if one could not be read or deleted; the others are still pruned."""
    log, deleted, failed = open_log(args.source), 0, 0
    entries, verb = log.jobs(), "Would delete" if args.dry_run else "Deleted"
    for entry in entries:
        try:
            moment = Feed(log, entry.id).refresh()
            job, age = moment.job, moment.now - (moment.job.heard or entry.created)
            over = moment.finished or (args.lost and job.is_silent(moment.now))
            if over and age >= args.older_than:
                if not args.dry_run:
                    log.remove(entry.id)
                deleted += 1
                say(f"{verb} {entry.id} ({job.outcome(moment.now) or 'lost'} {format_duration(age)} ago)")
        except LogError as error:
            failed += 1
            say(f"Kept {entry.id}: {error}")
    say(f"{verb} {deleted:,} of {plural(len(entries), 'job')} in {log.source}.")
    return 2 if failed else 0
