"""Defines what the nodes report about themselves and each other. `checks` judges the reports."""

from typing import Literal

from msgspec import Struct

from elasticboard.events import GpuDevice, PortHealth

Backend = Literal["nccl", "gloo"]


class Flags(Struct, frozen=True):
    """The job's size, as one node was told it."""

    min_nodes: int = 1
    max_nodes: int = 1
    nproc: str = "1"  # a number or one of torchrun's words; "" stands for a worker on every GPU
    node_rank: int | None = None  # only a static rendezvous has one


class Resolution(Struct, frozen=True):
    """What a name stands for on one node."""

    name: str
    addresses: tuple[str, ...] = ()
    error: str = ""


class Network(Struct, frozen=True):
    """How a node is reached."""

    machine: str  # equal for nodes that share a loopback interface
    hostname: Resolution  # gloo listens there, unless it is given an interface
    master_name: str = ""  # the workers' MASTER_ADDR if this node has rank 0; "" if that is the endpoint
    address: str = ""  # this node's end of its route to the rendezvous
    port: int = 0  # where it hosts a store, as the node of rank 0 does
    hosts_rendezvous: bool = False
    interfaces: tuple[str, ...] = ()
    gloo_interfaces: str = ""  # GLOO_SOCKET_IFNAME
    nccl_interfaces: str = ""  # NCCL_SOCKET_IFNAME


class Gpu(Struct, frozen=True):
    """A GPU that CUDA_VISIBLE_DEVICES leaves to the job."""

    device: GpuDevice
    fault: str = ""  # completes "GPU 3 ..."
    ecc_uncorrected: int = 0  # since the GPU was last reset
    remap_pending: bool = False
    remap_failed: bool = False
    throttled: tuple[str, ...] = ()
    nvlinks_up: int | None = None
    memory_used: int | None = None  # bytes


class Cuda(Struct, frozen=True):
    """What torch sees in a worker."""

    devices: int = 0
    error: str = ""  # why the worker did not start


class Hardware(Struct, frozen=True):
    """A node's GPUs and InfiniBand ports."""

    gpus: tuple[Gpu, ...] = ()  # in CUDA's order
    cuda: Cuda = Cuda()
    visible: str | None = None  # CUDA_VISIBLE_DEVICES
    driver_error: str = ""  # completes "The GPU driver ..."
    ports: tuple[PortHealth, ...] = ()  # the active ones
    ports_down: tuple[str, ...] = ()


class Survey(Struct, frozen=True):
    """What a node knows without asking another."""

    flags: Flags
    versions: dict[str, str]  # by the part's name; only of those that are there
    network: Network
    hardware: Hardware = Hardware()

    @property
    def gpu_count(self) -> int:
        """The GPUs that the job sees. Only CUDA knows the instances of a GPU that MIG has divided."""
        return self.hardware.cuda.devices or len(self.hardware.gpus)

    @property
    def gpus_wanted(self) -> int:
        """How many GPUs the job's workers would take on this node, if it has any."""
        return int(self.flags.nproc) if self.flags.nproc.isdecimal() else self.gpu_count


class Reach(Struct, frozen=True):
    """One node's attempt to connect to another."""

    peer: str
    resolution: Resolution | None = None  # of the peer's `master_name`
    address: str = ""  # at which it answered
    error: str = ""  # why it answered at none


class LogTrial(Struct, frozen=True):
    """What a node wrote to the log and read back."""

    source: str
    first_writer: str = ""  # nodes that share a log all read the same name
    error: str = ""


class ClockOffset(Struct, frozen=True):
    """The bounds of the seconds by which a node's clock is ahead of the leader's."""

    least: float = 0.0
    most: float = 0.0


class Timing(Struct, frozen=True):
    """An all_reduce among the workers of two nodes, or of the only one."""

    nodes: tuple[str, ...]
    backend: Backend = "gloo"
    size: int = 0  # bytes
    seconds: float = 0.0  # of the fastest repetition; noise only ever adds time
    error: str = ""


class Reports(Struct):
    """Everything that one check has gathered. Each dictionary is by the node's name."""

    flags: Flags  # the leader's
    endpoint: str = ""
    endpoint_is_loopback: bool = False
    waited: float = 0.0  # seconds, for nodes to come
    came: list[str] = []
    foreign_store: bool = False  # something other than a doctor hosts the rendezvous, unannounced
    dropped: dict[str, str] = {}  # why a node that came did not finish; completes "NODE ..."
    surveys: dict[str, Survey] = {}
    reaches: dict[str, tuple[Reach, ...]] = {}
    logs: dict[str, LogTrial] = {}
    clocks: dict[str, ClockOffset] = {}
    timings: list[Timing] = []

    @property
    def spans_machines(self) -> bool:
        return len({survey.network.machine for survey in self.surveys.values()}) > 1

    def share_a_machine(self, first: str, second: str) -> bool:
        return self.surveys[first].network.machine == self.surveys[second].network.machine
