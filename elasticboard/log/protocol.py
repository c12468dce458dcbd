"""Defines the interface that every kind of log implements."""

import time
from dataclasses import dataclass, field
from typing import Protocol

import msgspec

from elasticboard.events import Command, Pulse, Record
from elasticboard.events.base import LATEST_TIME

FORMAT = "elasticboard"
FORMAT_VERSION = 1
CLOCKS_DIFFER = 86_400.0  # seconds by which a writer's clock may be ahead, as with a wrong time zone
CLAIM_LIFETIME = 10.0  # seconds; waiting nodes renew their claim far more often


class LogError(Exception):
    """A log cannot be read or written. The message names the cause and is meant for the user."""


class StreamDeleted(LogError):
    """What a writer has appended so far is gone. Its next call begins the stream anew."""


class Header(msgspec.Struct):
    """A job's format version and time of creation."""

    format: str
    version: float
    created: float = 0.0  # seconds since the epoch

    def check(self, job: str) -> None:
        """Raises LogError if the job is in a format that is too new to read."""
        if self.version >= FORMAT_VERSION + 1:
            raise LogError(
                f"Job {job} is in log format {self.version:g}, and this elasticboard reads format "
                f"{FORMAT_VERSION}. Upgrade elasticboard to open it."
            )


def new_header(created: float | None = None) -> Header:
    return Header(FORMAT, FORMAT_VERSION, time.time() if created is None else created)


def _number(value: object) -> float | None:
    """Returns the value if it is a number that could be a time or a version, else None."""
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < LATEST_TIME:
        return float(value)
    return None


def creation_time(value: object) -> float:
    """Returns `value` if a job can have been created then, else 0.

    One from the future would stay the newest.
    """
    seconds = _number(value)
    return seconds if seconds and seconds < time.time() + CLOCKS_DIFFER else 0.0


def read_header(data: bytes) -> Header | None:
    """Returns the header, or None if it is not one of ours. A field that makes no sense gets its default."""
    try:
        fields = msgspec.json.decode(data, type=dict[str, object])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    if fields.get("format") != FORMAT:
        return None
    version = _number(fields.get("version")) or FORMAT_VERSION
    return Header(FORMAT, version, creation_time(fields.get("created")))


@dataclass(frozen=True)
class JobEntry:
    """One job in a log's listing."""

    id: str
    created: float  # seconds since the epoch


@dataclass
class Batch:
    """What is new since the last poll. Each writer's events are in their order."""

    records: list[Record] = field(default_factory=list)
    damaged: int = 0  # lines that were skipped
    outline: bool = False  # only the events that outline the job; see `FolderReader.resume`
    thinned: bool = False  # most of the pulse history has been left out


class Reader(Protocol):
    """Follows one job's records. Each poll returns what is new."""

    def poll(self) -> Batch: ...


class CommandReader(Protocol):
    """Follows one job's commands. Each poll returns what is new."""

    def poll(self) -> list[Command]: ...


class Writer(Protocol):
    """One process's stream. A call that raises may be repeated: readers ignore duplicates."""

    def append(self, records: list[Record]) -> None: ...

    def publish(self, pulse: Pulse) -> None:
        """Replaces the latest pulse."""

    def discard(self) -> None:
        """Removes this stream, and the job too if it was the only one."""


class Log(Protocol):
    """A place that holds jobs: a folder, or etcd."""

    @property
    def source(self) -> str:
        """The log's name for people. It holds no credentials."""

    @property
    def location(self) -> str:
        """The path or URL that opens this log again. Never show it, log it or put it on a command line."""

    def jobs(self) -> list[JobEntry]:
        """Returns the jobs, newest first."""

    def reader(self, job: str) -> Reader: ...

    def writer(self, job: str, writer: str) -> Writer: ...

    def commands(self, job: str) -> CommandReader: ...

    def send(self, job: str, command: Command) -> None: ...

    def claim(self, launch: str, proposal: str) -> str:
        """Returns the job id under which nodes of this launch wait for their rendezvous host.

        The first caller's proposal stands for as long as somebody keeps calling.
        """

    def release(self, launch: str) -> None:
        """Ends the claim: the next launch with the same command is a new job."""

    def read_clock(self, job: str) -> bytes | None: ...

    def write_clock(self, job: str, tick: bytes, first: bool) -> None:
        """Posts the job's time. Ticks are of one length. With `first`, one that is there already stays."""

    def remove(self, job: str) -> None:
        """Deletes a job for good."""
