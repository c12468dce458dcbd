"""Saves that the agents make just in time, through the function that the script has given to `on_save`."""

from typing import Literal

from elasticboard.events.base import Event
from elasticboard.events.text import format_duration

DEFAULT_SAVE_TIMEOUT = 60.0  # seconds; a few GB to a shared file system, with room to spare

# command: `elasticboard save`. time_limit: Slurm's is near. stop: the workers are stopped as planned.
SaveReason = Literal["command", "time_limit", "stop", "fault"]
# skipped: the function was not called. After failed and timed_out, the files are as they were before.
SaveOutcome = Literal["saved", "skipped", "failed", "timed_out"]

_OCCASIONS: dict[SaveReason, str] = {
    "command": "on request",
    "time_limit": "before the time limit",
    "stop": "before the stop",
    "fault": "after the fault",
}


class SaveRegistered(Event, frozen=True):
    """A node's workers have a save function. Logged again if what is known of it changes."""

    timeout: float = DEFAULT_SAVE_TIMEOUT
    survivor_saves: bool = False  # as far as is known, one rank could save alone after a fault
    lacks_step: bool = False  # the step that the script has resumed from is not known, so nothing saves

    def describe(self) -> str:
        if self.lacks_step:
            return "The script cannot be saved, since the step that it has resumed from is not known"
        when = "before planned stops and after faults" if self.survivor_saves else "before planned stops"
        return f"The script saves {when}"


class JustInTimeSave(Event, frozen=True):
    """How one attempt to call the script's save function has ended. One node logs it for all."""

    reason: SaveReason
    outcome: SaveOutcome
    step: int | None = None  # the job's, as the function was given it; None if it is not known
    survivor: int | None = None  # the rank that saved alone; None where all ranks were to call the function
    duration: float = 0.0  # seconds in the function, on the slowest rank
    detail: str = ""  # a clause on why it was not made
    command: str = ""  # the id of the `save` that asked for it
    attempt: str = ""  # names it; the checkpoint events of its function have the same

    def describe(self) -> str:
        occasion = _OCCASIONS[self.reason]
        if self.outcome != "saved":
            return f"No save {occasion}: {self.detail}"
        who = "All ranks" if self.survivor is None else f"Rank {self.survivor}"
        saved = "saved" if self.step is None else f"saved step {self.step:,}"
        return f"{who} {saved} {occasion}, in {format_duration(self.duration)}"
