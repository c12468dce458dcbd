"""Checks that an all_reduce works between the nodes, and that none of them is slow."""

import statistics
from collections.abc import Iterator

from agent_plugin.doctor.checks.comparing import always_in_trouble
from agent_plugin.doctor.pairing import Speeds
from agent_plugin.doctor.reports import Reports, Timing
from agent_plugin.doctor.result import Check, Problem
from elasticboard import catalogue
from elasticboard.diagnosis.wording import clauses, node_names
from elasticboard.events.text import format_bytes, format_duration, plural

NAME = "all_reduce"
LONGEST_ERROR = 300  # characters
_LOOK_AT = {
    "nccl": "`ibstat`, `nvidia-smi nvlink --status` and the PCIe links' width in `lspci -vv`",
    "gloo": "the link's speed in `ethtool`, and the load in `top`",
}


def check(reports: Reports, timed: list[str]) -> Check:
    """Judges the timings. `timed` are the nodes that had no problem that rules an all_reduce out."""
    left_out = [node for node in reports.came if node not in timed]
    untimed = f"The problems above keep {node_names(left_out)} from being timed." if left_out else ""
    speeds = Speeds.of(reports)
    problems = [*_failures(reports.timings), *_slow_nodes(speeds)]
    if not problems and (not reports.timings or (left_out and len(timed) < 2)):
        return Check.skipped(NAME, untimed)
    return Check.of(NAME, problems, "" if problems else f"{_summary(reports, speeds)} {untimed}".strip())


def _rate(size: int, seconds: float) -> str:
    return f"{format_bytes(size / seconds)}/s"


def _summary(reports: Reports, speeds: Speeds) -> str:
    first = reports.timings[0]
    what = f"{format_bytes(first.size)} on {first.backend}"
    if len(first.nodes) == 1:
        if first.backend == "nccl" and (gpus := reports.surveys[first.nodes[0]].gpus_wanted) > 1:
            return f"{what} among {gpus} GPUs took {format_duration(first.seconds)}."
        return f"It works on {first.backend}. With one worker, there is nothing to time."
    seconds = statistics.median_low(speeds.best.values() or [first.seconds])
    took = f"{what} took {format_duration(seconds)} ({_rate(first.size, seconds)})"
    if len(speeds.best) < 3:
        return f"{took}. It takes three nodes to tell a slow one."
    pairs = plural(len({timing.nodes for timing in speeds.timings}), "pair")
    return f"{took} in the typical one of {pairs}. No node is slow."


def _failures(timings: list[Timing]) -> Iterator[Problem]:
    failed = [timing for timing in timings if timing.error]
    worked = [timing.nodes for timing in timings if not timing.error]
    culprits = always_in_trouble((timing.nodes for timing in failed), worked)
    for node in culprits:
        own = [timing for timing in failed if node in timing.nodes]
        partners = sorted({other for timing in own for other in timing.nodes} - {node})
        yield _failure([node], f"It failed on {node} with every partner ({node_names(partners)})", own[0])
    if rest := [timing for timing in failed if set(culprits).isdisjoint(timing.nodes)]:
        groups = clauses(dict.fromkeys(" with ".join(timing.nodes) for timing in rest))
        yield _failure([*rest[0].nodes] if len(rest[0].nodes) == 1 else [], f"It failed on {groups}", rest[0])


def _failure(nodes: list[str], summary: str, timing: Timing) -> Problem:
    error = " ".join(timing.error.split())
    shown = error if len(error) <= LONGEST_ERROR else f"{error[:LONGEST_ERROR]}…"
    advice = "Check GLOO_SOCKET_IFNAME, and the firewalls between these nodes."
    if timing.backend == "nccl":
        advice = (
            "Run the doctor again with NCCL_DEBUG=INFO. Check NCCL_SOCKET_IFNAME, NCCL_IB_HCA and `dmesg`."
        )
    # Advice on a peer that has gone or is late is about a job's ranks.
    if (found := catalogue.match(timing.error)) and found.known.weight >= catalogue.Weight.CAUSE:
        advice = found.known.advice
    return Problem("failed", nodes, f"{summary}: {shown.rstrip('.')}.", advice)


def _slow_nodes(speeds: Speeds) -> Iterator[Problem]:
    for node in speeds.suspects:
        own = [timing for timing in speeds.timings if node in timing.nodes]
        best, size = speeds.best[node], own[0].size
        partners = sorted({other for timing in own for other in timing.nodes} - {node})
        evidence = (
            f"at best {_rate(size, best)} in {plural(len(own), 'turn')} with {node_names(partners)}, "
            f"where the others reach {_rate(size, speeds.typical)}"
        )
        if speeds.is_confirmed(node):
            advice = f"Leave the node out, or look at {_LOOK_AT[own[0].backend]}."
            summary = f"{node} is {best / speeds.typical:.1f} times slower than the others: {evidence}."
            yield Problem("failed", [node], summary, advice)
        else:
            summary = f"{node} had {evidence}. But they were not that fast again, so it may be noise."
            yield Problem("warning", [node], summary, "Run the doctor again when the network is quiet.")
