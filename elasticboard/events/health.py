"""The health of a node's GPUs, network ports and host. None stands for a figure that cannot be read."""

from typing import Literal

from elasticboard.events.base import Event, Value
from elasticboard.events.text import format_ranks

# Why a GPU's clocks are lowered. "power cap" is normal under load.
Throttle = Literal["power cap", "hardware slowdown", "software thermal", "hardware thermal", "power brake"]

# What proves a fault: an Xid, a driver that has lost the GPU, an uncorrectable ECC error, a row remapping
# that failed, or the recovery action that the driver asks for.
Proof = Literal["xid", "lost", "ecc", "row_remap", "recovery_action"]

Topic = Literal[
    "xid",  # one that proves no fault of the hardware
    "unused_gpu",  # a fault of a GPU that none of this node's ranks uses
    "throttling",
    "row_remap",
    "nvlink",
    "driver_silent",
    "port_down",
    "port_errors",
    "memory",
    "cpu",
    "shared_memory",
    "disk",
    "disk_silent",
]


class GpuDevice(Value, frozen=True):
    """What does not change about a GPU."""

    index: int  # NVML's, as nvidia-smi shows it; it need not be CUDA's
    uuid: str = ""
    name: str = ""
    memory: int | None = None  # bytes
    power_limit: int | None = None  # watts


class GpuHealth(Value, frozen=True):
    """One GPU's latest reading. Errors are counted since the node started."""

    index: int
    ranks: tuple[int, ...] = ()  # of this node that use it
    assumed: bool = False  # `ranks` follows from CUDA_VISIBLE_DEVICES and LOCAL_RANK
    utilization: int | None = None  # percent of the time in which a kernel ran, even one that only waits
    memory_used: int | None = None  # bytes
    power: int | None = None  # watts
    temperature: int | None = None  # degrees Celsius
    throttled: tuple[Throttle, ...] = ()
    ecc_corrected: int = 0
    ecc_uncorrected: int = 0
    remap_pending: bool = False  # a row of memory is replaced at the next reset
    remap_failed: bool = False  # at any time in the GPU's life
    nvlinks_down: int = 0  # of those that were up
    nvlink_errors: int = 0
    recovery_action: str = ""  # what the driver asks for, such as "reset"
    lost: bool = False  # the driver cannot reach it


class PortHealth(Value, frozen=True):
    """An InfiniBand or RoCE port that has been up. Errors are counted since the node started."""

    name: str  # "mlx5_0:1"
    state: str = "ACTIVE"
    rate: int | None = None  # Gb/s
    errors: dict[str, int] = {}  # by the counter's name; only those that have risen


class DiskSpace(Value, frozen=True):
    path: str
    role: Literal["shared_memory", "checkpoints"]
    free: int  # bytes
    total: int


class HostHealth(Value, frozen=True):
    memory_used: int | None = None  # bytes, without cache that the kernel can reclaim
    memory_limit: int | None = None  # bytes: the cgroup's limit that is nearest to being hit, or the host's
    cpu_throttled: float | None = None  # share of the recent periods in which the cgroup used up its quota
    # The share of the last 10 s in which some task waited for a CPU, for memory, or for I/O.
    cpu_pressure: float | None = None
    memory_pressure: float | None = None
    io_pressure: float | None = None
    disks: tuple[DiskSpace, ...] = ()


class NodeHealth(Value, frozen=True):
    """A node's part of a pulse."""

    gpus: tuple[GpuHealth, ...] = ()
    ports: tuple[PortHealth, ...] = ()
    host: HostHealth = HostHealth()
    driver_silent: float = 0.0  # seconds for which NVML has not answered, once they are many


class GpuMemory(Value, frozen=True):
    """Who held a GPU's memory when a rank ran out of it, in bytes."""

    gpu: int | None = None
    allocated: int | None = None  # by the rank's tensors
    reserved: int | None = None  # by the rank's caching allocator, `allocated` included
    total: int | None = None
    used: int | None = None  # by all processes
    others: tuple[tuple[int, int], ...] = ()  # the pid and bytes of other processes, the largest first
    other_ranks: tuple[tuple[int, int], ...] = ()  # the pid and rank of those among them that are the job's
    own_listed: bool = False  # NVML shows the rank's own pid; in a container it may show the host's


class GpusFound(Event, frozen=True):
    """The GPUs that NVML shows to this node, whether the job uses them or not."""

    gpus: tuple[GpuDevice, ...]
    driver: str = ""  # its version

    def describe(self) -> str:
        names = ", ".join(sorted({gpu.name for gpu in self.gpus if gpu.name}))
        return f"{self.node} has {len(self.gpus)} GPU{'' if len(self.gpus) == 1 else 's'}" + (
            f" ({names})" if names else ""
        )


class HardwareFault(Event, frozen=True):
    """A GPU that this node's ranks use is proven to be faulty. It is logged again only to add an Xid."""

    gpu: int  # NVML's index
    proof: Proof
    what: str  # completes "GPU 3 ...", as in "fell off the bus (Xid 79)"
    uuid: str = ""
    xid: int = 0
    ranks: tuple[int, ...] = ()  # that use it; none while the node has no workers
    assumed: bool = False  # see `GpuHealth.assumed`

    @property
    def text(self) -> str:
        """The fault in words, such as `GPU 3 fell off the bus (Xid 79)`."""
        return f"GPU {self.gpu} {self.what}"

    def describe(self) -> str:
        return f"{self.node}: {self.text}" + (f", under {format_ranks(self.ranks)}" if self.ranks else "")


class HealthNotice(Event, frozen=True):
    """Something about a node that may explain trouble or lead to it, and proves no fault."""

    topic: Topic
    subject: str  # "GPU 3", a port, a folder, or "" for the host
    text: str  # a clause that begins with the subject, as in "GPU 3 is slowed down by heat (91 °C)"
    ranks: tuple[int, ...] = ()  # that use the GPU; none for what concerns the whole node
    xid: int = 0
    urgent: bool = False  # it is worth a warning by itself; any other only joins the verdict that it bears on
    over: bool = False  # it ends the earlier notice of this topic and subject

    def describe(self) -> str:
        return f"{self.node}: {'no longer true: ' if self.over else ''}{self.text}"


class GpuMemoryExhausted(Event, frozen=True):
    """A rank raised an out-of-memory error of its GPU."""

    rank: int
    memory: GpuMemory

    def describe(self) -> str:
        return f"Rank {self.rank} ran out of GPU memory"
