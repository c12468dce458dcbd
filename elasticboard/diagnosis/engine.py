"""Runs the table of rules over a job, and puts the findings in order."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from elasticboard.diagnosis import history
from elasticboard.diagnosis.context import with_context
from elasticboard.diagnosis.evidence.build import job_evidence, round_evidence
from elasticboard.diagnosis.evidence.model import Capability, JobEvidence, RoundEvidence
from elasticboard.diagnosis.profiling import without_profiling
from elasticboard.diagnosis.rules import RULES
from elasticboard.diagnosis.rules.health.joining import with_health
from elasticboard.diagnosis.rules.rule import JobRule, Rule, name_of
from elasticboard.diagnosis.rules.text.printed_in_wait import with_printed_line
from elasticboard.diagnosis.rules.text.storage import with_log_failure
from elasticboard.events import SEVERITIES, Finding, Kind
from elasticboard.events.imports import UNKNOWN_NODE
from elasticboard.events.kinds import traits_of
from elasticboard.state import Job, Round

T = TypeVar("T")


class RoundFindings(NamedTuple):
    cause: Finding | None  # what holds the round up, or what ended it
    advisories: list[Finding]


def diagnose(job: Job, now: float) -> list[Finding]:
    """Returns the findings, most important first.

    One incident is one finding; resolved ones stay, inactive.
    """
    whole = job_evidence(job, now)
    succeeded = job.outcome(now) == "succeeded"
    trained = next((round.number for round in reversed(job.rounds) if round.steps or round.warmed_up), 0)
    causes, advisories = [], []
    for round in job.rounds:
        cause, others = _findings_of(whole, round, settled=round.number < trained)
        current = round is job.round
        if cause:
            # A failure is over when training has gone on, and a wait when its round has ended.
            over = round.number < trained or (not current and (cause.blocking or whole.final))
            causes.append(_placed(cause, round, active=not over))
        advisories += [_placed(item, round, active=current and item.active) for item in others]
    findings = history.fold_rounds(whole, causes, advisories)
    for rule in RULES:
        if isinstance(rule, JobRule) and whole.has(rule.needs):
            findings += _guarded(rule, rule.check, whole)
    findings = history.with_passing_trouble(job, findings, succeeded)
    if succeeded:
        findings = [history.after_success(job, finding) for finding in findings]
    return sorted(findings, key=lambda finding: _importance(finding, whole.final))


def _importance(finding: Finding, final: bool) -> tuple[int, ...]:
    """Returns a sort key. Info comes last, except the word that files do not show how their job ended."""
    return (
        finding.severity == "info" and not final,
        not finding.stands,
        SEVERITIES.index(finding.severity),
        not finding.blocking,
        traits_of(finding.kind).minor,
        -finding.round,
    )


def _placed(finding: Finding, round: Round, active: bool) -> Finding:
    nodes = finding.nodes or [node for node in round.nodes_of(finding.culprits) if node != UNKNOWN_NODE]
    return replace(
        finding, round=round.number, active=active, nodes=nodes, time=finding.time or round.started
    )


def _findings_of(whole: JobEvidence, round: Round, settled: bool) -> RoundFindings:
    """Returns a round's findings.

    Once a later round has trained, only a record of its own can change them.
    """
    unread = round.number in whole.job.outlined  # only an outline of it is in memory
    key = "findings of the outline" if unread else "findings"
    found: RoundFindings | None = round.memo.get(key) if settled else None
    if not found:
        logged = history.logged_cause(whole.job, round) if unread else None
        found = RoundFindings(logged, []) if logged else _examine(round_evidence(whole, round), unread)
        if settled:
            round.memo[key] = found
    return found


def _examine(evidence: RoundEvidence, unread: bool) -> RoundFindings:
    """Runs the rules over one round. Of an outline, only the account of its nodes is complete."""
    cause: Finding | None = None
    advisories: list[Finding] = []
    for rule in RULES:
        if not isinstance(rule, Rule) or not evidence.has(rule.needs) or (unread and not rule.reads_outline):
            continue
        if rule.role == "advisory":
            advisories += _guarded(rule, rule.check, evidence)
        elif not cause and (rule.role == "cause" or not advisories):
            for finding in _guarded(rule, rule.check, evidence, most=1):
                if finding.kind == Kind.RULE_FAILED:
                    advisories.append(finding)
                else:
                    cause = finding
    if evidence.has(Capability.PROGRESS):
        cause, advisories = without_profiling(evidence, cause, advisories)
        cause = with_printed_line(evidence, cause) if cause else None
        try:
            cause, advisories = with_health(evidence, cause, advisories)
        except Exception as error:
            advisories.append(_rule_failed("joining.with_health", error))
    cause = with_context(evidence, with_log_failure(evidence, cause)) if cause else None
    if cause and cause.severity == "info" and cause.blocking and evidence.is_over:
        cause = None  # an expected wait is of no interest afterwards
    if cause:  # an advisory of the cause's own kind and place tells the same thing again
        advisories = [item for item in advisories if not history.is_same_trouble(item, cause)]
    return RoundFindings(cause, advisories)


def _guarded(
    rule: Rule | JobRule, check: Callable[[T], Iterator[Finding]], evidence: T, most: int | None = None
) -> Iterable[Finding]:
    """Returns a rule's findings. One that raises costs only itself, and says so."""
    try:
        return list(islice(check(evidence), most))
    except Exception as error:
        return [_rule_failed(name_of(rule), error)]


def _rule_failed(name: str, error: Exception) -> Finding:
    return Finding(
        kind=Kind.RULE_FAILED,
        severity="info",
        summary=f"elasticboard's rule {name} has failed, so a finding may be missing.",
        evidence=[f"{type(error).__name__}: {error}"],
        advice="Please report this, with the file that `elasticboard report` writes.",
    )
