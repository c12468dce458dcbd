"""Memory that grows from step to step."""

from typing import Literal

from elasticboard.events.base import Event
from elasticboard.events.stacks import Frame
from elasticboard.events.text import format_bytes

# "rank": its own process. "children": its child processes, such as a DataLoader's workers. "copies": pages of
# the rank's that its forked children copy as they write to them. "gpu": its tensors on its GPU.
Place = Literal["rank", "children", "copies", "gpu"]


class MemoryGrowing(Event, frozen=True):
    """A rank's memory grows steadily. It is repeated with new figures now and then. Sizes are in bytes."""

    rank: int
    place: Place
    per_step: int
    per_second: int
    grown: int = 0  # in `steps` and `seconds`, over which it has been measured
    steps: int = 0
    seconds: float = 0.0
    began_ago: float = 0.0  # seconds between the start of those and this record
    size: int | None = None
    free: int | None = None  # until `limit`, which is the GPU's, the host's or a cgroup's
    limit: int | None = None
    of_cgroup: bool = False
    holder: str = ""  # the script's variable that grows along with it
    keeps_graphs: bool = False  # what is added to that is attached to autograd's graph
    where: Frame | None = None  # the line that adds to it
    over: bool = False  # the growth has stopped

    def describe(self) -> str:
        what = f"The {'GPU ' if self.place == 'gpu' else ''}memory of rank {self.rank}"
        what += "'s child processes" if self.place in ("children", "copies") else ""
        return (
            f"{what} no longer grows"
            if self.over
            else f"{what} grows by {format_bytes(self.per_step)} a step"
        )
