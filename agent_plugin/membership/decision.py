"""Decides how a round ends, as a pure function of what the nodes report."""

from msgspec import Struct

from agent_plugin.membership.judgement import Judgement
from agent_plugin.membership.reports import Cause, Report
from elasticboard.events import Action, Reason

__all__ = ["Budget", "Cause", "Decision", "Report", "decide"]

_NO_JUDGEMENT = Judgement()


class Decision(Struct, frozen=True):
    """Why a round ended and what all nodes do next."""

    reason: Reason
    action: Action
    detail: str
    spent: bool
    restarts: int
    gone: tuple[int, ...]  # group ranks
    alone: bool = False  # one node made it without the store
    excluded: tuple[int, ...] = ()  # those of `gone` that are excluded
    repeated: bool = False  # --stop-on-repeat ends the job
    vetoed: bool = False  # torch's veto does
    judgement: Judgement = _NO_JUDGEMENT
    stopping: tuple[int, ...] = ()  # like `saving`: the group ranks whose reports have that flag set
    saving: tuple[int, ...] = ()


class Budget(Struct, frozen=True):
    """The job's --max-restarts and how many are spent. In an elastic job, a lost node spends none.

    So does one of fixed size, while it has spares.
    """

    max_restarts: int
    spent: int
    elastic: bool


def _exclusions(reports: list[Report], judgement: Judgement) -> dict[int, str]:
    """Returns why each excluded node is out, by group rank."""
    judged = {fault.agent: fault.detail for fault in judgement.excluded}
    found = {}
    for rank, report in enumerate(reports):
        if report.state == "excluded":
            found[rank] = report.detail
        elif report.agent and report.agent in judged:
            found[rank] = judged[report.agent]
    return found


def decide(
    cause: Cause, reports: list[Report], budget: Budget | None, judgement: Judgement = _NO_JUDGEMENT
) -> Decision:
    """Returns whether to restart or end the job, for what reason, and whether that costs a restart.

    `budget` is None for a round that ended before any worker could start, which costs nothing.
    """
    excluded = _exclusions(reports, judgement)
    absent = [report for report in reports if report.state in ("left", "lost")]
    gone = tuple(rank for rank, report in enumerate(reports) if report.state != "here" or rank in excluded)
    reason, detail, action = cause.reason, cause.detail, cause.demand
    if reason == "worker_failed":
        failures = [report for report in reports if report.failure]
        detail = min(failures, key=lambda report: not report.primary).failure if failures else detail
    failed_by_itself = reason == "worker_failed" and any(report.primary for report in reports)
    if failed_by_itself or reason not in ("worker_failed", "node_lost"):
        # The round would have gone on without that agent, so it is left behind but is not the cause.
        absent = [report for report in absent if not report.trained_on]
    if excluded and (action == "restart" or reason == "hang"):  # even --on-hang fail: the hang is explained
        rank = min(excluded)
        reason, action = "node_excluded", "restart"
        detail = f"{reports[rank].node} was excluded: {excluded[rank]}"
        if len(excluded) > 1:
            detail += f" ({len(excluded)} nodes are excluded)"
    if absent and action == "restart":
        # A lost node shows first as a connection error in its peers' workers. It is still the cause.
        lost = [report for report in absent if report.state == "lost"]
        first = (lost or absent)[0]
        reason = "node_lost" if lost else "node_left"
        detail = f"{first.node} {'was lost' if lost else 'left'}: {first.detail}"
        if len(gone) > 1:
            detail += f" ({len(gone)} nodes are gone)"
    repeated = judgement.repeated if reason == "worker_failed" else None
    if repeated:
        action, detail = "fail", f"{repeated.text}, for the second time after step {repeated.step}"
    vetoes = [report for rank, report in enumerate(reports) if report.veto and rank not in gone]
    vetoed = bool(vetoes) and action == "restart"
    if vetoed:
        action, detail = (
            "fail",
            f"{vetoes[0].node} has a worker stuck in the kernel, and cannot leave",
        )
    membership = reason in ("node_lost", "node_left")
    costs = budget is not None and (
        reason in ("worker_failed", "hang") or (membership and not budget.elastic and not judgement.replaced)
    )
    spent = False
    if action == "restart" and budget and costs:
        spent = budget.spent < budget.max_restarts
        action = "restart" if spent else "fail"
    restarts = (budget.spent if budget else 0) + spent
    return Decision(
        reason,
        action,
        detail,
        spent,
        restarts,
        gone,
        excluded=tuple(excluded),
        repeated=repeated is not None,
        vetoed=vetoed,
        judgement=judgement,
        stopping=tuple(rank for rank, report in enumerate(reports) if report.stopping),
        saving=tuple(rank for rank, report in enumerate(reports) if report.saving),
    )
