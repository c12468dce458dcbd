"""Named numbers that ranks take at their steps, such as the loss. A new one needs no new kind of record."""

import math
from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta

from elasticboard.events.base import Event, Record, Value

_Whole = Annotated[int, Meta(ge=-(2**53), le=2**53)]  # a float can hold it
_Ago = Annotated[float, Meta(ge=-1e9, le=1e9)]  # seconds
Number = (
    _Whole | float | Literal["nan", "inf", "-inf"]
)  # JSON has no numbers for those; `float` reads them all

# values: as they were measured. spikes: the same, but kept for standing out, so they are no fair sample.
# copies: spikes that are among the ordinary values too. means: each is the mean over the steps since the one
# before.
Holds = Literal["values", "spikes", "copies", "means"]

AVERAGED = "phase/"  # names that begin so are parts of a whole, and are thinned to means


def to_number(value: float) -> Number:
    """Returns the value as the log stores it."""
    if math.isfinite(value):
        return int(value) if value.is_integer() and abs(value) < 2**53 else value
    if math.isnan(value):
        return "nan"
    return "inf" if value > 0 else "-inf"


class Table(Value, frozen=True):
    """The values that some ranks of one node have taken at the same steps."""

    ranks: tuple[_Whole, ...]
    steps: tuple[_Whole, ...]  # the worker's own count, from 1 in each round, unless `own_steps`
    ago: tuple[_Ago, ...]  # for each step, the seconds between it and the record that has this table
    # By name: the first rank's value at each step, then the second rank's, and so on. Where all ranks have
    # the same values, they are there once.
    values: dict[str, tuple[Number, ...]]
    holds: Holds = "values"
    own_steps: bool = False  # the script has given the steps to `eb.log`

    def __post_init__(self) -> None:
        count = len(self.steps)
        sizes = set(map(len, self.values.values()))
        if not count or len(self.ago) != count or not sizes <= {count, count * len(self.ranks)}:
            raise ValueError("the values of a table do not fit its ranks and steps")

    @property
    def has_spikes(self) -> bool:
        return self.holds in ("spikes", "copies")

    def rows(self, name: str) -> Iterator[tuple[int, tuple[Number, ...]]]:
        """Yields each rank with its values of this name, one for each step."""
        values, count = self.values.get(name, ()), len(self.steps)
        for index, rank in enumerate(self.ranks if values else ()):
            yield rank, values if len(values) == count else values[index * count : (index + 1) * count]


class Measurements(Record, frozen=True):
    """A piece of a node's thinned curves. A `Job` does not hold these: see `reading/curves.py`."""

    tables: tuple[Table, ...] = ()

    @property
    def has_spikes(self) -> bool:
        return any(table.has_spikes for table in self.tables)


class NonFiniteValue(Event, frozen=True):
    """The first NaN or infinity that a rank has measured under one name in this round."""

    rank: int
    name: str
    step: int  # as in a `Table`
    value: Number
    own_step: bool = False
    ago: float = 0.0  # seconds between the measurement and this event

    def describe(self) -> str:
        of = "" if self.own_step else " of this round"
        return f"On rank {self.rank}, {self.name} is {self.value} at step {self.step:,}{of}"
