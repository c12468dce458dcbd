"""The protocol for starting and ending nodes. This machine, Slurm and Kubernetes each stand behind it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from elasticboard.events import EndCause, Event
from elasticboard.launcher.plan import MAX_NODES
from elasticboard.state import Job


class Refused(Exception):
    """Something cannot be done, and trying again will not help. The message is the reason."""


class Unreachable(Exception):
    """The scheduler did not answer, so the request may or may not have arrived. The message says why."""


@dataclass(frozen=True)
class NodeStatus:
    """What a scheduler says of one start of a node."""

    node: str  # the name given to `Scheduler.start`
    id: str  # what `Scheduler.start` returned
    phase: Literal["queued", "running", "ended"]
    reason: str = ""  # why it is queued or has ended, in the scheduler's own words
    host: str = ""  # the scheduler's name for its machine
    cause: EndCause = "exited"  # once it has ended
    exit_code: int | None = None
    output: str = ""  # its last lines, where it has failed


class Scheduler(ABC):
    """Starts and ends the nodes of one job. Each node runs the `agent_command`.

    It decides nothing: the supervisor chooses which nodes to start, requeue or end. Any method may block
    for some seconds and raise Unreachable. `poll` is called from a thread of its own, unless `name` is
    "local".
    """

    name: str  # "local", "slurm" or "kubernetes"
    # Seconds between two polls: just after something has happened, and at most while nothing does.
    poll_every: tuple[float, float] = (1.0, 30.0)

    @abstractmethod
    def start(self, node: str, avoid: Mapping[str, str]) -> str:
        """Submits a node, and returns an id that no other start has. Raises Refused with the reason.

        `avoid` has the machine of each excluded node, by the node's name. A name is used again only after
        its last start has ended.
        """

    @abstractmethod
    def stop(self, ids: Sequence[str]) -> None:
        """Sends these nodes' agents one SIGTERM, so that they save and leave. Cancels those still queued."""

    @abstractmethod
    def kill(self, ids: Sequence[str]) -> None:
        """Ends these nodes at once, as a power cut would. One that has already ended is no error."""

    @abstractmethod
    def poll(self) -> list[NodeStatus]:
        """Returns this job's nodes, including those that an earlier supervisor has started.

        One that has ended should be listed at least once, and may be listed again. One that is missing
        counts as ended, with the cause "vanished".
        """

    @abstractmethod
    def close(self) -> None:
        """Removes all of this job's nodes from the scheduler, whatever their phase."""

    # The rest is optional.

    def room(self, avoid: Mapping[str, str]) -> int:
        """Returns how many more nodes could be started, as far as that is known beforehand."""
        return MAX_NODES

    def freeze(self, id: str) -> None:
        """Stops all of a node's processes, as if its machine had hung."""
        raise Refused(f"A node cannot be frozen on {self.name}.")

    def thaw(self, id: str) -> None:
        """Lets a frozen node's processes run again."""
        raise Refused(f"A node cannot be thawed on {self.name}.")

    def is_frozen(self, id: str) -> bool:
        return False

    def observe(self, job: Job) -> Iterable[Event]:
        """Is called once a second, and returns further events to log. It must not block."""
        return ()
