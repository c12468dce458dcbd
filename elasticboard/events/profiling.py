"""The recording of a few steps with torch.profiler."""

from typing import Literal

from elasticboard.events.base import Event
from elasticboard.events.text import format_bytes, plural

DEFAULT_PROFILED_STEPS = 3
MOST_PROFILED_STEPS = 100  # Perfetto cannot open the trace of many more
MOST_PROFILED_RANKS = 64  # each writes a file of its own
STEP_TIMEOUT = 30.0  # seconds for which a rank waits for a step to begin with, unless its steps are slow
LONGEST_PAUSE = 180.0  # seconds that starting the profiler or writing a trace may take; longer is a hang


class ProfileProgress(Event, frozen=True):
    """One rank has reached a stage of a `profile` command. While "starting" and "writing" it stands still."""

    command: str  # its id
    rank: int
    stage: Literal["starting", "recording", "writing", "saved", "failed"]
    steps: int = 0  # whole ones in the trace
    host: str = ""  # these three say where the trace is, once it is saved
    path: str = ""
    size: int = 0  # bytes
    detail: str = ""  # why it has failed, or has ended before all its steps were recorded

    @property
    def is_final(self) -> bool:
        return self.stage in ("saved", "failed")

    def describe(self) -> str:
        match self.stage:
            case "saved":
                early = f"; it ended early because {self.detail}" if self.detail else ""
                trace = f"{self.path} ({format_bytes(self.size)})"
                return f"Rank {self.rank} recorded {plural(self.steps, 'step')} in {trace}{early}"
            case "failed":
                return f"Rank {self.rank} was not profiled: {self.detail}"
            case "writing":
                return f"Rank {self.rank} pauses to write its profile"
            case "recording":
                return f"Rank {self.rank} is being profiled"
        return f"Rank {self.rank} starts the profiler"
