"""The ranks' recent measurements, for rules and views that do not read the whole curves.

They come with each node's latest pulse, so they are about a second old:

- the latest value of each curve; for a `phase/` curve, the mean of its latest values. Of a job of more than
  2,048 ranks, only the nodes that are logged in detail give these;
- the latest 32 values of `loss`, from the nodes that are logged in detail. Those are all nodes
  of a job of up to 64 ranks, and otherwise the nodes of the first and the last rank.

Once a round is over, only the nodes that are logged in detail still have theirs. A replay has none within a
round. Steps are the worker's own count, which `job_step` turns into the job's.

A rule that needs every value gets a detector on the node: see `agent_plugin/monitor/measuring/detectors.py`.
"""

from collections import defaultdict

from elasticboard import events as ev
from elasticboard.state.rounds import Round


def recent_tables(round: Round) -> dict[str, list[ev.Table]]:
    """Returns, by name, the tables of the latest pulses that have it. This is the quickest way to them."""
    if "recent tables" not in round.memo:
        found: defaultdict[str, list[ev.Table]] = defaultdict(list)
        for pulse in round.pulses.values():
            for table in pulse.measured:
                for name in table.values:
                    found[name].append(table)
        round.memo["recent tables"] = dict(found)
    tables: dict[str, list[ev.Table]] = round.memo["recent tables"]
    return tables


def recent_values(round: Round, name: str) -> dict[int, list[tuple[int, float]]]:
    """Returns, by rank, the recent steps and values of one name, oldest first."""
    found: defaultdict[int, list[tuple[int, float]]] = defaultdict(list)
    for table in recent_tables(round).get(name, ()):
        for rank, values in table.rows(name):
            found[rank] += zip(table.steps, map(float, values), strict=True)
    return dict(found)
