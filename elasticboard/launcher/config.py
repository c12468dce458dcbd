"""What the owner of a cluster hands to its supervisor."""

from pathlib import Path

import msgspec

from elasticboard.alerts.receivers import Receiver
from elasticboard.launcher.plan import Plan


class SupervisorConfig(msgspec.Struct):
    """A job to supervise. `source`, `receivers` and the plan's `env` may hold secrets."""

    plan: Plan
    source: str  # the log
    job: str
    owner: int = 0  # the pid of the supervisor's parent, if the job ends with that process
    scratch: str = ""  # a folder that the supervisor shares with its owner, if there is one
    receivers: tuple[Receiver, ...] = ()  # the supervisor sends the alerts, since it outlives every node
    board_url: str = ""  # for alerts to link to

    @property
    def board_file(self) -> Path:
        """Where the owner puts a board's address that it learns only later."""
        return Path(self.scratch, "board-url")
