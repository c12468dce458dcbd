"""One rank hardly waits, and the others spend much of each step waiting for it.

On a GPU the host's waiting says nothing: a host that runs ahead waits whether or not any GPU does. There a
rank is named by how long the collectives ran on each GPU, which needs `--gpu-timing`, or else only if its
host is busy with other work while it has nothing in flight.

Those shares come from a few samples a second, and show only large losses. `slowdown.py` finds smaller ones
from timed steps. Where both find something, one of the two findings is kept.
"""

from collections.abc import Iterator
from statistics import median

from elasticboard.diagnosis import thresholds
from elasticboard.diagnosis.evidence.model import RoundEvidence
from elasticboard.diagnosis.rules.performance import slowdown
from elasticboard.diagnosis.wording import at, locations, sentence, subject
from elasticboard.events import Finding, Kind, RankPulse
from elasticboard.events.text import format_duration

Shares = dict[int, float]  # of each rank's time, spent waiting for others
FEWEST_SAMPLES = 16
ONSET = 5.0  # seconds; about how long the samples behind a share go back


def _by_samples(pulses: dict[int, RankPulse], shares: Shares) -> tuple[list[int], list[int]]:
    """Returns the slow ranks and the waiting ones, where the shares come from samples of the host."""
    slow = [
        rank
        for rank, share in shares.items()
        if share <= thresholds.HARDLY_WAITS and pulses[rank].unsynced < thresholds.UNSYNCED_STEPS
        if pulses[rank].waiting_by == "stack" or pulses[rank].host_busy >= thresholds.HOST_BUSY
    ]
    if not slow:
        return [], []
    floor = median(shares[rank] for rank in slow)

    def waits_more(rank: int) -> bool:
        margin = thresholds.SAMPLING_ERROR / max(pulses[rank].samples, FEWEST_SAMPLES) ** 0.5
        return shares[rank] >= floor + margin and shares[rank] > thresholds.HARDLY_WAITS

    return slow, list(filter(waits_more, shares))


def _by_gpu_times(shares: Shares) -> tuple[list[int], list[int]]:
    """The same where the shares are measured. The last GPU to start a collective is in it the shortest."""
    usual = sorted(shares.values())[len(shares) // 2]
    slow = [rank for rank, share in shares.items() if share <= usual - thresholds.GPU_SHARE_GAP]
    return slow, sorted(shares.keys() - set(slow))


def check(evidence: RoundEvidence) -> Iterator[Finding]:
    if not evidence.is_current or evidence.round.exits:
        return
    by_waits, by_phases = _by_waits(evidence), slowdown.find(evidence)
    if by_waits and by_phases:
        agree = by_phases.culprits == by_waits.culprits and (by_phases.locations or not by_waits.locations)
        yield by_phases if agree else by_waits
    elif finding := by_waits or by_phases:
        yield finding


def _by_waits(evidence: RoundEvidence) -> Finding | None:
    pulses = evidence.pulses
    shares = {rank: pulse.waiting for rank, pulse in sorted(pulses.items()) if pulse.waiting is not None}
    if not shares:
        return None
    timed = {pulses[rank].waiting_by == "gpu" for rank in shares}
    if len(timed) > 1:
        return None  # the two kinds of share do not compare
    slow, waiting = _by_gpu_times(shares) if True in timed else _by_samples(pulses, shares)
    covered = len(slow) + len(waiting) >= thresholds.STRAGGLER_COVERAGE * evidence.world_size
    if not slow or len(slow) > len(waiting) or not covered:
        return None
    share = median(shares[rank] for rank in waiting) - max(shares[rank] for rank in slow)
    step_time = median(pulses[rank].step_time for rank in waiting)
    if share * step_time < thresholds.NOTICEABLE:
        return None
    return _finding(evidence, slow, waiting, share, step_time)


def _finding(
    evidence: RoundEvidence, slow: list[int], waiting: list[int], share: float, step_time: float
) -> Finding:
    first = evidence.pulses[slow[0]]
    cost = f"That costs about {share:.0%} of the job's time"
    if first.waiting_by == "gpu" and first.host_busy < thresholds.HOST_BUSY:
        places, who = {}, f"{subject(slow, 'reaches', 'reach')} each collective last on the GPU"
        facts = [
            f"{cost}, by how long the collectives of the last few steps ran on each GPU.",
            "Its GPU is slower or has more to do, or its host launches the kernels late.",
        ]
        advice = (
            "Compare that GPU's clock, temperature and load with the others' in `nvidia-smi`, "
            "and the ranks' inputs."
        )
    else:
        places = {rank: evidence.pulses[rank].busy_at for rank in slow}
        who, facts = (
            f"{subject(slow, 'is', 'are')} slow{at(first.busy_at)}",
            [f"{cost}, by samples of the last few steps."],
        )
        advice = (
            "Speed up that line, spread its work over all ranks, or replace the node if its hardware is slow."
        )
    lost = f"about {format_duration(share * step_time)} of each {format_duration(step_time)} step"
    return Finding(
        kind=Kind.STRAGGLER,
        severity="warning",
        culprits=slow,
        waiting=waiting,
        locations=locations(places, "spends most of its time here"),
        summary=sentence(f"{who}: {subject(waiting, 'waits', 'wait')} {lost}"),
        evidence=facts,
        advice=advice,
        time=max(pulse.time for pulse in evidence.round.pulses.values()) - ONSET,
    )
