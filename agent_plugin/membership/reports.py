"""Defines what nodes tell one another when a round ends."""

from typing import Literal

from msgspec import Struct

from agent_plugin.membership.ledger import Agent, Failure, Fault
from elasticboard.events import Action, Reason


class Cause(Struct, frozen=True):
    """The first reason to end the round that any node saw."""

    reason: Reason
    detail: str = ""
    demand: Action = "restart"  # a restart is still subject to the budget
    suspects: tuple[str, ...] = ()  # the nodes that a hang points to, unless it is the script's doing
    hardware: bool = False  # a worker's error tells of a hardware fault


class Report(Struct, frozen=True, omit_defaults=True):
    """One node's state at the end of a round, from itself or from a watcher that has found it lost."""

    node: str
    state: Literal["here", "left", "lost", "excluded"] = "here"
    detail: str = ""
    failure: str = ""  # a sentence on the failure of one of its workers
    primary: bool = False  # that failure is no mere effect of a peer's
    witness: str = ""  # makes two watchers' reports differ, so that only one counts as the first
    trained_on: bool = False  # it is lost for its agent's silence, in which its workers went on
    agent: Agent | None = None
    own_failure: Failure | None = None
    fault: Fault | None = None  # a reason that it knows of to exclude it
    veto: bool = False  # torch forbids it to start workers again
    stopping: bool = False  # it has workers, and waits for the others before it stops them
    saving: bool = False  # they have a save function
