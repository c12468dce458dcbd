"""Judges the nodes' reports. Each check is a function of them, and does no I/O."""

from agent_plugin.doctor.checks import all_reduce, clocks, gpus, log, names, nics, nodes, ports, versions
from agent_plugin.doctor.reports import Reports
from agent_plugin.doctor.result import Check, Problem, Result, Verdict, unfit_nodes
from elasticboard.diagnosis.wording import node_names
from elasticboard.events.text import plural

_BEFORE_TIMING = (versions, names, ports, clocks, log, gpus, nics)


def fit_to_time(reports: Reports) -> list[str]:
    """Returns the nodes on which an all_reduce can work. On the others it would only wait for a time-out."""
    problems = [*names.interface_problems(reports), *ports.problems(reports), *gpus.problems(reports)]
    broken = {node for node, survey in reports.surveys.items() if survey.hardware.cuda.error}
    left_out = unfit_nodes(problems) | broken | reports.dropped.keys()
    return [node for node in reports.surveys if node not in left_out]


def judge(reports: Reports, known: Problem | None = None) -> Result:
    """Runs all checks on the reports, and returns the result.

    `known` is why this node was checked alone, if it was meant to meet others.
    """
    checks = [nodes.check(reports, known), *(module.check(reports) for module in _BEFORE_TIMING)]
    if not reports.logs:  # nobody got that far
        checks = checks[:1]
    elif known:
        checks.append(Check.skipped(all_reduce.NAME, "This node did not meet the others."))
    else:
        checks.append(all_reduce.check(reports, fit_to_time(reports)))
    problems = [problem for check in checks for problem in check.problems]
    severities = [problem.severity for problem in problems]
    unfit = sorted(unfit_nodes(problems))
    verdict: Verdict
    if "failed" in severities:
        failed = ", ".join(check.name for check in checks if check.status == "failed")
        verdict, summary = "unfit", f"Not fit{': ' + node_names(unfit) if unfit else ''}. Failed: {failed}."
    elif "incomplete" in severities:
        verdict, summary = "incomplete", "The check is incomplete."
    else:
        who = f"{reports.came[0]} is" if len(reports.came) == 1 else f"All {len(reports.came):,} nodes are"
        warnings = f", with {plural(len(severities), 'warning')}" if severities else ""
        verdict, summary = "fit", f"{who} fit{warnings}."
    return Result(verdict, summary, reports.came, unfit, checks, reports.timings)
