"""`launch --on`: the flags that all schedulers share, and the table of those schedulers."""

import argparse
import contextlib
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from elasticboard.cli import on_kubernetes, on_slurm
from elasticboard.cli.printing import say

if TYPE_CHECKING:
    from elasticboard.alerts.receivers import Receiver
    from elasticboard.launcher import Plan
    from elasticboard.launcher.config import SupervisorConfig
    from elasticboard.launcher.submission import Submission


class SchedulerFlags(Protocol):
    """A module that gives `launch` one scheduler. Importing it must cost next to nothing."""

    def add_flags(self, group: "argparse._ArgumentGroup") -> None:
        """Adds the flags that only this scheduler takes."""

    def submission(self, args: argparse.Namespace, config: "SupervisorConfig") -> "Submission":
        """Returns the handle on a new job, not yet submitted. Raises ValueError or LaunchError."""


SCHEDULERS: dict[str, SchedulerFlags] = {"slurm": on_slurm, "kubernetes": on_kubernetes}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--on", choices=["local", *SCHEDULERS], default="local", help="where the nodes run (default: local)"
    )
    shared = parser.add_argument_group("on a scheduler")
    shared.add_argument("--gpus-per-node", type=int, default=0, metavar="G", help="default: none")
    shared.add_argument(
        "--max-requeues",
        type=int,
        metavar="R",
        help="of a node that is preempted or out of time (default: 20)",
    )
    shared.add_argument("--dry-run", action="store_true", help="print what would be submitted")
    shared.add_argument("--no-wait", action="store_true", help="return once the job is submitted")
    shared.add_argument("--no-detach", action="store_true", help="stop the job when this command ends")
    owners = {action: list(SCHEDULERS) for action in shared._group_actions}
    for name, scheduler in SCHEDULERS.items():
        scheduler.add_flags(group := parser.add_argument_group(f"with --on {name}"))
        owners |= {action: [name] for action in group._group_actions}
    parser.set_defaults(flag_owners=owners)


def check_flags(args: argparse.Namespace) -> None:
    """Raises ValueError for a flag that would have no effect where the job is to run."""
    for action, owners in args.flag_owners.items():
        if args.on not in owners and getattr(args, action.dest) != action.default:
            raise ValueError(f"{action.option_strings[0]} needs --on {' or --on '.join(owners)}.")
    if args.no_wait and args.no_detach:
        raise ValueError("--no-wait with --no-detach would stop the job as soon as it is submitted.")


def prepare(args: argparse.Namespace, plan: "Plan", receivers: "Sequence[Receiver]") -> "Submission":
    """Returns the job that the flags describe, not yet submitted."""
    from elasticboard.launcher.submission import new_config

    return SCHEDULERS[args.on].submission(args, new_config(plan, args.board_log, receivers, args.board_url))


def submit(args: argparse.Namespace, submission: "Submission", stack: contextlib.ExitStack) -> None:
    """Submits the job, and arranges what becomes of it when `stack` closes."""

    def leave() -> None:
        if args.no_detach or not submission.running:
            submission.close()
        else:
            feed = submission.feed
            source = ["--source", feed.log.source] if args.board_log else []
            command = shlex.join(["elasticboard", "stop", *source, "--job", feed.job_id])
            say(f"The job goes on. To end it: {command}")

    submission.submit(detach=not args.no_detach)
    stack.callback(leave)
