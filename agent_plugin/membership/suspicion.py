"""Tells a faulty node from a failing rank, by giving the node another rank and seeing which fails."""

import math
from collections.abc import Sequence
from itertools import takewhile

from agent_plugin.membership.ledger import Strike

MOVE_AFTER = 2  # failures; after only one, a rank is not moved away from its local files
EXCLUDE_AFTER = 3  # failures, at the least
ODDS = 25  # to 1 against a bug that hits a random rank; a job of two nodes needs six failures


def streak(strikes: Sequence[Strike]) -> list[Strike]:
    """Returns the latest strikes that are all one node's, newest first.

    A failure that another node has had as well is not the node's, and ends the streak.
    """
    if not strikes or not (agent := strikes[-1].agent):
        return []

    def is_own(strike: Strike) -> bool:
        return strike.agent is not None and strike.agent.is_same_node(agent)

    shared = {strike.signature for strike in strikes if not is_own(strike)}
    return list(takewhile(lambda item: is_own(item) and item.signature not in shared, reversed(strikes)))


def _has_moved(own: list[Strike]) -> bool:
    """Whether the node's last two failures were at different group ranks, with the same number of nodes.

    An earlier move proves nothing, since another bug may have begun since. Nor does a change of size:
    the last rank, for one, is still the last.
    """
    latest, before = own[:2]
    return latest.nodes == before.nodes and latest.group_rank != before.group_rank


def follows_the_node(strikes: Sequence[Strike], last_chance: bool) -> bool:
    """Whether the latest strikes are grounds to exclude their node.

    Among few nodes, chance alone soon hits one thrice. So more strikes are awaited, unless this is the
    `last_chance` and the job would fail instead.
    """
    own = streak(strikes)
    odds = math.prod(strike.nodes for strike in own[:-1])
    return len(own) >= EXCLUDE_AFTER and _has_moved(own) and (last_chance or odds >= ODDS)


def has_suspect(strikes: Sequence[Strike]) -> bool:
    return len(streak(strikes)) >= MOVE_AFTER


def swap_for(strikes: Sequence[Strike], ids: Sequence[str]) -> tuple[int, int] | None:
    """Returns the two group ranks to exchange so that a suspect gets another, or None if none need be.

    Group rank 0 moves only if it must, since a script may keep its checkpoints on that node's own disk.
    """
    own = streak(strikes)
    if len(own) < MOVE_AFTER or len(ids) < 2:
        return None
    latest = own[0]
    if not latest.agent or latest.agent.id not in ids:
        return None
    place = ids.index(latest.agent.id)
    if latest.nodes == len(ids) and place != latest.group_rank:
        return None
    return place, place + 1 if place + 1 < len(ids) else place - 1
