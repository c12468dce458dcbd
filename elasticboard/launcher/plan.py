"""What a cluster is to run."""

import math
import os
from typing import get_args

from msgspec import Struct

from elasticboard.events import DEFAULT_HANG_TIMEOUT, DEFAULT_SAVE_TIMEOUT, OnBadNode, OnHang

MAX_NODES = 256  # each is a few processes with torch loaded; more cannot be meant on one machine
HEADROOM = 8  # the default for max_nodes, where `nodes` is smaller
DEFAULT_MAX_REQUEUES = 20  # a script that never resumes must not use a scheduler's machines for ever
SHUTDOWN_TIMEOUT = 30  # seconds that torch gives a worker from SIGTERM to SIGKILL
LEAVING = 15  # seconds more for an agent: it first lets a save finish, and then leaves the rendezvous


class Plan(Struct, frozen=True, kw_only=True):
    """The script and the options of `elasticboard launch`. Invalid values raise ValueError."""

    script: str
    args: tuple[str, ...] = ()
    name: str = ""  # default: the script's
    nodes: int = 2
    min_nodes: int | None = None  # default: 1
    max_nodes: int | None = None  # default: room to scale up, as far as there are GPUs
    spares: int = 0  # agents that wait beyond `nodes`, which is then the maximum
    nproc_per_node: int = 1
    max_restarts: int = 3
    max_requeues: int = DEFAULT_MAX_REQUEUES  # of each node, after a time limit, a preemption or the like
    on_hang: OnHang = "report"
    hang_timeout: float = DEFAULT_HANG_TIMEOUT
    save_timeout: float = DEFAULT_SAVE_TIMEOUT
    on_bad_node: OnBadNode = "exclude"
    stop_on_repeat: bool = False
    warm_spares: bool = False
    gpu_timing: bool = False
    no_output: bool = False  # do not store what the workers print
    rdzv_conf: str = ""
    env: dict[str, str] = {}
    scenario: str = ""
    master_delay: float = 0.0  # seconds by which the rendezvous host starts after the nodes
    no_metrics: bool = False

    def __post_init__(self) -> None:
        from_zero = ("spares", "max_restarts", "max_requeues")
        for name in ("nodes", "min_nodes", "max_nodes", "nproc_per_node", *from_zero):
            value, least = getattr(self, name), 0 if name in from_zero else 1
            if value is not None and (type(value) is not int or value < least):
                raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
        if max(self.nodes + self.spares, self.max_nodes or 0) > MAX_NODES:
            raise ValueError(f"A cluster runs at most {MAX_NODES} nodes.")
        if self.min_nodes is not None and self.nodes < self.min_nodes:
            raise ValueError(f"nodes ({self.nodes}) is below min_nodes ({self.min_nodes}).")
        if self.max_nodes is not None and self.nodes > self.max_nodes:
            raise ValueError(f"nodes ({self.nodes}) is above max_nodes ({self.max_nodes}).")
        if self.spares and self.max_nodes not in (None, self.nodes):
            raise ValueError(f"Spares wait beyond the maximum, so max_nodes must be nodes ({self.nodes}).")
        if self.on_bad_node not in get_args(OnBadNode):
            choices = ", ".join(get_args(OnBadNode))
            raise ValueError(f"on_bad_node must be one of {choices}, not {self.on_bad_node!r}.")
        if self.on_hang not in get_args(OnHang):
            raise ValueError(f"on_hang must be one of {', '.join(get_args(OnHang))}, not {self.on_hang!r}.")
        for name in ("hang_timeout", "save_timeout"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be a positive number of seconds, not {getattr(self, name)!r}.")

    @property
    def job_name(self) -> str:
        return self.name or os.path.splitext(os.path.basename(self.script))[0]

    @property
    def stop_grace(self) -> int:
        """Seconds for nodes to leave before they are killed, enough for a script that saves on SIGTERM."""
        chosen = (dict(os.environ) | self.env).get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "")
        return LEAVING + (int(chosen) if chosen.isdecimal() else SHUTDOWN_TIMEOUT)

    @property
    def save_grace(self) -> float:
        """Seconds more where the script has a save function: to reach the end of a step, and to save."""
        return 2 * self.save_timeout

    def node_range(self, gpus: int) -> tuple[int, int]:
        """Returns the least and the most nodes, on a machine with so many GPUs."""
        if self.spares:
            return self.min_nodes or 1, self.nodes
        room = min(HEADROOM, gpus // self.nproc_per_node) if gpus else HEADROOM
        return self.min_nodes or 1, self.max_nodes or max(self.nodes, room)
