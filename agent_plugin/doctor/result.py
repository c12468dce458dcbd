"""Defines the result of a check, and the problems that it lists."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from agent_plugin.doctor.reports import Timing

Severity = Literal["failed", "incomplete", "warning"]
Status = Severity | Literal["ok", "skipped"]
Verdict = Literal["fit", "unfit", "incomplete"]

WORST_FIRST: tuple[Severity, ...] = ("failed", "incomplete", "warning")
EXIT_CODES: dict[Verdict, int] = {"fit": 0, "unfit": 1, "incomplete": 2}


class Problem(Struct, frozen=True):
    severity: Severity
    nodes: list[str]  # the nodes to fix; empty if the evidence singles none out
    summary: str
    advice: str


class Check(Struct, frozen=True):
    name: str
    status: Status
    summary: str  # what was seen, if there is no problem
    problems: list[Problem]

    @classmethod
    def of(cls, name: str, problems: Iterable[Problem], if_well: str) -> "Check":
        ordered = sorted(problems, key=lambda problem: WORST_FIRST.index(problem.severity))
        return cls(name, ordered[0].severity, "", ordered) if ordered else cls(name, "ok", if_well, [])

    @classmethod
    def skipped(cls, name: str, why: str) -> "Check":
        return cls(name, "skipped", why, [])


class Result(Struct, frozen=True):
    verdict: Verdict
    summary: str
    nodes: list[str]
    unfit: list[str]
    checks: list[Check]
    timings: list[Timing]


def unfit_nodes(problems: Iterable[Problem]) -> set[str]:
    return {node for problem in problems if problem.severity == "failed" for node in problem.nodes}
