"""What any place that holds logs must offer."""

from dataclasses import dataclass, field
from typing import Protocol

from elasticboard.events import Command, Pulse, Record

FORMAT_VERSION = 1


class LogError(Exception):
    """A log cannot be read or written. The message names the cause and is meant for the user."""


@dataclass(frozen=True)
class JobEntry:
    id: str
    created: float


@dataclass
class Batch:
    """What is new since the last poll. Each writer's events are in their order."""

    records: list[Record] = field(default_factory=list)
    damaged: int = 0  # lines that were skipped


class Reader(Protocol):
    def poll(self) -> Batch: ...


class CommandReader(Protocol):
    def poll(self) -> list[Command]: ...


class Writer(Protocol):
    """One process's stream. A call that raises may be repeated: readers ignore duplicates."""

    def append(self, records: list[Record]) -> None: ...

    def publish(self, pulse: Pulse) -> None:
        """Replace the latest pulse."""

    def discard(self) -> None:
        """Remove this stream, and the job too if it was the only one."""


class Log(Protocol):
    @property
    def source(self) -> str: ...

    def jobs(self) -> list[JobEntry]:
        """Newest first."""

    def reader(self, job: str) -> Reader: ...

    def writer(self, job: str, writer: str) -> Writer: ...

    def commands(self, job: str) -> CommandReader: ...

    def send(self, job: str, command: Command) -> None: ...

    def claim(self, launch: str, proposal: str) -> str:
        """The job id under which nodes of this launch wait for their rendezvous host.

        The first caller's proposal stands for as long as somebody keeps calling.
        """

    def release(self, launch: str) -> None:
        """End the claim: the next launch with the same command is a new job."""
