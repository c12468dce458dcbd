"""The commands that start a cluster: launch and demo."""

import argparse
import contextlib
import os
import signal
import threading
from typing import get_args

from agent_plugin.startup.flags import (
    GPU_TIMING_HELP,
    NO_METRICS_HELP,
    NO_OUTPUT_HELP,
    ON_BAD_NODE_HELP,
    SAVE_TIMEOUT_HELP,
    STOP_ON_REPEAT_HELP,
)
from elasticboard.alerts.flags import add_alert_flags
from elasticboard.alerts.receivers import take_receivers
from elasticboard.cli import schedulers
from elasticboard.cli.printing import complain, say, say_table
from elasticboard.events import DEFAULT_HANG_TIMEOUT, DEFAULT_SAVE_TIMEOUT, OnBadNode, OnHang

INTERRUPTED = 128 + signal.SIGINT  # the exit code after Ctrl-C, as in a shell


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    demo_parser = commands.add_parser("demo", help="train a bundled scenario, with the dashboard")
    demo_parser.set_defaults(run=demo)
    demo_parser.add_argument("scenario", nargs="?", metavar="SCENARIO", default="train")
    demo_parser.add_argument("--list", action="store_true", help="list the scenarios")

    parser = commands.add_parser(
        "launch",
        allow_abbrev=False,
        help="run your script on several nodes, here or through a scheduler, with the dashboard",
    )
    parser.set_defaults(run=launch)
    parser.add_argument("--nodes", type=int, default=2, metavar="N", help="default: 2")
    parser.add_argument("--min-nodes", type=int, metavar="A", help="default: 1")
    parser.add_argument("--max-nodes", type=int, metavar="B", help="default: 8, or as many as have GPUs")
    parser.add_argument(
        "--spares", type=int, default=0, metavar="S", help="more agents, which wait to step in"
    )
    parser.add_argument(
        "--nproc-per-node", "--nproc_per_node", type=int, metavar="P", help="default: --gpus-per-node, or 1"
    )
    parser.add_argument(
        "--max-restarts", "--max_restarts", type=int, default=3, metavar="R", help="default: 3"
    )
    parser.add_argument("--on-hang", choices=get_args(OnHang), default="report")
    parser.add_argument("--hang-timeout", type=float, default=DEFAULT_HANG_TIMEOUT, metavar="S")
    parser.add_argument(
        "--on-bad-node", choices=get_args(OnBadNode), default="exclude", help=ON_BAD_NODE_HELP
    )
    parser.add_argument("--stop-on-repeat", action="store_true", help=STOP_ON_REPEAT_HELP)
    parser.add_argument(
        "--save-timeout", type=float, default=DEFAULT_SAVE_TIMEOUT, metavar="S", help=SAVE_TIMEOUT_HELP
    )
    parser.add_argument("--warm-spares", action="store_true")
    parser.add_argument("--gpu-timing", action="store_true", help=GPU_TIMING_HELP)
    parser.add_argument("--no-output", action="store_true", help=NO_OUTPUT_HELP)
    parser.add_argument("--no-metrics", action="store_true", help=NO_METRICS_HELP)
    parser.add_argument("--rdzv-conf", "--rdzv_conf", default="", metavar="KEY=VALUE,…")
    parser.add_argument("--name", default="", help="the job's name (default: the script's)")
    add_alert_flags(parser.add_argument)
    for each in (demo_parser, parser):
        each.add_argument(
            "--board-log", metavar="SOURCE", help="default: $ELASTICBOARD_LOG, else ./elasticboard-logs"
        )
        each.add_argument("--no-dashboard", action="store_true")
        each.add_argument("--port", type=int, metavar="P", help="the dashboard's")
        each.add_argument("--address", metavar="A", help="the dashboard's (default: loopback)")
    schedulers.add_flags(parser)
    parser.add_argument("script")
    parser.add_argument("args", nargs=argparse.REMAINDER)


def demo(args: argparse.Namespace) -> int:
    """Runs a bundled scenario, or lists them."""
    from elasticboard.scenarios import SCENARIOS

    if args.list:
        say_table(
            ["SCENARIO", "NODES", "RANKS", "WHAT HAPPENS"],
            [[name, item.nodes, item.nodes * item.nproc, item.title] for name, item in SCENARIOS.items()],
        )
        return 0
    return _run(args, scenario=args.scenario)


def launch(args: argparse.Namespace) -> int:
    if args.nproc_per_node is None:
        args.nproc_per_node = args.gpus_per_node or 1
    return _run(args, scenario=None)


def _is_interactive() -> bool:
    """Whether this runs in the foreground of a terminal, where a person can press Ctrl-C."""
    if not (os.isatty(0) and os.isatty(1)):
        return False
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:  # a wrapper has made the terminal, and passes signals on itself
        return True


def _run(args: argparse.Namespace, scenario: str | None) -> int:
    """Runs a cluster and its dashboard until the job ends, and returns the exit code."""
    from elasticboard.launcher import Cluster, LaunchError, Plan, scenario_plan
    from elasticboard.launcher.submission import Submission
    from elasticboard.server.process import Dashboard

    for number in (signal.SIGINT, signal.SIGTERM):  # a shell starts background jobs with SIGINT ignored
        signal.signal(number, signal.default_int_handler)
    with contextlib.ExitStack() as stack:
        try:
            options = {name: getattr(args, name) for name in Plan.__struct_fields__ if hasattr(args, name)}
            options = {name: value for name, value in options.items() if value is not None}
            options["args"] = tuple(options.get("args", ()))
            plan = scenario_plan(scenario) if scenario else Plan(**options)
            receivers = () if scenario else take_receivers(args.alert, args.script)
            board_url = "" if scenario else args.board_url
            cluster: Cluster | Submission
            if not scenario:
                schedulers.check_flags(args)
            if scenario or args.on == "local":
                cluster = stack.enter_context(Cluster(plan, args.board_log, receivers=receivers))
            else:
                cluster = schedulers.prepare(args, plan, receivers)
                if args.dry_run:
                    print(cluster.preview(), end="")
                    return 0
                schedulers.submit(args, cluster, stack)
            cluster.link_alerts_to(board_url)
            feed = cluster.feed
            say(f"Job {feed.job_id} is logged in {feed.log.source}")
            if not scenario and args.no_wait:
                return 0
            if not args.no_dashboard:
                board = stack.enter_context(
                    Dashboard(feed.log.location, job=feed.job_id, port=args.port, address=args.address)
                )
                say(f"Dashboard: {board.url}")
                cluster.link_alerts_to(board_url or board.url)
        except (LaunchError, ValueError, OSError) as error:
            complain(error)
            return 2
        code = cluster.wait() or 0
        if not args.no_dashboard and (scenario or _is_interactive()):
            with contextlib.suppress(KeyboardInterrupt):
                say(f"The job has ended. The dashboard stays until Ctrl-C: {board.url}")
                threading.Event().wait()
            if scenario:
                return INTERRUPTED  # a demo has no other end, and many are meant to fail
        return code
