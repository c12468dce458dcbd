"""Works out which rank wrote each dump. A dump does not say, but its file name and its groups show it."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from elasticboard.importers.dumps.digest import Digest
from elasticboard.importers.limits import MAX_WORLD, Unreadable

_DIGITS = re.compile(r"[0-9]+")
_PACKED = re.compile(r"\.bz2$")

_Reading = list[tuple[str, int] | None]  # for each dump: its name without the rank, and the rank


@functools.lru_cache(maxsize=16)
def _common_ranks(*groups: tuple[int, ...]) -> frozenset[int]:
    """Returns the ranks that are in all these groups. Cached, since most ranks have the same groups."""
    return frozenset(groups[0]).intersection(*groups[1:])


def _possible_ranks(dump: Digest) -> frozenset[int] | None:
    """Returns the ranks that can have written a dump, or None if its groups do not tell.

    A rank knows only the groups that it is in. gloo lists every group under the empty name.
    """
    groups = sorted((members for name, members in dump.groups.items() if name and members), key=len)
    return _common_ranks(*groups[:8]) or None if groups else None


def _readings(dumps: Sequence[Digest]) -> Iterator[_Reading]:
    """Yields each way to read ranks from the file names.

    It tries each number in the names, the last first, and also without leading digits that all have in
    common.
    """
    names = [_PACKED.sub("", dump.file.name) for dump in dumps]
    runs = [list(_DIGITS.finditer(name))[::-1] for name in names]
    for place in range(min(8, max(map(len, runs)))):
        found = [own[place] if place < len(own) else None for own in runs]
        digits = [run[0] for run in found if run]
        for cut in range(min(20, *map(len, digits))):
            if len({number[:cut] for number in digits}) > 1:
                break
            yield [
                (name[: run.start()] + name[run.end() :], int(run[0][cut:][:9])) if run else None
                for name, run in zip(names, found, strict=True)
            ]


def _score(reading: _Reading, possible: list[frozenset[int] | None]) -> tuple[int, bool]:
    """Scores a reading by how many distinct ranks fit their groups, and whether they start low."""
    ranks = {
        item[1]
        for item, own in zip(reading, possible, strict=True)
        if item and item[1] < MAX_WORLD and (own is None or item[1] in own)
    }
    return len(ranks), any(possible) or min(ranks, default=0) <= len(ranks)


def by_rank(dumps: Sequence[Digest], notes: list[str]) -> dict[int, Digest]:
    """Returns each rank's dump. Where a rank has several, those of the newest series of file names count."""
    possible = [_possible_ranks(dump) for dump in dumps]
    unnamed: _Reading = [None] * len(dumps)
    reading = max(_readings(dumps), key=lambda item: _score(item, possible), default=unnamed)
    series: dict[str, dict[int, Digest]] = defaultdict(dict)
    for dump, item, own in zip(dumps, reading, possible, strict=True):
        if item and item[1] < MAX_WORLD and (own is None or item[1] in own):
            series[item[0]][item[1]] = dump
        elif own and len(own) == 1:
            series[dump.file.name][min(own)] = dump
        else:
            notes.append(
                f"{dump.file.name} is left out: its name has no number that fits a rank of its groups."
            )
    if not series:
        raise Unreadable(
            f"Cannot tell which rank wrote {dumps[0].file.name}. End each dump's name in its rank, as "
            f"torch does."
        )

    def worth(own: dict[int, Digest]) -> tuple[float, int, int]:
        values = own.values()
        return (
            max(d.latest for d in values),
            sum(d.whole for d in values),
            sum(bool(d.frames) for d in values),
        )

    chosen: dict[int, Digest] = {}
    for ranks in sorted(series.values(), key=worth, reverse=True):
        if chosen.keys().isdisjoint(ranks):
            chosen |= ranks
        else:
            notes.append(
                f"{ranks[min(ranks)].file.name} and its series are left out: other dumps have those ranks."
            )
    return dict(sorted(chosen.items()))
