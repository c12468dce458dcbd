"""GradScaler has skipped so many steps in a row that no smaller scale will help. The weights stand still."""

from collections.abc import Iterator

from elasticboard.diagnosis import thresholds
from elasticboard.diagnosis.evidence.fingerprints import latest_fingerprints
from elasticboard.diagnosis.evidence.model import RoundEvidence
from elasticboard.diagnosis.rules.silent import not_finite
from elasticboard.diagnosis.rules.silent.telling import time_of
from elasticboard.diagnosis.wording import sentence
from elasticboard.events import Finding, Kind
from elasticboard.events.text import format_ranks
from elasticboard.state import job_step


def check(evidence: RoundEvidence) -> Iterator[Finding]:
    ranks = [
        rank for rank, pulse in evidence.pulses.items() if pulse.skipped_in_a_row >= thresholds.SKIPPED_STEPS
    ]
    if not ranks or not evidence.is_current or not_finite.finding(evidence):
        return
    pulse = evidence.pulses[min(ranks)]
    # The fingerprints may yet show whose gradients they are, and the finding should come only once.
    fingerprints, began = latest_fingerprints(evidence), pulse.step - pulse.skipped_in_a_row
    is_early = pulse.skipped_in_a_row * pulse.step_time < thresholds.EVIDENCE_DUE and not evidence.is_over
    if is_early and any(item.step <= began + thresholds.SPOILED_STEPS for item in fingerprints):
        return
    last_update = job_step(evidence.job, evidence.round, began)
    facts = [f"The gradients had an infinity or NaN in {pulse.skipped:,} of {pulse.step:,} steps."]
    if culprits := not_finite.lone_ranks(fingerprints):
        facts.append(sentence(f"before the reduction, only those of {format_ranks(culprits)} are not finite"))
    yield Finding(
        kind=Kind.STEPS_SKIPPED,
        severity="warning",
        summary=f"GradScaler has skipped the last {pulse.skipped_in_a_row:,} steps, "
        f"so the weights have not changed since step {last_update:,}.",
        culprits=culprits,
        evidence=facts,
        advice="No smaller scale has helped, so look for a NaN in the loss, the inputs or the weights.",
        time=time_of(evidence, began),
    )
