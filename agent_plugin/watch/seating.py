"""Which of the processes that have called are ranks, and whether they begin a new round."""

from collections.abc import Mapping, Sequence

from agent_plugin.watch.arrivals import Arrival, Claim
from agent_plugin.watch.station import World

GATHER = 0.3  # seconds for peers that were started together to call
PEERS_PATIENCE = 3.0  # seconds for a process to say its rank before that is worked out from its peers'


def _said(arrival: Arrival, seated: Mapping[int, Arrival]) -> Claim | None:
    """The launcher's word comes first, as the script's may be the mistake. Below a rank it is inherited."""
    below_a_rank = any(other.pid in arrival.ancestors and not other.exited for other in seated.values())
    return arrival.joined if below_a_rank else arrival.launched or arrival.joined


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
    unsure = [arrival for arrival in said if not arrival.launched]
    if unsure and all(arrival.alive for arrival in said):
        patience = (
            PEERS_PATIENCE if any(one.is_peer_of(other) for one in silent for other in unsure) else GATHER
        )
        if now - min(arrival.joined_at for arrival in unsure) < patience:
            return {}
    live = {other: Claim(rank, world) for rank, other in seated.items() if world and not other.exited}
    for arrival in silent:
        if now - arrival.arrived >= PEERS_PATIENCE or not arrival.alive:
            said |= {arrival: claim} if (claim := _worked_out(arrival, live | said)) else {}
    return said


def stands_in_for(arrival: Arrival, holder: Arrival) -> bool:
    """Of a wrapper script and the Python below it, the rank is the one that calls init_process_group."""
    related = holder.pid in arrival.ancestors or arrival.pid in holder.ancestors
    return related and not holder.exited and not holder.joining


def twin_of(arrival: Arrival, holder: Arrival) -> bool:
    """Two live processes of one launcher have passed the same rank."""
    return not holder.exited and holder.is_peer_of(arrival) and not arrival.launched


def begins_round(arrival: Arrival, claim: Claim, seated: Mapping[int, Arrival], world: World | None) -> bool:
    holder = seated.get(claim.rank)
    if not world or (claim.world.size, claim.world.run_id) != (world.size, world.run_id):
        return True
    if holder:
        return not (stands_in_for(arrival, holder) or twin_of(arrival, holder))
    return all(other.exited and other.died < arrival.arrived for other in seated.values()) and (
        claim.world != world or any(other.restarts != arrival.restarts for other in seated.values())
    )
