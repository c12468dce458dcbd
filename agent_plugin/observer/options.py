"""The flags that `watch` and `attach` share."""

import re
from dataclasses import dataclass

from elasticboard.alerts.receivers import BOARD_VARIABLE, VARIABLE, Receiver


@dataclass(frozen=True)
class Options:
    """The values of the flags that `watch` and `attach` share."""

    log: str | None
    name: str | None
    node: str | None
    hang_timeout: float
    gpu_timing: bool = False  # only for `watch`, as are the next two
    receivers: tuple[Receiver, ...] = ()
    board_url: str = ""
    no_output: bool = False  # only for `watch`
    no_metrics: bool = False

    def for_tasks(self) -> list[str]:
        """Returns the options as flags for a watcher in each task of a scheduler.

        Each finds its own node's name.
        """
        given = {"--board-log": self.log, "--board-name": self.name, "--hang-timeout": self.hang_timeout}
        flags = [f"{flag}={value}" for flag, value in given.items() if value]
        if self.gpu_timing:
            flags.append("--gpu-timing")
        if self.no_output:
            flags.append("--no-output")
        if self.no_metrics:
            flags.append("--no-metrics")
        return flags

    def environment_for_tasks(self) -> dict[str, str]:
        """Returns the options that must stay off a command line, which every user of a host can read."""
        urls = " ".join(re.sub(r"\s", "%20", receiver.url) for receiver in self.receivers)
        return {VARIABLE: urls, BOARD_VARIABLE: self.board_url} if urls else {}
