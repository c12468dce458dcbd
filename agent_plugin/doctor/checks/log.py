"""Checks that every node can write the log, and that it is the same log for all."""

from collections.abc import Iterator

from agent_plugin.doctor.checks.comparing import odd_ones_out, sides
from agent_plugin.doctor.reports import Reports
from agent_plugin.doctor.result import Check, Problem
from elasticboard.diagnosis.wording import clauses, node_names


def check(reports: Reports) -> Check:
    source = next((trial.source for trial in reports.logs.values()), "")
    shared = " and shared" if len(reports.logs) > 1 else ""
    return Check.of("log", _problems(reports), f"{source} is writable{shared}.")


def _problems(reports: Reports) -> Iterator[Problem]:
    failures = {node: (trial.source, trial.error) for node, trial in reports.logs.items() if trial.error}
    for (source, error), nodes in sides(failures).items():
        yield Problem(
            "failed",
            nodes,
            f"{node_names(nodes)} cannot write to {source}: {error}.",
            "Check its mount or server, its permissions and its free space, or give another --board-log.",
        )
    seen = {node: trial.first_writer for node, trial in reports.logs.items() if not trial.error}
    if len(groups := sides(seen)) > 1:
        places = clauses(
            f"{node_names(nodes)} in {reports.logs[nodes[0]].source}" for nodes in groups.values()
        )
        yield Problem(
            "failed",
            odd_ones_out(seen),
            f"The nodes do not see each other's writes. They form {len(groups):,} separate logs: {places}.",
            "Give every node a --board-log on a file system that all of them mount, or an etcd:// URL.",
        )
