"""Gives imported events what a recorder would have: a writer, a number and a time."""

from collections.abc import Sequence

from msgspec.structs import replace

from elasticboard.events import Event, FilesRead
from elasticboard.events.base import LATEST_TIME

MOST_NOTES = 8


def abridged(notes: Sequence[str]) -> tuple[str, ...]:
    if len(notes) <= MOST_NOTES:
        return tuple(notes)
    return (*notes[:MOST_NOTES], f"{len(notes) - MOST_NOTES:,} more notes like these are left out.")


class Stream:
    def __init__(self) -> None:
        self._events: list[Event] = []
        self._clocks: dict[str, float] = {}

    def add(self, event: Event, node: str, round: int, time: float, read_from: str = "") -> None:
        """Adds an event. `read_from` names its source, and is empty for one that is inferred from others."""
        time = self._clocks[node] = max(time if time < LATEST_TIME else 0.0, self._clocks.get(node, 0.0))
        seq = len(self._events) + 1
        self._events.append(
            replace(event, time=time, node=node, writer=node, seq=seq, round=round, read_from=read_from)
        )

    def finished(self, read: FilesRead) -> list[Event]:
        first = min(self._events, key=lambda event: event.order)
        return [
            replace(read, notes=abridged(read.notes), time=first.time, node=first.node, writer=first.writer),
            *self._events,
        ]
