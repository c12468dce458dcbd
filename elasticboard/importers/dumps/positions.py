"""How far each rank has come in each group, also where its dump has no entry of that group.

A dump may hold only unfinished operations, so the rank that the others wait for often has none. Its
counters remain, but under numbers that only its own process knew the names of.
"""

from collections.abc import Mapping

from elasticboard.importers.dumps.digest import Digest


def _names(dump: Digest, alike: Mapping[frozenset[int], list[Digest]]) -> dict[int, str]:
    named = [name for name in dump.groups if name]
    if len(named) == len(dump.status) and all(name.isdecimal() for name in named):
        # Both count the calls of new_group.
        in_order = dict(zip(sorted(dump.status), sorted(named, key=int), strict=True))
        if dump.names.items() <= in_order.items():
            return in_order
    borrowed = {
        number: name
        for peer in alike[frozenset(dump.status)]
        for number, name in peer.names.items()
        if name in dump.groups
    }
    return {0: "0"} | borrowed | dump.names


def positions(dumps: Mapping[int, Digest]) -> dict[int, dict[str, int]]:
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
