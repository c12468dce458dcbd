"""Ranks make optimizer steps without exchanging gradients, so their replicas drift apart.

loss = model.module(batch)  # bypasses DDP

This is a guess from the counts of collectives, for jobs whose fingerprints do not tell.
"""

from collections.abc import Iterator

from elasticboard.diagnosis import thresholds
from elasticboard.diagnosis.evidence.model import RoundEvidence
from elasticboard.diagnosis.evidence.sides import some_but_not_all
from elasticboard.diagnosis.rules.silent.drifting_replicas import replaces_guess
from elasticboard.diagnosis.rules.silent.telling import time_of
from elasticboard.diagnosis.wording import sentence, subject
from elasticboard.events import Finding, Kind, RankPulse


def _trains_alone(pulse: RankPulse) -> bool:
    long_enough = pulse.unsynced * pulse.step_time >= thresholds.UNSYNCED_FOR
    has_communicated = pulse.issued > pulse.step
    return pulse.unsynced >= thresholds.UNSYNCED_STEPS and long_enough and has_communicated


def check(evidence: RoundEvidence) -> Iterator[Finding]:
    pulses, size = evidence.pulses, evidence.world_size
    if not evidence.is_current or evidence.counters_frozen or size < 2 or len(pulses) < size:
        return
    # Nodes pulse at different moments, so a rank that is nearly there is not told apart from the rest.
    drifting = sorted(
        rank for rank, pulse in pulses.items() if pulse.unsynced >= thresholds.UNSYNCED_STEPS / 4
    )
    if not (pulse := next((pulses[rank] for rank in drifting if _trains_alone(pulses[rank])), None)):
        return
    if replaces_guess(evidence):
        return
    yield Finding(
        kind=Kind.NO_GRADIENT_SYNC,
        severity="warning",
        culprits=some_but_not_all(drifting, size),
        summary=sentence(
            f"{subject(drifting, 'has', 'have')} made {pulse.unsynced:,} optimizer steps without a "
            "gradient sync, so the replicas may be drifting apart"
        ),
        evidence=[
            f"The last one came at about step {pulse.step - pulse.unsynced:,}. "
            "Local SGD looks the same and is fine."
        ],
        advice="Call the DDP wrapper and not `model.module`, and check that `no_sync()` ends.",
        time=time_of(evidence, pulse.step - pulse.unsynced),
    )
