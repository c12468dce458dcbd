"""Defines the commands that a person can send to a job. Each is a verb and its target, never code."""

from typing import Literal

from elasticboard.events.base import Event, Value
from elasticboard.events.text import format_ranks

Verb = Literal[
    "scale", "kill", "restart", "drain", "freeze", "thaw", "stacks", "stop", "exclude", "readmit", "save",
    "profile",
]  # fmt: skip


class Command(Value, frozen=True):
    id: str
    verb: Verb
    expires: float  # seconds since the epoch
    round: int  # the round that its sender was looking at
    node: str = ""
    count: int = 0  # of nodes, for `scale`
    origin: str = ""  # page, notebook, python or cli
    job: str = ""  # a command that is copied to another job does nothing there
    parks: tuple[str, ...] = ()  # the agents that a `scale` without a launcher takes out of the job
    wakes: tuple[str, ...] = ()  # or brings back
    ranks: tuple[int, ...] = ()  # to `profile`
    steps: int = 0  # that each of them records

    def describe(self) -> str:
        if self.verb == "profile" and self.ranks:
            return f"profile {format_ranks(self.ranks)}"
        return f"scale to {self.count}" if self.verb == "scale" else f"{self.verb} {self.node}".strip()


class CommandResult(Event, frozen=True):
    command: Command
    done: bool
    detail: str = ""  # what was done, or why not

    def describe(self) -> str:
        verdict = "done" if self.done else "refused"
        return f"{self.command.describe()}: {verdict}" + (f". {self.detail}" if self.detail else "")
