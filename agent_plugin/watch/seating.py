"""Which of the processes that have called are ranks, and whether they begin a new round."""

import itertools
from collections.abc import Mapping, Sequence

from agent_plugin.observer.placement import Claim, World
from agent_plugin.watch.arrivals import Arrival

PEERS_PATIENCE = 3.0  # seconds for a process to say its rank before that is worked out from its peers'


def _said(arrival: Arrival, seated: Mapping[int, Arrival]) -> Claim | None:
    """The launcher's word comes first, as the script's may be the mistake. Below a rank it is inherited."""
    above = [other for other in seated.values() if other.pid in arrival.ancestors and not other.exited]
    if not above:
        return arrival.launched or arrival.joined
    claim = arrival.joined
    for parent in above:
        # Lightning's first rank starts the rest. Any other child of a rank has a world of its own.
        if (
            claim
            and parent.joined
            and (claim.world.size != parent.joined.world.size or claim.rank == parent.rank)
        ):
            return None
    return claim


def _worked_out(arrival: Arrival, known: Mapping[Arrival, Claim]) -> Claim | None:
    """A rank that never reaches init_process_group is the one that its peers leave out."""
    peers = {other: claim for other, claim in known.items() if other.is_peer_of(arrival) and other.joining}
    firsts = {claim.rank - other.local_rank for other, claim in peers.items() if other.local_rank is not None}
    if arrival.local_rank is None or len(firsts) != 1:
        return None
    rank, world = firsts.pop() + arrival.local_rank, next(iter(peers.values())).world
    free = 0 <= rank < world.size and all(claim.rank != rank for claim in known.values())
    return Claim(rank, world) if free else None


def claims(
    waiting: Sequence[Arrival], seated: Mapping[int, Arrival], world: World | None, now: float
) -> dict[Arrival, Claim]:
    """The processes whose rank is known by now."""
    said = {arrival: claim for arrival in waiting if (claim := _said(arrival, seated))}
    silent = [arrival for arrival in waiting if arrival not in said and arrival.local_rank is not None]
    live = {other: Claim(rank, world) for rank, other in seated.items() if world and not other.exited}
    late = [arrival for arrival in said if not arrival.launched and arrival.local_rank is not None]
    waited = now - min((arrival.joined_at for arrival in late), default=now)
    whole = any(len(said) + len(live) >= claim.world.size for claim in said.values())
    if late and not whole and waited < PEERS_PATIENCE and all(arrival.alive for arrival in said):
        return {}  # so that the node takes its place in the round once, with all its ranks
    for arrival in silent:
        if max(waited, now - arrival.arrived) >= PEERS_PATIENCE or not arrival.alive:
            said |= {arrival: claim} if (claim := _worked_out(arrival, live | said)) else {}
    return said


def _stands_in_for(arrival: Arrival, holder: Arrival) -> bool:
    """Of a wrapper script and the Python below it, the rank is the one that calls init_process_group."""
    related = holder.pid in arrival.ancestors or arrival.pid in holder.ancestors
    return related and not holder.exited and not holder.joining


def _is_twin(arrival: Arrival, holder: Arrival) -> bool:
    """Two live processes of one launcher have passed the same rank."""
    return not holder.exited and holder.is_peer_of(arrival) and not arrival.launched


def begins_round(arrival: Arrival, claim: Claim, seated: Mapping[int, Arrival], world: World | None) -> bool:
    holder = seated.get(claim.rank)
    if not world or (claim.world.size, claim.world.run_id) != (world.size, world.run_id):
        return True
    if holder:
        return not (_stands_in_for(arrival, holder) or _is_twin(arrival, holder))
    return all(other.exited and other.died < arrival.arrived for other in seated.values()) and (
        claim.world != world or any(other.restarts != arrival.restarts for other in seated.values())
    )


def ranks_for(claims: Mapping[Arrival, Claim], seated: Mapping[int, Arrival]) -> dict[Arrival, int]:
    """For the first claim and those that belong with it. A twin gets a free rank, so that both are seen."""
    first, claim = next(iter(claims.items()))
    # What a launcher has numbered is seated one by one, since the next may be a helper below it.
    together = [one for one, own in claims.items() if own.world.size == claim.world.size]
    taken, ranks = dict(seated), {}
    for arrival in [first] if first.launched else sorted(together, key=lambda one: one.local_rank or 0):
        rank = claims[arrival].rank
        if rank in taken and _is_twin(arrival, taken[rank]):
            rank = next(free for free in itertools.count(arrival.local_rank or 0) if free not in taken)
        taken[rank], ranks[arrival] = arrival, rank
    return ranks
