"""Checks that the nodes can connect to each other on a freely chosen port, as the workers will."""

from collections import defaultdict
from collections.abc import Iterator

from agent_plugin.doctor.checks.comparing import verb
from agent_plugin.doctor.reports import Reach, Reports
from agent_plugin.doctor.result import Check, Problem
from elasticboard.diagnosis.wording import node_names
from elasticboard.events.text import plural

OPEN_PORTS = (
    "Besides the rendezvous's port, gloo and NCCL use any free one. Let the nodes reach each other on all "
    "of net.ipv4.ip_local_port_range, in firewalls, security groups and network policies."
)


def check(reports: Reports) -> Check:
    found, count = list(problems(reports)), sum(map(len, reports.reaches.values()))
    if reports.foreign_store:
        summary = f"A store was already open at {reports.endpoint}. It may be an earlier job's."
        advice = "End that job or choose another port, since this one would depend on it."
        found.append(Problem("warning", [], summary, advice))
    if not found and not count:
        return Check.skipped("ports", "There is no other node to connect to.")
    return Check.of("ports", found, f"{plural(count, 'connection')} between nodes worked.")


def problems(reports: Reports) -> Iterator[Problem]:
    attempts = [
        (node, reach)
        for node, reaches in reports.reaches.items()
        for reach in reaches
        if reach.peer not in reports.dropped
    ]
    failed = [(node, reach) for node, reach in attempts if reach.error]
    reached = {reach.peer for _, reach in attempts if not reach.error}
    reaching = {node for node, reach in attempts if not reach.error}
    closed: dict[str, Reach] = {}
    stuck: dict[str, Reach] = {}
    rest: dict[str, list[Reach]] = defaultdict(list)
    for node, reach in failed:
        if reach.peer not in reached:
            closed.setdefault(reach.peer, reach)
        elif node not in reaching:
            stuck.setdefault(node, reach)
        else:
            rest[node].append(reach)
    stuck = {node: reach for node, reach in stuck.items() if node not in closed}
    if closed:
        summary = f"No node can connect to {node_names(sorted(closed))} ({closed[min(closed)].error})."
        yield Problem("failed", sorted(closed), summary, OPEN_PORTS)
    if stuck:
        summary = f"{verb(stuck, 'reaches', 'reach')} no other node ({stuck[min(stuck)].error})."
        yield Problem("failed", sorted(stuck), summary, OPEN_PORTS)
    for node, reaches in rest.items():
        peers = [reach.peer for reach in reaches]
        summary = f"{node} cannot connect to {node_names(peers)} ({reaches[0].error}), although others can."
        yield Problem("failed", sorted([node, *peers]), summary, OPEN_PORTS)
