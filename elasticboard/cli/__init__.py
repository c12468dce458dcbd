"""Parses the command line and runs its command. Each command imports the heavy libraries that it needs."""

import argparse
import os
import sys
from typing import NoReturn

from elasticboard.alerts.flags import without_urls
from elasticboard.alerts.receivers import BadReceiver
from elasticboard.cli.printing import complain
from elasticboard.log import LogError
from elasticboard.reading.feed import CommandError
from elasticboard.system.installation import BOARD_MODULES, explain_missing


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(without_urls(message))


def _parser() -> argparse.ArgumentParser:
    from elasticboard.cli import (
        alerts,
        board,
        compare,
        control,
        jobs,
        launch,
        logs,
        observe,
        profile,
        reading,
        retention,
    )

    parser = _Parser(
        prog="elasticboard",
        description="See why a distributed PyTorch job hangs or crashes, and get it training again.",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    commands.add_parser("run", help="run one node; a drop-in for torchrun")
    commands.add_parser("doctor", help="check the nodes before a job; takes torchrun's flags")
    for module in (observe, launch, board, alerts, jobs, reading, logs, compare, control, profile, retention):
        module.add_commands(commands)
    return parser


def main(argv: list[str] | None = None) -> int:
    """Runs a command line, and returns its exit code."""
    argv = sys.argv[1:] if argv is None else argv
    try:
        if argv[:1] == ["run"]:
            from agent_plugin.startup.entry import main as run

            run(argv[1:])
        if argv[:1] == ["doctor"]:
            from elasticboard.cli import doctor

            doctor.main(argv[1:])
        if argv[:1] == ["kube-supervisor"]:  # what KubeCluster runs in a pod
            from elasticboard.launcher.kube.main import main as supervise

            supervise(*argv[1:2])
        args = _parser().parse_args(argv or ["--help"])
        return int(args.run(args))
    except CommandError as error:
        complain(error)
        return 1
    except (LogError, BadReceiver) as error:
        complain(error)
        return 2
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in BOARD_MODULES:
            raise
        complain(explain_missing(package))
        return 2
    except BrokenPipeError:  # `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130
