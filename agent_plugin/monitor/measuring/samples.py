"""Reads the values that a probe puts in shared memory. `probe/measuring/shared_values.py` has the layout."""

import os
from collections import defaultdict
from typing import BinaryIO, NamedTuple

from agent_plugin.probe.measuring import shared_values as layout
from agent_plugin.probe.measuring.shared_values import Kind
from elasticboard.events.measurements import AVERAGED


class Sample(NamedTuple):
    """One measured value."""

    step: int  # the worker's own count, unless the script has given it to `eb.log`
    time: float  # by `time.monotonic`
    value: float


_new_tuple = tuple.__new__  # half the cost of calling `Sample`


class Name(NamedTuple):
    """What a value is a value of."""

    text: str
    kind: Kind

    @property
    def is_averaged(self) -> bool:
        return self.kind == "curve" and self.text.startswith(AVERAGED)

    @property
    def is_time(self) -> bool:
        return self.is_averaged or self == ("step_time", "curve")


class SampleReader:
    """Follows one process's values."""

    def __init__(self, memory: BinaryIO) -> None:
        self.memory = memory
        self.lost = 0  # values that were overwritten before they were read
        self._read = 0
        self._awaited: list[int] = []  # entries that one thread had yet to write when another wrote the next
        self._names: dict[int, Name] = {}

    def read(self) -> dict[Name, list[Sample]]:
        """Returns the values that are new, in their order."""
        [written] = layout.WRITTEN.unpack(self._bytes(0, layout.WRITTEN.size))
        first = max(self._read, written - layout.RING_ENTRIES)
        self.lost += first - self._read
        self._read = max(self._read, written)
        found: defaultdict[int, list[Sample]] = defaultdict(list)
        late = b"".join(self._entries(number, number + 1) for number in self._awaited)
        numbers, self._awaited = [*self._awaited, *range(first, written)], []
        entries = layout.ENTRY.iter_unpack(late + self._entries(first, written))
        for expected, (number, name, step, time, value) in zip(numbers, entries, strict=True):
            if number == expected and time:
                found[name].append(_new_tuple(Sample, (step, time, value)))
            elif number > expected or expected < written - layout.RING_ENTRIES:
                self.lost += 1
            else:
                self._awaited.append(expected)
        samples: defaultdict[Name, list[Sample]] = defaultdict(list)
        for name, own in found.items():
            samples[self._name(name)] += own
        return samples

    def _bytes(self, offset: int, size: int) -> bytes:
        return os.pread(self.memory.fileno(), size, offset) if size > 0 else b""

    def _entries(self, first: int, end: int) -> bytes:
        slot, size = first % layout.RING_ENTRIES, layout.ENTRY.size
        before_wrap = min(end - first, layout.RING_ENTRIES - slot)
        older = self._bytes(layout.RING_AT + slot * size, before_wrap * size)
        return older + self._bytes(layout.RING_AT, (end - first - before_wrap) * size)

    def _name(self, number: int) -> Name:
        if number not in self._names:
            data = self._bytes(layout.NAMES_AT + number * layout.NAME.size, layout.NAME.size)
            kind, text = layout.NAME.unpack(data)
            self._names[number] = Name(text.decode(errors="replace"), layout.KINDS[kind])
        return self._names[number]
