"""The commands for jobs that something else has launched: watch and attach."""

import argparse
from collections.abc import Callable
from dataclasses import replace

from agent_plugin.observer.errors import CannotObserve
from agent_plugin.observer.options import Options
from agent_plugin.startup.flags import (
    GPU_TIMING_HELP,
    NO_METRICS_HELP,
    NO_OUTPUT_HELP,
    add_shared,
    disable_metrics,
    enable_gpu_timing,
)
from elasticboard.alerts.flags import add_alert_flags
from elasticboard.alerts.receivers import take_receivers
from elasticboard.cli.printing import complain, say


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "run any launcher's command with probes in its ranks"
    usage = "%(prog)s [options] -- COMMAND ..."
    watching = commands.add_parser("watch", help=summary, description=summary, usage=usage)
    watching.set_defaults(run=_with_options(watch))
    watching.add_argument("--gpu-timing", action="store_true", help=GPU_TIMING_HELP)
    watching.add_argument("--no-output", action="store_true", help=NO_OUTPUT_HELP)
    watching.add_argument("--no-metrics", action="store_true", help=NO_METRICS_HELP)
    add_alert_flags(watching.add_argument)
    watching.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="with its arguments")
    summary = "diagnose a job that is running now, from its stacks"
    attaching = commands.add_parser("attach", help=summary, description=summary)
    attaching.set_defaults(run=_with_options(attach))
    attaching.add_argument(
        "pid",
        nargs="?",
        type=_number,
        metavar="PID",
        help="the launcher's (default: the one job on this host)",
    )
    attaching.add_argument("--once", action="store_true", help="exit after the first verdict")
    attaching.add_argument(
        "--first-rank",
        type=_number,
        metavar="N",
        help="this host's lowest rank, for mp.spawn on several hosts",
    )
    attaching.add_argument("--world-size", type=_number, metavar="N", help="the job's, for the same case")
    for parser in (watching, attaching):
        add_shared(parser.add_argument)


def _number(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 10):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of up to nine digits")
    return int(text)


def _with_options(
    command: Callable[[argparse.Namespace, Options], int],
) -> Callable[[argparse.Namespace], int]:
    """Wraps a command so that it gets the shared options. CannotObserve becomes one line and an exit code."""

    def run(args: argparse.Namespace) -> int:
        try:
            return command(args, Options(args.board_log, args.board_name, args.board_node, args.hang_timeout))
        except CannotObserve as error:
            complain(error)
            return error.exit_code

    return run


def watch(args: argparse.Namespace, options: Options) -> int:
    """Runs a command under `watch`, and exits as the command did."""
    from agent_plugin.watch import main

    if args.gpu_timing:
        enable_gpu_timing()
        options = replace(options, gpu_timing=True)
    options = replace(options, no_output=args.no_output)
    if args.no_metrics:
        disable_metrics()
        options = replace(options, no_metrics=True)
    words = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not words:
        raise CannotObserve("Give a command, as in `elasticboard watch -- torchrun train.py`.")
    receivers = take_receivers(args.alert, words[0])
    main.watch(words, replace(options, receivers=receivers, board_url=args.board_url))


def attach(args: argparse.Namespace, options: Options) -> int:
    from agent_plugin.attach import main

    return main.attach(main.find(args.pid, args.first_rank, args.world_size, say), args.once, options, say)
