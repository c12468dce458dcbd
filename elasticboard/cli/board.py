"""The commands that show the board: serve and report."""

import argparse

from elasticboard.alerts.flags import add_alert_flags
from elasticboard.alerts.receivers import take_receivers
from elasticboard.cli.printing import complain

SOURCE_HELP = "the log, or dumps or a text log (default: $ELASTICBOARD_LOG, else ./elasticboard-logs)"


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    serve = commands.add_parser("serve", help="serve the board for the jobs of one or more logs")
    serve.add_argument("source", nargs="*", metavar="SOURCE", help=SOURCE_HELP)
    serve.add_argument("--job", metavar="ID", help="the job that the printed URL opens (default: the newest)")
    serve.add_argument("--port", type=int, help="default: 5006, or any free port if that is taken")
    serve.add_argument("--address", help="default: 127.0.0.1. On any other, all access needs the token")
    serve.add_argument("--prefix", default="", metavar="PATH", help="serve under this URL path")
    serve.add_argument(
        "--allow-origin",
        action="append",
        default=[],
        metavar="HOST[:PORT]",
        help="the public name of a reverse proxy in front of the board; may be repeated",
    )
    add_alert_flags(serve.add_argument)
    serve.set_defaults(run=_serve)

    report = commands.add_parser("report", help="write one self-contained HTML file about a job")
    report.add_argument("source", nargs="*", metavar="SOURCE", help=SOURCE_HELP)
    report.add_argument("--job", metavar="ID", help="default: the newest")
    report.add_argument("-o", "--output", metavar="FILE.html", help="default: the job's id with .html")
    report.set_defaults(run=_report)


def _serve(args: argparse.Namespace) -> int:
    from elasticboard.reading.feed import pick_job
    from elasticboard.reading.sources import open_sources
    from elasticboard.server.process import ServeError

    receivers, logs = take_receivers(args.alert), open_sources(args.source)
    entries = [entry for log in logs for entry in log.jobs()]  # a folder that is no log is reported here
    job = pick_job(entries, args.job, " or ".join(log.source for log in logs)) if args.job else None

    from elasticboard.server.standalone import serve

    try:
        serve(
            logs,
            job=job,
            port=args.port,
            address=args.address,
            prefix=args.prefix,
            origins=args.allow_origin,
            receivers=receivers,
            board_url=args.board_url,
            announce=lambda url: print(f"The board is at {url}", flush=True),
        )
    except ServeError as error:
        complain(error)
        return 2
    return 0


def _report(args: argparse.Namespace) -> int:
    from pathlib import Path

    from elasticboard.reading.feed import Feed
    from elasticboard.views.report import report

    feed = Feed.open(args.source, args.job)
    page, path = report(feed.refresh()), Path(args.output or f"{feed.job_id}.html")
    try:
        path.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        complain(f"Cannot write {path}: {error.strerror}.")
        return 2
    print(f"Wrote {path}. It holds source lines, paths and workers' output: read it before you share it.")
    return 0
