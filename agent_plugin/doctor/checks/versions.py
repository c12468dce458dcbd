"""Checks that all nodes run the same software."""

from collections.abc import Iterator

from agent_plugin.doctor.checks.comparing import listing, odd_ones_out, sides
from agent_plugin.doctor.reports import Reports
from agent_plugin.doctor.result import Check, Problem

PARTS = ("Python", "torch", "CUDA", "NCCL", "driver", "elasticboard")


def check(reports: Reports) -> Check:
    versions = next((survey.versions for survey in reports.surveys.values()), {})
    return Check.of("versions", _problems(reports), ", ".join(map(" ".join, versions.items())))


def _problems(reports: Reports) -> Iterator[Problem]:
    for part in PARTS:
        found = {node: survey.versions.get(part, "none") for node, survey in reports.surveys.items()}
        if part == "driver":  # a node without one fails the check of GPUs
            found = {node: version for node, version in found.items() if version != "none"}
        if len(sides(found)) < 2:
            continue
        nodes, minors = odd_ones_out(found), {version.rpartition(".")[0] for version in found.values()}
        summary = f"{'The GPU driver' if part == 'driver' else part} differs: {listing(found)}."
        if part == "driver":
            yield Problem(
                "warning", nodes, summary, "Jobs usually run so, but install one driver when you can."
            )
        elif part == "Python" and len(minors) == 1:
            advice = "That is harmless in itself, but the environments may differ in other packages too."
            yield Problem("warning", nodes, summary, advice)
        else:
            yield Problem("failed", nodes, summary, "Use the same image or environment on every node.")
