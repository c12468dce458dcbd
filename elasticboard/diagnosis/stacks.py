"""Ranks with equal stacks, together."""

from dataclasses import dataclass

from elasticboard.events import Snapshot
from elasticboard.state import Round


@dataclass(frozen=True)
class StackGroup:
    ranks: list[int]
    snapshot: Snapshot  # the lowest rank's


def group_stacks(round: Round) -> list[StackGroup]:
    """By the training thread's latest stack. The smallest group comes first: it is usually the odd one."""
    groups: dict[tuple[tuple[str, int], ...], StackGroup] = {}
    for rank, snapshot in sorted(round.snapshots.items()):
        key = tuple((frame.file, frame.line) for frame in snapshot.frames)
        groups.setdefault(key, StackGroup([], snapshot)).ranks.append(rank)
    return sorted(groups.values(), key=lambda group: (len(group.ranks), group.ranks[0]))
