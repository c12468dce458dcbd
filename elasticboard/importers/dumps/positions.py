"""Works out how far each rank has come in each group, also where its dump has no entry of that group.

A dump may hold only unfinished operations, so the rank that the others wait for often has none. Its
counters remain, but under numbers that only its own process knew the names of.
"""

from collections.abc import Mapping

from elasticboard.events.recorder import names_in_order
from elasticboard.importers.dumps.digest import Digest


def _names(dump: Digest, alike: Mapping[frozenset[int], list[Digest]]) -> dict[int, str]:
    """Returns the names of a dump's groups by their numbers, if need be from dumps with the same numbers."""
    if in_order := names_in_order(dump.status, dump.groups, dump.names):
        return in_order
    borrowed = {
        number: name
        for peer in alike[frozenset(dump.status)]
        for number, name in peer.names.items()
        if name in dump.groups
    }
    return {0: "0"} | borrowed | dump.names


def positions(dumps: Mapping[int, Digest]) -> dict[int, dict[str, int]]:
    """Returns `Snapshot.positions` for each rank."""
    backends = {key.partition(":")[2]: key for dump in dumps.values() for key in dump.positions}
    exchanging = {name for dump in dumps.values() for name in dump.exchanging}
    alike: dict[frozenset[int], list[Digest]] = {}
    for dump in dumps.values():
        alike.setdefault(frozenset(dump.status), []).append(dump)
    found = {}
    for rank, dump in dumps.items():
        counted = {}
        for number, name in _names(dump, alike).items():
            if (status := dump.status.get(number)) and name in backends and name not in exchanging:
                count = status.last_enqueued_collective if dump.whole else status.last_completed_collective
                counted[backends[name]] = max(count, 0)
        found[rank] = counted | dump.positions
    return found
