"""Hands measured values to the monitor through shared memory.

Writing one makes no system call, and the monitor can still read it after a segfault or a SIGKILL. The memory
holds the count of entries so far, a table of names, and a ring of entries.
"""

import ctypes
from itertools import count
from struct import Struct
from typing import Literal

from ..shared_counts import shared_memory

# curve: goes into the log, thinned.
# script: comes from `eb.log`. script_step: the same, with a step that the script has given.
Kind = Literal["curve", "script", "script_step"]
KINDS: tuple[Kind, ...] = ("curve", "script", "script_step")

MOST_NAMES = 1_024
NAME_BYTES = 254
RING_ENTRIES = 16_384  # the monitor reads four times a second, so this is 65,000 values a second

WRITTEN = Struct("q")
NAME = Struct(f"B{NAME_BYTES + 1}p")  # an index into KINDS, and the name in UTF-8
ENTRY = Struct("qqqdd")  # its own number, the name's number, step, monotonic time, value
NAMES_AT = WRITTEN.size
RING_AT = NAMES_AT + MOST_NAMES * NAME.size
SIZE = RING_AT + RING_ENTRIES * ENTRY.size


class SharedValues:
    """The writing side. Any thread may write, and no lock is taken."""

    def __init__(self) -> None:
        address, self.descriptor = shared_memory("elasticboard-values", SIZE)  # the caller closes that
        self._memory = memoryview((ctypes.c_char * SIZE).from_address(address)).cast("B")
        self._written = self._memory[:NAMES_AT].cast("q")
        self._entry_numbers, self._name_numbers = count(), count()
        self._names: dict[Kind, dict[str, int]] = {kind: {} for kind in KINDS}

    def write(self, name: str, kind: Kind, step: int, time: float, value: float) -> None:
        name_number = self._names[kind].get(name)
        if name_number is None:
            name_number = self._add_name(name, kind)
        number = next(self._entry_numbers)
        offset = RING_AT + number % RING_ENTRIES * ENTRY.size
        ENTRY.pack_into(self._memory, offset, number, name_number, step, time, value)
        self._written[0] = number + 1

    def _add_name(self, name: str, kind: Kind) -> int:
        number = next(self._name_numbers)
        if number >= MOST_NAMES:
            raise ValueError(f"more than {MOST_NAMES} names are measured")
        text = name.encode(errors="replace")
        NAME.pack_into(self._memory, NAMES_AT + number * NAME.size, KINDS.index(kind), text)
        self._names[kind][name] = number
        return number
