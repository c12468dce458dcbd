"""Keeps what `elasticboard profile` itself does to a job from becoming a finding.

A rank is slower while it is recorded, and stands still while it starts the profiler and writes the trace. The
other ranks, also those of other nodes, wait for it meanwhile.
"""

from elasticboard.diagnosis import thresholds
from elasticboard.diagnosis.evidence.model import RoundEvidence
from elasticboard.diagnosis.wording import sentence, subject
from elasticboard.events import Finding, FindingCleared, FindingRaised, Kind, ProfileProgress
from elasticboard.events.kinds import traits_of
from elasticboard.events.profiling import LONGEST_PAUSE

_OF_SPEED = (Kind.STRAGGLER, Kind.SLOWDOWN)


def _stages(evidence: RoundEvidence) -> list[ProfileProgress]:
    """Returns the round's stages of the ranks that have got as far as the profiler."""
    logged = [item for item in evidence.job.all(ProfileProgress) if item.round == evidence.round.number]
    started = {(item.command, item.rank) for item in logged if item.stage == "starting"}
    return [item for item in logged if (item.command, item.rank) in started]


def pausing_ranks(evidence: RoundEvidence) -> list[int]:
    """Returns the ranks that stand still for the profiler, or did so a moment ago."""
    pausing = []
    for rank, latest in {item.rank: item for item in _stages(evidence)}.items():
        lasts = LONGEST_PAUSE if latest.stage in ("starting", "writing") else thresholds.PROFILE_PAUSE_LINGERS
        if evidence.job.heard - latest.time < lasts and rank not in evidence.round.exits:
            pausing.append(rank)
    return sorted(pausing)


def _disturbed_since(evidence: RoundEvidence) -> float | None:
    """Returns when the earliest profile began that the measures of speed may still include."""
    step_time = max((pulse.step_time for pulse in evidence.pulses.values()), default=0.0)
    lingers = max(thresholds.PROFILE_LINGERS, thresholds.PROFILE_LINGERS_STEPS * step_time)
    stages = _stages(evidence)
    latest = {(item.command, item.rank): item for item in stages}
    recent = {
        item.command
        for item in latest.values()
        if evidence.job.heard - item.time < lingers + (0 if item.is_final else LONGEST_PAUSE)
    }
    return next((item.time for item in stages if item.command in recent), None)


def _stood_at(evidence: RoundEvidence, finding: Finding, time: float) -> bool:
    """Whether a node had reported this by then, as when it is the reason for the profile."""
    job, key = evidence.job, finding.key
    raised = [item.time for item in job.all(FindingRaised) if item.time < time and item.finding.key == key]
    cleared = [item.time for item in job.all(FindingCleared) if item.time < time and item.key == key]
    return bool(raised) and raised[-1] > max(cleared, default=0.0)


def without_profiling(
    evidence: RoundEvidence, cause: Finding | None, advisories: list[Finding]
) -> tuple[Finding | None, list[Finding]]:
    """Returns a round's cause and advisories, without those that a profile explains."""
    if not evidence.job.all(ProfileProgress) or (since := _disturbed_since(evidence)) is None:
        return cause, advisories
    is_wait = cause and cause.blocking and traits_of(cause.kind).may_pass and not evidence.round.ending
    if cause and is_wait and (ranks := pausing_ranks(evidence)):
        cause = Finding(
            kind=Kind.MISSING_RANK,
            severity="info",
            culprits=ranks,
            waiting=[rank for rank in cause.waiting if rank not in ranks],
            summary=sentence(f"{subject(ranks, 'pauses', 'pause')} for the profile that was asked for"),
            time=cause.time,
            blocking=True,
        )
    kept = [item for item in advisories if item.kind not in _OF_SPEED or _stood_at(evidence, item, since)]
    return cause, kept
