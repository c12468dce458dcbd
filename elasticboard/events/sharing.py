"""Stores snapshots that were taken together on one line, with what they have in common only once."""

import itertools

from msgspec.structs import replace

from elasticboard.events.base import Record
from elasticboard.events.evidence import InitCall, Snapshot

MOST = 16  # snapshots on one line, which keeps it far below a reader's limit
_BLANK = Snapshot(0, "stall")
_LARGE = (
    "stacks",
    "children",
    "collectives",
    "call_paths",
    "group_calls",
    "jumps",
    "error",
    "groups",
    "positions",
)


class Snapshots(Record, frozen=True):
    """Several snapshots as they are stored. Readers get them one by one."""

    of: tuple[Snapshot, ...] = ()
    # For each: a field that is left out, and the earlier one that has it. An `init` differs in its rank.
    same: tuple[dict[str, int], ...] = ()

    def each(self) -> list[Record]:
        return [self._whole(own, same) for own, same in zip(self.of, self.same, strict=False)]

    def _whole(self, own: Snapshot, same: dict[str, int]) -> Snapshot:
        shared = {name: getattr(self.of[index], name) for name, index in same.items() if name in _LARGE}
        if "init" in same:
            shared["init"] = _as_called_by(own.rank, self.of[same["init"]])
        return replace(own, **shared)


def _as_called_by(rank: int, other: Snapshot) -> InitCall | None:
    return other.init and replace(other.init, rank=rank)


def _together(snapshots: list[Snapshot]) -> Snapshots:
    stored, references = [], []
    for position, own in enumerate(snapshots):
        same = {}
        for name in _LARGE:
            if value := getattr(own, name):
                equal = (index for index in range(position) if getattr(snapshots[index], name) == value)
                if (index := next(equal, None)) is not None:
                    same[name] = index
        if position and own.init and own.init == _as_called_by(own.rank, snapshots[0]):
            same["init"] = 0
        stored.append(replace(own, **{name: getattr(_BLANK, name) for name in same}))
        references.append(same)
    return Snapshots(tuple(stored), tuple(references), time=snapshots[0].time)


def share(records: list[Record]) -> list[Record]:
    shared: list[Record] = []
    for _, run in itertools.groupby(records, key=lambda record: (type(record), record.time // 60)):
        alike = list(run)
        snapshots = [record for record in alike if isinstance(record, Snapshot)]
        if len(snapshots) < 2:
            shared += alike
        else:
            shared += (_together(snapshots[start : start + MOST]) for start in range(0, len(snapshots), MOST))
    return shared
