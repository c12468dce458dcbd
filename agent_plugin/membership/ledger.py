"""Records the job's excluded nodes and recent failures. The record outlasts rounds, agents and the store."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from elasticboard.events import Grounds

KEPT_FAILURES = 8  # of each kind; more than any rule looks back on


class Agent(Struct, frozen=True):
    """One agent process, and what it runs on. Of a node that is not running, only the name is known."""

    node: str
    machine: str = ""
    devices: str = ""  # the GPUs that it may use, where its environment limits them
    pid: int = 0
    id: str = ""  # in the rendezvous

    def is_same_node(self, other: "Agent") -> bool:
        """Whether both have the same name and hardware. A name alone may have passed to a healthy node."""
        if self.node != other.node:
            return False
        if not (self.machine and other.machine):
            return True
        return (self.machine, self.devices) == (other.machine, other.devices)


class Fault(Struct, frozen=True):
    """A reason to exclude a node."""

    agent: Agent
    grounds: Grounds
    detail: str
    signature: str = ""  # of the error that proves it, with its step; empty where that says nothing


class Failure(Struct, frozen=True):
    """The most telling failure of a node's workers in one round, if it is no mere effect of a peer's."""

    kind: Literal["hardware", "code", "other"]  # whose fault it is; only proof makes it the hardware's
    signature: str  # equal for the same failure on another rank or in another round
    text: str  # a clause that describes it to the user
    suspicious: bool = False  # nothing explains it for certain, and a faulty node could
    step: int | None = None  # the job's, where that is needed and known
    worker_step: int = 0  # how many steps its worker had made in that round


class Strike(Struct, frozen=True):
    """A failure with no known cause that ended a round. Repeated ones can get their node excluded."""

    agent: Agent | None  # None: several nodes failed
    signature: str
    group_rank: int = 0
    nodes: int = 0


class Ledger(Struct, frozen=True):
    """The job's exclusions and recent failures. The embedded launcher reads `excluded` too."""

    version: int = 0  # counts the changes, so that the newest copy can be put into a new store
    round: int = 0  # the latest whose decision is entered
    excluded: tuple[Fault, ...] = ()
    strikes: tuple[Strike, ...] = ()  # oldest first
    errors: tuple[Failure, ...] = ()  # of the code; oldest first

    def exclusion_of(self, agent: Agent) -> Fault | None:
        return next((fault for fault in self.excluded if fault.agent.is_same_node(agent)), None)

    @property
    def excluded_ids(self) -> set[str]:
        return {fault.agent.id for fault in self.excluded}

    def excluding(self, fault: Fault) -> "Ledger":
        """Returns the ledger with this node excluded. Its strikes are explained, and so are dropped."""
        if self.exclusion_of(fault.agent):
            return self
        return replace(self, excluded=(*self.excluded, fault), strikes=self._strikes_but(fault.agent.node))

    def readmitting(self, node: str) -> "Ledger":
        """Returns the ledger without this node's exclusion and failures."""
        excluded = tuple(fault for fault in self.excluded if fault.agent.node != node)
        return replace(self, excluded=excluded, strikes=self._strikes_but(node))

    def handing_over(self, fault: Fault, agent: Agent) -> "Ledger":
        """Returns the ledger with an exclusion passed on to the node's new agent."""
        excluded = tuple(replace(item, agent=agent) if item == fault else item for item in self.excluded)
        return replace(self, excluded=excluded)

    def after_round(
        self, round: int, excluded: Iterable[Fault], strikes: Iterable[Strike], errors: Iterable[Failure]
    ) -> "Ledger":
        """Returns the ledger with a round's decision entered. Only the first member's call counts."""
        if round <= self.round:
            return self
        ledger = replace(
            self,
            round=round,
            strikes=(*self.strikes, *strikes)[-KEPT_FAILURES:],
            errors=(*self.errors, *errors)[-KEPT_FAILURES:],
        )
        for fault in excluded:
            ledger = ledger.excluding(fault)
        return ledger

    def _strikes_but(self, node: str) -> tuple[Strike, ...]:
        return tuple(strike for strike in self.strikes if not (strike.agent and strike.agent.node == node))
