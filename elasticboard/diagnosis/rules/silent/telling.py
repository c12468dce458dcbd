"""What the findings of silent faults have in common: their steps, lines and parameters, and their memory."""

from collections.abc import Sequence

from elasticboard.diagnosis.evidence.fingerprints import Comparison, model_of
from elasticboard.diagnosis.evidence.model import RoundEvidence
from elasticboard.events import Finding, FindingCleared, FindingRaised, Frame, Kind, Location, NonFiniteValue
from elasticboard.state import job_step

MOST_NAMES = 4


def told(evidence: RoundEvidence, kind: Kind) -> Finding | None:
    """Returns this round's finding of a kind as a node has logged it, unless it was cleared since.

    Only the latest fingerprints are kept, so the log's finding is what remembers how the fault began.
    """
    raised = (
        event
        for event in reversed(evidence.job.all(FindingRaised))
        if event.finding.kind == kind and event.finding.round == evidence.round.number
    )
    if not (last := next(raised, None)):
        return None
    cleared = any(
        (event.key, event.round) == (last.finding.key, last.round) and event.order > last.order
        for event in evidence.job.all(FindingCleared)
    )
    return None if cleared else last.finding


def step_name(evidence: RoundEvidence, counted: int) -> str:
    """Returns `step 1,200` for a worker's own count, in the script's numbering."""
    return f"step {job_step(evidence.job, evidence.round, counted):,}"


def time_of(evidence: RoundEvidence, counted: int) -> float:
    """Returns about when the workers were at that step, counting from the nearest step whose time is known.

    Pulses go on after the last step, and the steps since may have been of any length.
    """
    round = evidence.round
    if not (pulse := next(iter(round.pulses.values()), None)):
        return round.started
    rank = pulse.ranks[0]
    known = [
        (event.step, event.time - event.ago)
        for event in evidence.job.all(NonFiniteValue)
        if event.round == round.number and not event.own_step
    ]
    known.append((rank.step, pulse.time - rank.idle))
    step, time = min(known, key=lambda item: abs(item[0] - counted))
    return max(round.started, min(pulse.time, time + (counted - step) * rank.step_time))


def place(frame: Frame | None, ranks: list[int], note: str) -> list[Location]:
    return [Location(ranks, frame.file, frame.line, frame.function, frame.source, note)] if frame else []


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MOST_NAMES} more" if len(names) > MOST_NAMES else ""
    return ", ".join(names[:MOST_NAMES]) + more


def differing_parameters(evidence: RoundEvidence, run: list[Comparison]) -> list[str]:
    """Returns a sentence on the parameters that differ in these comparisons, if their names are known."""
    model = model_of(evidence, run[-1].first)
    if not model or len(model.parts) != len(run[-1].first.parts):
        return []
    differing = {
        index
        for comparison in run
        for index, letters in enumerate(zip(*{item.parts for item in comparison.fingerprints}, strict=False))
        if len(set(letters)) > 1
    }
    names = [name for index, name in enumerate(model.parts) if index in differing]
    if len(names) == len(model.parts) > MOST_NAMES:
        return ["The weights differ in every part of the model."]
    rest = "" if len(names) == len(model.parts) else " No difference shows in the others."
    return [f"These parameters differ: {listed(names)}.{rest}"] if names else []
