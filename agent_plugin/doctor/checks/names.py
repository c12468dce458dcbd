"""Checks that the nodes' names resolve, and that gloo and NCCL will choose a reachable interface."""

from collections import defaultdict
from collections.abc import Iterator

from agent_plugin.doctor.checks.comparing import sides
from agent_plugin.doctor.reports import Network, Reach, Reports, Resolution
from agent_plugin.doctor.result import Check, Problem, Severity
from agent_plugin.membership.connect import is_loopback
from elasticboard.diagnosis.wording import node_names


def check(reports: Reports) -> Check:
    if_well = "Every name that the job needs leads to its node."
    if not reports.spans_machines:
        if_well = "Enough for a job on one machine."
        hostname = next((survey.network.hostname for survey in reports.surveys.values()), None)
        if hostname and (flaw := _name_problem(hostname)):
            if_well += f" For one on several, mind that {hostname.name} {flaw}."
    return Check.of("names", [*_master_names(reports), *interface_problems(reports)], if_well)


def _name_problem(resolution: Resolution) -> str:
    """Returns why a name is of no use to another machine, or nothing."""
    if resolution.error:
        return f"does not resolve ({resolution.error})"
    return f"resolves to loopback ({resolution.addresses[0]})" if is_loopback(resolution.addresses[0]) else ""


def _flaw_seen_by(node: str, reach: Reach, reports: Reports) -> str:
    if not (resolution := reach.resolution):
        return ""
    if reports.share_a_machine(node, reach.peer) and not resolution.error:
        return ""
    if reach.address and reach.address not in resolution.addresses:
        return (
            _name_problem(resolution) or f"resolves to {resolution.addresses[0]}, where it does not answer,"
        )
    return _name_problem(resolution)


def _master_names(reports: Reports) -> Iterator[Problem]:
    """Yields a problem for each node whose own name does not lead the others to it.

    Any node can get rank 0, and all workers then connect to the name that it has for itself.
    """
    seen_by: dict[tuple[str, str], list[str]] = defaultdict(list)
    for node, reaches in reports.reaches.items():
        for reach in reaches:
            if flaw := _flaw_seen_by(node, reach, reports):
                seen_by[reach.peer, flaw].append(node)
    # If one node resolves no peer's name while the others do, that node is the one at fault.
    blind = [
        node
        for node, reaches in reports.reaches.items()
        if len(reaches) > 1 and all(reach.resolution and reach.resolution.error for reach in reaches)
    ]
    if len(blind) * 2 >= len(reports.reaches):
        blind = []
    if blind:
        summary = f"On {node_names(blind)}, no other node's name resolves."
        yield Problem("failed", blind, summary, "Check /etc/resolv.conf and /etc/hosts there.")
    flaws: dict[str, tuple[str, list[str]]] = {}
    for (peer, flaw), nodes in sorted(seen_by.items()):
        if witnesses := [node for node in nodes if node not in blind]:
            flaws.setdefault(peer, (flaw, witnesses))
    for peers in sides({peer: flaw for peer, (flaw, _) in flaws.items()}).values():
        (flaw, witnesses), name = flaws[peers[0]], reports.surveys[peers[0]].network.master_name
        others = f" The same holds for {node_names(peers[1:])}." if peers[1:] else ""
        yield Problem(
            "failed",
            peers,
            f"{peers[0]} calls itself {name}, which {flaw} on {node_names(witnesses)}.{others}",
            "Workers connect to that name when the node has rank 0. Give it the node's real address in DNS "
            "or in every /etc/hosts, or start the node with --local-addr=ADDRESS.",
        )


def _nccl_matches(setting: str, interfaces: tuple[str, ...]) -> list[str]:
    """Returns the interfaces that NCCL_SOCKET_IFNAME allows. It has prefixes; = means names, ^ all others."""
    excludes, rest = setting.startswith("^"), setting.removeprefix("^")
    wanted = tuple(word.partition(":")[0] for word in rest.removeprefix("=").split(","))
    return [
        name
        for name in interfaces
        if excludes != (name in wanted if rest.startswith("=") else name.startswith(wanted))
    ]


def _gloo_flaw(network: Network, spans_machines: bool) -> str:
    if not (setting := network.gloo_interfaces):
        if spans_machines and (flaw := _name_problem(network.hostname)):
            return f"the host's own name {flaw}, so gloo listens where no other machine can reach it"
        return ""
    if not set(setting.split(",")) <= set(network.interfaces):
        return f"GLOO_SOCKET_IFNAME={setting} names an interface that is not there"
    return "GLOO_SOCKET_IFNAME is loopback" if spans_machines and "lo" in setting.split(",") else ""


def _nccl_flaw(network: Network, spans_machines: bool) -> str:
    if not (setting := network.nccl_interfaces):
        return ""
    if not (matches := _nccl_matches(setting, network.interfaces)):
        return f"NCCL_SOCKET_IFNAME={setting} matches no interface"
    return (
        f"NCCL_SOCKET_IFNAME={setting} leaves only loopback" if spans_machines and matches == ["lo"] else ""
    )


def interface_problems(reports: Reports) -> Iterator[Problem]:
    spans_machines = reports.spans_machines
    flaws: dict[tuple[Severity, str, str], list[str]] = defaultdict(list)
    for node, survey in reports.surveys.items():
        has_gpus = bool(survey.hardware.cuda.devices)
        if flaw := _gloo_flaw(survey.network, spans_machines):
            flaws["warning" if has_gpus else "failed", "GLOO_SOCKET_IFNAME", flaw].append(node)
        if has_gpus and (flaw := _nccl_flaw(survey.network, spans_machines)):
            flaws["failed", "NCCL_SOCKET_IFNAME", flaw].append(node)
    for (severity, variable, flaw), nodes in flaws.items():
        network = reports.surveys[nodes[0]].network
        choices = ", ".join([name for name in network.interfaces if name != "lo"][:8]) or "only lo"
        advice = f"Set {variable} to the interface that the nodes share. {nodes[0]} has {choices}."
        if severity == "warning":
            advice += " It matters only if the job uses gloo beside NCCL, as asynchronous checkpoints do."
        yield Problem(severity, nodes, f"On {node_names(nodes)}, {flaw}.", advice)
