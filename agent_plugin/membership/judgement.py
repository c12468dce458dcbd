"""Decides from a round's reports which nodes to exclude and whether to restart. It does no I/O."""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from agent_plugin.membership import suspicion
from agent_plugin.membership.ledger import Failure, Fault, Ledger, Strike
from agent_plugin.membership.reports import Cause, Report

_HANG = "hang"  # the signature of every hang
ALIKE_FAULTS = 2  # nodes that may be excluded for one hardware error at one step; a third is no chance


class Policy(Struct, frozen=True):
    """The job's settings for excluding nodes and giving up."""

    min_nodes: int
    excludes: bool = True  # --on-bad-node exclude
    stops_on_repeat: bool = False
    is_scheduled: bool = False  # a supervisor submits a new node for any that is excluded, also on command


class Judgement(Struct, frozen=True, omit_defaults=True):
    """What a round has shown about the nodes and the script."""

    excluded: tuple[Fault, ...] = ()
    kept: tuple[Fault, ...] = ()  # they stay, for the minimum's sake or by --on-bad-node report
    strikes: tuple[Strike, ...] = ()
    errors: tuple[Failure, ...] = ()
    repeated: Failure | None = None  # it ends the job, by --stop-on-repeat
    replaced: bool = False  # spares take the places of all nodes that are gone


def _fault_by_error(report: Report) -> Fault | None:
    """Returns the hardware fault that an error of the node's workers tells of."""
    failure = report.own_failure
    if not (report.agent and failure and failure.kind == "hardware"):
        return None
    # Bad nodes often fail before their first step, so only a later step makes two errors alike.
    signature = f"{failure.signature} after step {failure.worker_step}" if failure.worker_step else ""
    return Fault(report.agent, "hardware", failure.text, signature)


def _proven_faults(reports: Sequence[Report], ledger: Ledger) -> list[Fault]:
    """Returns the faults that nodes know of or that their workers' errors prove.

    Whatever an error says, it proves nothing if every node has one, or if node after node has it at one step.
    """
    claimed = [_fault_by_error(report) for report in reports]
    everywhere = len(reports) > 1 and all(claimed)
    left_for = Counter(fault.signature for fault in ledger.excluded if fault.signature)
    faults = []
    for report, fault in zip(reports, claimed, strict=True):
        if report.fault:
            faults.append(report.fault)
        elif fault and not everywhere and left_for[fault.signature] < ALIKE_FAULTS:
            faults.append(fault)
    return faults


def _strikes(cause: Cause, reports: Sequence[Report]) -> list[Strike]:
    """Returns the unexplained failure to count against a node, if that node alone has failed.

    If several nodes have failed, the strikes are nobody's, and clear any node of the same failure.
    """
    if cause.reason == "hang":
        failed = {rank: _HANG for rank, report in enumerate(reports) if report.node in cause.suspects}
        unexplained = set(failed.values())
    else:
        failures = {rank: report.own_failure for rank, report in enumerate(reports) if report.own_failure}
        failed = {rank: failure.signature for rank, failure in failures.items()}
        unexplained = {failure.signature for failure in failures.values() if failure.suspicious}
    if len(failed) == 1 and unexplained:
        [(rank, signature)] = failed.items()
        return [Strike(reports[rank].agent, signature, rank, len(reports))]
    return [Strike(None, signature) for signature in sorted(unexplained)[:2]]


def _suspected_fault(
    strikes: list[Strike], cause: Cause, reports: Sequence[Report], last_chance: bool
) -> Fault | None:
    latest = strikes[-1]
    if not latest.agent or not suspicion.follows_the_node(strikes, last_chance):
        return None
    failure = reports[latest.group_rank].own_failure
    what = failure.text if failure and cause.reason != "hang" else "the others waited for it in vain"
    count = len(suspicion.streak(strikes))
    detail = f"it alone failed {count} times in a row, also with other ranks; the last time, {what}"
    return Fault(latest.agent, "suspicion", detail)


def _code_errors(reports: Sequence[Report]) -> list[Failure]:
    """Returns each distinct error of the script's code.

    It returns none if there is also a crash or a faulty node, since the errors may be mere effects of that.
    """
    failures = [report.own_failure for report in reports if report.own_failure]
    if any(item.kind != "code" for item in failures) or any(item.fault and item.failure for item in reports):
        return []
    errors = [item for item in failures if item.step is not None]
    return list({(error.signature, error.step): error for error in reversed(errors)}.values())


def judge(
    cause: Cause, reports: Sequence[Report], policy: Policy, ledger: Ledger, spares: int, last_chance: bool
) -> Judgement:
    """Returns the judgement on a round.

    `spares` is how many nodes outside it can join the next. `last_chance` means that no restart is left.
    """
    if cause.demand in ("succeed", "stop"):
        return Judgement()
    here = [report for report in reports if report.state == "here"]
    faults = _proven_faults(here, ledger)
    strikes: list[Strike] = []
    errors: list[Failure] = []
    # Failures beside a node's departure may be its effects.
    if cause.reason in ("worker_failed", "hang") and len(here) == len(reports):
        errors = _code_errors(reports)
        strikes = [] if faults else _strikes(cause, reports)
    if strikes and (fault := _suspected_fault([*ledger.strikes, *strikes], cause, reports, last_chance)):
        faults.append(fault)
    room = max(0, len(here) + spares - policy.min_nodes) if policy.excludes else 0
    earlier = {(error.signature, error.step) for error in ledger.errors}
    repeated = next((error for error in errors if (error.signature, error.step) in earlier), None)
    return Judgement(
        excluded=tuple(faults[:room]),
        kept=tuple(faults[room:]),
        strikes=tuple(strikes),
        errors=tuple(errors),
        repeated=repeated if policy.stops_on_repeat else None,
        replaced=0 < len(reports) - len(here) <= spares,
    )
