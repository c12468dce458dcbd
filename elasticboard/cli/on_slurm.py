"""The flags of `launch --on slurm`."""

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from elasticboard.launcher.config import SupervisorConfig
    from elasticboard.launcher.submission import Submission


def add_flags(group: "argparse._ArgumentGroup") -> None:
    add = group.add_argument
    add("--partition", default="", metavar="NAME")
    add("--account", default="", metavar="NAME")
    add("--qos", default="", metavar="NAME")
    add("--time", default="", metavar="LIMIT", help="of each node, which then saves and is submitted again")
    add("--cpus-per-task", type=int, default=0, metavar="C", help="CPUs for each node")
    add("--mem", default="", metavar="SIZE", help="memory for each node")
    add(
        "--sbatch",
        action="append",
        metavar="FLAG",
        help="one more flag of sbatch, as in --sbatch=--exclusive",
    )
    add("--setup", action="append", metavar="LINE", help="a line of bash to run on each node first")
    add(
        "--program", default="", metavar="COMMAND", help="what runs elasticboard there (default: this Python)"
    )
    add(
        "--supervisor",
        choices=("auto", "here", "job"),
        default="auto",
        help="where the supervisor runs (default: here, unless this is inside a Slurm job or JupyterHub)",
    )
    add("--supervisor-sbatch", action="append", metavar="FLAG", help="a flag of sbatch for its own job")
    add(
        "--supervisor-address", default="", metavar="HOST", help="at which nodes reach it (default: its name)"
    )


def submission(args: argparse.Namespace, config: "SupervisorConfig") -> "Submission":
    from elasticboard.launcher.slurm.options import SlurmOptions, words_of
    from elasticboard.launcher.slurm.submission import SlurmSubmission

    options = SlurmOptions(
        gpus_per_node=args.gpus_per_node,
        cpus_per_node=args.cpus_per_task,
        memory=args.mem,
        time=args.time,
        partition=args.partition,
        account=args.account,
        qos=args.qos,
        directives=tuple(args.sbatch or ()),
        setup=tuple(args.setup or ()),
        program=words_of(args.program),
        supervisor=args.supervisor,
        supervisor_directives=tuple(args.supervisor_sbatch or ()),
        supervisor_address=args.supervisor_address,
    )
    return SlurmSubmission.new(config, options)
