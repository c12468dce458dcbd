"""Reads the job's flags, as `elasticboard run` does."""

import argparse
import os
import socket
from dataclasses import dataclass

from torch.distributed import run as torchrun
from torch.distributed.argparse_util import env
from torch.distributed.elastic.rendezvous import RendezvousParameters

from agent_plugin.compat.torch_compat import parse_rendezvous_config
from agent_plugin.doctor.reports import Flags
from agent_plugin.membership.connect import store_address
from agent_plugin.startup import run
from agent_plugin.startup.flags import positive_seconds
from elasticboard.log import Log, open_log

WAIT = 60  # seconds for the nodes to come, unless the flags say otherwise
LAST_CALL = 30  # seconds for a further node once the minimum is there, as in torchrun
MASTER_PORT = 29500  # torchrun's default
BACKENDS = ("c10d", "static", "etcd3")
NPROC_WORDS = ("auto", "cpu", "gpu", "xpu")


@dataclass(frozen=True)
class Options:
    node: str
    flags: Flags
    rendezvous: RendezvousParameters | None  # None where this machine is checked alone
    log: Log
    wait: float  # seconds
    last_call: float  # seconds to wait for more nodes once the minimum has joined
    json: bool

    @property
    def endpoint(self) -> str:
        """The rendezvous's address for display, without credentials."""
        return (self.rendezvous.endpoint.rpartition("@")[2] or "localhost") if self.rendezvous else ""


def _parser() -> argparse.ArgumentParser:
    flags = run.parser()
    flags.prog, flags.usage = (
        "elasticboard doctor",
        "%(prog)s [--json] [--wait S] [torchrun's flags] [script]",
    )
    flags.description = (
        "Checks nodes before a job. Run it on each node with the job's flags, or without any to check this "
        "machine alone. It exits 0 if all are fit, 1 if one is not, and 2 if it could not check."
    )
    ours = flags.add_argument_group("doctor")
    ours.add_argument("--json", action="store_true", help="print the result as JSON")
    ours.add_argument(
        "--wait",
        action=env,
        type=positive_seconds,
        metavar="S",
        help=f"seconds to wait for the other nodes (default: the rendezvous's join_timeout, else {WAIT})",
    )
    for action in flags._actions:
        if not action.option_strings:
            action.nargs, action.required = "?" if action.dest == "training_script" else action.nargs, False
    if "PET_NPROC_PER_NODE" not in os.environ:
        flags.set_defaults(nproc_per_node=None)
    return flags


def _node_range(text: str) -> tuple[int, int]:
    try:
        least, most = torchrun.parse_min_max_nnodes(text)
    except (ValueError, RuntimeError):
        least = most = 0
    if not 0 < least <= most:
        raise ValueError(f"--nnodes={text} is neither a number of nodes nor MIN:MAX.")
    return least, most


def _nproc(text: str | None, is_alone: bool) -> str:
    if text is None:
        return "" if is_alone else "1"
    if text not in NPROC_WORDS and not (text.isdecimal() and int(text) > 0):
        raise ValueError(f"--nproc-per-node={text} is neither a positive number nor auto, cpu or gpu.")
    return text


def _rendezvous(args: argparse.Namespace, flags: Flags) -> RendezvousParameters | None:
    if args.rdzv_backend not in BACKENDS:
        raise ValueError(
            f"The doctor cannot use --rdzv-backend={args.rdzv_backend}, only c10d, static or etcd3."
        )
    is_default = args.rdzv_backend == "static" and not args.rdzv_endpoint and args.master_port is None
    if flags.max_nodes == 1 and (args.standalone or is_default):
        return None
    if args.standalone:
        raise ValueError(f"--standalone is for one node, but --nnodes is {args.nnodes}.")
    if flags.node_rank is not None and not 0 <= flags.node_rank < flags.max_nodes:
        raise ValueError(f"--node-rank={flags.node_rank} is out of range for --nnodes={args.nnodes}.")
    args.master_port = MASTER_PORT if args.master_port is None else args.master_port
    params = RendezvousParameters(
        args.rdzv_backend,
        torchrun.get_rdzv_endpoint(args),
        args.rdzv_id,
        flags.min_nodes,
        flags.max_nodes,
        args.local_addr,
    )
    params.config.update(parse_rendezvous_config(args.rdzv_conf))
    address = store_address(params)
    if not address and params.backend == "c10d":
        raise ValueError("The doctor needs c10d's TCP store. Leave store_type out of --rdzv-conf.")
    if address and address[1] == 0:
        if flags.max_nodes > 1:
            raise ValueError(f"Other nodes cannot find port 0 of {params.endpoint}. Give a fixed port.")
        return None
    return params


def _seconds(params: RendezvousParameters | None, key: str, default: int) -> int:
    value = (params.get_as_int(key, default) if params else default) or 0
    if value <= 0:
        raise ValueError(f"--rdzv-conf {key} must be positive, not {value}.")
    return value


def parse(argv: list[str]) -> Options:
    """Returns the options. Raises ValueError or LogError, for the user, where they make no sense."""
    args = run.parse(argv, _parser())
    least, most = _node_range(args.nnodes)
    is_static = args.rdzv_backend == "static" and not args.standalone
    nproc = _nproc(args.nproc_per_node, is_alone=most == 1)
    flags = Flags(most if is_static else least, most, nproc, args.node_rank if is_static else None)
    params = _rendezvous(args, flags)
    usual_wait = _seconds(params, "timeout", WAIT) if is_static else WAIT
    return Options(
        node=args.board_node or os.environ.get("SLURMD_NODENAME") or socket.gethostname(),
        flags=flags,
        rendezvous=params,
        log=open_log(args.board_log),
        wait=args.wait or _seconds(params, "join_timeout", usual_wait),
        last_call=_seconds(params, "last_call_timeout", LAST_CALL),
        # The script and its arguments are ignored, but a flag at the end of the line is surely meant for us.
        json=args.json or args.training_script_args[-1:] == ["--json"],
    )
