"""What every record in the log has in common."""

import operator
import re

from msgspec import Struct

LATEST_TIME = 1e11  # seconds since the epoch; later ones overflow date libraries and can only be damage

# Sort key for display, which also identifies a record.
order = operator.attrgetter("time", "writer", "seq")


class Value(Struct, frozen=True, omit_defaults=True, gc=False):
    """The base of a record's parts.

    The garbage collector skips these: they form no cycles, and a large job's would cost it seconds.
    """


def _kind(class_name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", class_name).lower()


class Record(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False, tag_field="kind", tag=_kind):
    """One line of the log. The recorder fills in these fields."""

    time: float = 0.0  # seconds since the epoch, on the job's clock (see log/clock.py)
    node: str = ""  # empty for the launcher
    writer: str = ""  # one process's stream; a node that is started again has a new one
    seq: int = 0
    round: int = 0  # the writer's latest round; 0 before its first
    read_from: str = ""  # of an imported event: the file, and the line of a text log

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def order(self) -> tuple[float, str, int]:
        return self.time, self.writer, self.seq


class Event(Record, kw_only=True, frozen=True):
    """Something that happened once, kept for good."""

    def describe(self) -> str:
        """Returns the event as one line for a person."""
        raise NotImplementedError
