"""What a scheduler, such as Slurm or Kubernetes, does with the job's nodes. The supervisor logs these."""

from typing import Literal

from elasticboard.events.base import Event

EndCause = Literal[
    "exited",  # the agent ended by itself, with whatever exit code
    "killed",  # by a signal, and the scheduler does not say why
    "cancelled",  # a person told the scheduler to end it
    "time_limit",
    "preempted",
    "evicted",
    "node_failure",
    "out_of_memory",
    "cannot_start",  # it was refused, or its image was not found
    "vanished",  # the scheduler no longer lists it
]

_ENDINGS = {
    "exited": "has exited",
    "killed": "was killed",
    "cancelled": "was cancelled",
    "time_limit": "reached its time limit",
    "preempted": "was preempted",
    "evicted": "was evicted",
    "node_failure": "ended because its machine failed",
    "out_of_memory": "ran out of memory",
    "cannot_start": "could not start",
    "vanished": "is no longer known to the scheduler",
}


class NodeQueued(Event, frozen=True):
    """A node has been submitted and does not run yet. Logged again whenever the reason changes."""

    target: str
    id: str  # the scheduler's, such as a Slurm job's number or a pod's name
    reason: str = ""  # in the scheduler's own words

    def describe(self) -> str:
        return f"{self.target} is queued as {self.id}" + (f": {self.reason}" if self.reason else "")


class NodeAllocated(Event, frozen=True):
    """The scheduler has started a node on a machine. Its agent logs only once torch is imported."""

    target: str
    id: str
    host: str  # the scheduler's name for the machine

    def describe(self) -> str:
        return f"{self.target} runs as {self.id} on {self.host}"


class NodeEnded(Event, frozen=True):
    """A node's batch job or pod has ended, or will never start."""

    target: str
    id: str
    cause: str  # an EndCause; a plain string, so that a cause from a later version decodes
    reason: str = ""  # in the scheduler's own words
    host: str = ""
    exit_code: int | None = None
    asked: bool = False  # a command, or the job's end, had told it to go
    requeued: bool = False  # the supervisor submits it again
    output: str = ""  # its last lines, where it has failed

    @property
    def failed(self) -> bool:
        """Whether it ended against the job's wishes, and not by an exit with code 0."""
        return not self.asked and not (self.cause == "exited" and not self.exit_code)

    @property
    def how(self) -> str:
        """A clause without its subject, such as "was preempted (PREEMPTED)"."""
        if self.cause == "exited" and self.exit_code:
            return f"exited with code {self.exit_code}"
        return _ENDINGS.get(self.cause, "has ended") + (f" ({self.reason})" if self.reason else "")

    def describe(self) -> str:
        if self.asked:
            return f"{self.target} has ended, as it was told to"
        return f"{self.target} {self.how}" + (", and goes back into the queue" if self.requeued else "")


class SchedulerUnreachable(Event, frozen=True):
    """The scheduler has stopped answering the supervisor. Running nodes are not affected."""

    detail: str

    def describe(self) -> str:
        return f"The scheduler does not answer: {self.detail}"


class SchedulerRestored(Event, frozen=True):
    """The scheduler answers the supervisor again."""

    def describe(self) -> str:
        return "The scheduler answers again"


class SupervisorInterrupted(Event, frozen=True):
    """A signal ends the supervisor, and its rendezvous. The nodes stay, and wait for the next supervisor."""

    def describe(self) -> str:
        return "The supervisor has been told to end, and leaves the nodes to its successor"
