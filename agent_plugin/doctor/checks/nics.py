"""Checks that every node has as many active InfiniBand ports as the others, at the same speed.

Ports that nobody uses are often down, so a node is judged only against the rest.
"""

from collections import Counter
from collections.abc import Iterator

from agent_plugin.doctor.checks.comparing import sides, verb
from agent_plugin.doctor.reports import Hardware, Reports
from agent_plugin.doctor.result import Check, Problem
from elasticboard.diagnosis.wording import clauses
from elasticboard.events.text import plural

LOOK = "Look at `ibstat` there, and have the cable and the switch's port checked, or leave the node out."


def check(reports: Reports) -> Check:
    hardware = {node: survey.hardware for node, survey in reports.surveys.items()}
    if not any(item.ports or item.ports_down for item in hardware.values()):
        return Check.skipped("NICs", "There are no InfiniBand or RoCE ports.")
    rates = [_rates(item) for item in hardware.values()]
    counts = Counter(rates)
    usual = max(counts, key=lambda kind: (bool(kind), counts[kind], sum(kind), len(kind)))
    where = " on each node" if len(hardware) > 1 else ""
    return Check.of("NICs", _problems(hardware, usual), f"{_told(usual)}{where}.")


def _rates(hardware: Hardware) -> tuple[int, ...]:
    """Returns the Gb/s of the active ports, the fastest first."""
    return tuple(sorted((port.rate or 0 for port in hardware.ports), reverse=True))


def _told(rates: tuple[int, ...]) -> str:
    parts = [f"{plural(count, 'port')} up at {rate} Gb/s" for rate, count in Counter(rates).items()]
    return " and ".join(parts) or "no port up"


def _problems(hardware: dict[str, Hardware], usual: tuple[int, ...]) -> Iterator[Problem]:
    if not usual:
        summary = "No InfiniBand port is up, so NCCL would use TCP between nodes."
        yield Problem(
            "warning", [], summary, "Unless that is meant, look at `ibstat` and the subnet manager."
        )
    for rates, nodes in sides({node: _rates(item) for node, item in hardware.items()}).items():
        if len(rates) < len(usual) or any(rate < other for rate, other in zip(rates, usual, strict=False)):
            first = hardware[nodes[0]]
            suspects = [f"{name} is down" for name in first.ports_down if len(rates) < len(usual)]
            suspects += [f"{port.name} is slower" for port in first.ports if (port.rate or 0) not in usual]
            detail = f" On {nodes[0]}, {clauses(suspects)}." if suspects else ""
            summary = (
                f"{verb(nodes, 'has', 'have')} {_told(rates)}, where others have {_told(usual)}.{detail}"
            )
            yield Problem("failed", nodes, summary, LOOK)
