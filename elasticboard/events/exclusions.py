"""Nodes that are left out of the job for a fault, kept in spite of one, or let back in."""

from typing import Literal

from elasticboard.events.base import Event

OnBadNode = Literal["exclude", "report"]
# unreaped: its workers outlive SIGKILL. suspicion: unexplained failures follow it from rank to rank.
Grounds = Literal["hardware", "unreaped", "suspicion", "command"]

REPEAT_EXIT_CODE = 70  # after --stop-on-repeat; EX_SOFTWARE in sysexits.h, and torchrun only uses 1


class NodeExcluded(Event, frozen=True):
    """A node takes no part in any round until it is readmitted. Its agent stays up."""

    target: str
    grounds: Grounds
    detail: str = ""  # a clause, such as "rank 3 raised …"
    hosts_store: bool = False  # its agent goes on hosting the rendezvous store

    def describe(self) -> str:
        return f"{self.target} is excluded" + (f": {self.detail}" if self.detail else "")


class NodeKept(Event, frozen=True):
    """There are grounds to exclude a node, and it stays in the job."""

    target: str
    grounds: Grounds
    detail: str = ""
    because: Literal["minimum", "report"] = "minimum"  # no spare could take its place, or --on-bad-node

    def describe(self) -> str:
        why = "no spare can take its place" if self.because == "minimum" else "--on-bad-node is report"
        return f"{self.target} stays in the job because {why}, although {self.detail}"


class NodeReadmitted(Event, frozen=True):
    """A node is let back into the job, and its faults are forgotten."""

    target: str

    def describe(self) -> str:
        return f"{self.target} is readmitted"
