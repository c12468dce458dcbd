"""Defines the events that come only from imported files: Flight Recorder dumps and text logs."""

from typing import Literal

from elasticboard.events.base import Event
from elasticboard.events.stacks import Error
from elasticboard.events.text import format_ranks, plural

UNNAMED = "collective"  # the `op` of an operation of which a log tells only the number
UNKNOWN_NODE = "dumps"  # the `node` of a rank that is known only by its dump, which names no host
CPP_EXCEPTION = "a C++ exception"  # the `type` of an error that native code threw, and nothing caught

Topic = Literal[
    "exit_barrier",  # an agent gave up waiting for the others to finish
    "no_restart",  # an agent went to the exit barrier with failed workers
    "joining",  # an agent entered a rendezvous, and has not come out
    "rendezvous_failed",
    "rendezvous_dropped",  # a version was given up, because a node no longer kept it alive
    "agent_failed",
    "signalled",  # an agent, or the whole job, was told to stop
    "memory_killed",
    "worker_failed",  # of which the rank is not known
    "worker_died",  # and the launcher does not know how
    "finished",  # the script's last lines tell of a good end
    "at_work",  # the last sign of life in a log that tells nothing else
    "watchdog_stuck",
    "saving",
]


class FilesRead(Event, frozen=True):
    """The job was not observed: all that is known of it comes from these files."""

    way: Literal["dumps", "text"]  # "dumps" also where text logs were read with them
    files: int  # of that kind
    sized: bool = False  # the files state the world size; otherwise it is the highest rank plus one
    notes: tuple[str, ...] = ()  # what was left out, and why
    texts: int = 0  # the text logs that were read with the dumps
    timed_out: tuple[int, ...] = ()  # ranks whose snapshot is a dump's, and whose time-out those logs show

    def describe(self) -> str:
        files = plural(self.files, "Flight Recorder dump" if self.way == "dumps" else "text log")
        if self.texts:
            return f"Read from {files} and {plural(self.texts, 'text log')}"
        return f"Read from {files}"


class ErrorPrinted(Event, frozen=True):
    """An exception of which the log does not tell the rank, or that the process may have survived."""

    error: Error
    who: str = ""  # as far as it is known, such as "local rank 1"
    last_words: bool = True  # False: the log goes on for long after it
    count: int = 1  # how often it was printed

    def describe(self) -> str:
        return f"{self.who.capitalize() or 'A process'} printed {self.error.headline}"


class FailurePrinted(Event, frozen=True):
    """A line outside any exception that the catalogue of known failures recognises."""

    text: str
    rank: int | None = None  # that printed it
    host: str = ""  # that it names
    last_words: bool = True  # False: training went on after it

    def describe(self) -> str:
        return self.text


class RanksAwaited(Event, frozen=True):
    """A library names the ranks that it waits for."""

    by: Literal["Horovod", "monitored_barrier"]
    missing: dict[int, tuple[str, ...]]  # rank -> the operations that it has not submitted
    waited: float = 0.0  # seconds
    gave_up: bool = False

    def describe(self) -> str:
        return f"{self.by} waits for {format_ranks(self.missing)}"


class Remark(Event, frozen=True):
    """Something that a launcher, a scheduler or a library wrote."""

    topic: Topic
    text: str

    def describe(self) -> str:
        return self.text
