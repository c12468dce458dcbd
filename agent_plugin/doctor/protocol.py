"""Defines the messages that the nodes of a check exchange through the store.

The first to come leads. It posts numbered requests, and every node, itself included, answers each.

    session               the number of the check that newcomers join; a store can outlive a check
    N/seats               how many have come; each takes the next number as its slot
    N/hello/SLOT          the node's `Hello`
    N/beat/SLOT           its latest `Beat`
    N/request/K           the leader's requests
    N/answer/K/SLOT
    N/failed/TRIAL        the first error of an all_reduce
    N/finish              the result
    N/done                how many have read the result
"""

from msgspec import Struct, field

from agent_plugin.doctor.reports import Backend, LogTrial, Network, Reach
from agent_plugin.doctor.result import Result

SILENCE = 20.0  # seconds without a beat before a node is given up; it must outlast a machine's load
POLLS_PER_SECOND = 1_000  # at the store, by all nodes together
LEADER = 0  # its slot


def poll_interval(nodes: int) -> float:
    return min(2.0, max(0.05, nodes / POLLS_PER_SECOND))


class Hello(Struct, frozen=True):
    name: str
    machine: str


class Beat(Struct, frozen=True):
    """A node's heartbeat, which also serves to compare the clocks."""

    time: float  # by the node's clock
    answered: int = 0  # how many requests
    # The least that this clock was ahead of a leader's beat when it read one: its offset, plus a delay.
    lead: float | None = None
    error: str = ""  # why it cannot answer


class _Request(Struct, frozen=True, tag=True):
    pass


class Begin(_Request, frozen=True):
    """Asks for a `Survey`, and for a mark in the log."""

    names: dict[int, str]  # by slot, of the nodes that take part; no two are the same
    mark: str
    spans_machines: bool


class Connect(_Request, frozen=True):
    """Asks for `Contacts`."""

    networks: dict[str, Network]


class Contacts(Struct, frozen=True):
    reaches: tuple[Reach, ...]
    log: LogTrial


class Prepare(_Request, frozen=True):
    """Asks each node to remove its mark from the log, and to have so many workers ready."""

    workers: dict[str, int]


class Time(_Request, frozen=True):
    """Asks for a `Timing`. That of a node in none of the groups is empty."""

    groups: list[tuple[str, ...]]
    backend: Backend


Request = Begin | Connect | Prepare | Time


class Posted(Struct, frozen=True):
    request: Request


class Finish(Struct, frozen=True):
    result: Result
    # The nodes that the result is about. The stored name is fixed, since doctors of different versions meet.
    slots: list[int] = field(name="seats")
    readers: int  # how many of those are still there
