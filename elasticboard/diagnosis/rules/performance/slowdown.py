"""Steps lose time in one phase: on some ranks, on all, or on one rank after another.

For example, from step 45 on every rank sorts a list that grows with each step. The finding names the phase
and the line, and says how long a step would take without it. `straggler.py` runs this rule, so that one
incident is one finding.
"""

from elasticboard.diagnosis import thresholds
from elasticboard.diagnosis.evidence.lost_time import LostTime, lost_time
from elasticboard.diagnosis.evidence.model import RoundEvidence
from elasticboard.diagnosis.wording import at, locations, sentence, subject
from elasticboard.events import Finding, Kind
from elasticboard.events.text import format_duration
from elasticboard.state.steps import job_step

_WHAT = {
    "data": "loading data",
    "other": "work outside the passes",
    "between": "work outside the passes",
    "forward": "the forward pass",
    "backward": "the backward pass",
    "compute": "the forward and backward passes",
    "optimizer": "the optimizer",
    "gc": "garbage collection",
    "waiting": "communication",
    "batches": "larger batches",
}
_MOVE_IT = "Speed up that line, run it less often, or move it off the training thread."
_ADVICE = {
    "data": "Speed up that line, load ahead with more DataLoader workers, or keep a local copy of the data.",
    "other": _MOVE_IT,
    "between": _MOVE_IT,
    "compute": "Compare the batches, and the clock, temperature and load of the GPUs or CPUs.",
    "gc": (
        "Call `gc.freeze()` after setting up, or `gc.disable()` and then `gc.collect()` now and then, "
        "at the same step on all ranks."
    ),
    "waiting": "Look for a collective that is new or has grown, and for other traffic on the network.",
    "batches": "If the batches are meant to grow, there is nothing to do.",
}
_PROFILE = "`elasticboard profile` shows which operations take the time."
_GROWING = "Look there for something that grows with every step, such as a list, a cache or a retained graph."
ONSET = 10.0  # seconds; about how far the steps behind a rank's figures go back


def find(evidence: RoundEvidence) -> Finding | None:
    lost = lost_time(evidence)
    if not lost:
        return None
    frames = {rank: line.frame for rank, line in lost.lines.items()}
    places = sorted(locations(frames, "takes the time"), key=lambda place: -len(place.ranks))
    # A line that only a few of the ranks name comes from their samples' bad luck.
    places = [place for place in places if len(place.ranks) > len(places[0].ranks) / 2]
    line = lost.lines[places[0].ranks[0]] if places else None
    what = _WHAT.get(lost.phase, lost.phase) + at(line.frame if line else None)
    is_straggler = lost.who == "some"
    waiting = sorted(evidence.pulses.keys() - set(lost.ranks)) if is_straggler else []
    facts = [_gain(lost), *_measurements(evidence, lost)]
    if line and lost.phase != "gc":
        earlier = "before" if lost.slowdown else "on the other ranks"
        against = f", against {_duration(line.before)} {earlier}" if lost.slowdown or is_straggler else ""
        facts.append(f"By samples of the stack, that line takes {_duration(line.seconds)} a step{against}.")
    heard = max(pulse.time for pulse in evidence.round.pulses.values())
    return Finding(
        kind=Kind.STRAGGLER if is_straggler else Kind.SLOWDOWN,
        severity="info" if _may_be_intended(lost) else "warning",
        culprits=lost.ranks if is_straggler else [],
        waiting=waiting,
        locations=places,
        summary=sentence(_summary(lost, what, waiting)),
        evidence=facts,
        advice=_GROWING
        if lost.slowdown and lost.slowdown.rising and line
        else _ADVICE.get(lost.phase, _PROFILE),
        time=heard - (lost.slowdown.lasted if lost.slowdown else ONSET),
    )


def _may_be_intended(lost: LostTime) -> bool:
    """Whether batches have grown, or the job has always waited a little for its data."""
    if lost.phase == "data" and lost.who == "all" and not lost.slowdown:
        return lost.seconds < max(thresholds.INPUT_BOUND * lost.step_time, thresholds.NOTICEABLE)
    return lost.phase == "batches"


def _duration(seconds: float) -> str:
    """Like `format_duration`, with a decimal for the few milliseconds that matter in a quick step."""
    return f"{seconds * 1000:.1f} ms" if seconds < 0.02 else format_duration(seconds)


def _summary(lost: LostTime, what: str, waiting: list[int]) -> str:
    cost = f"about {_duration(lost.seconds)} of each {_duration(lost.step_time)} step"
    slower = lost.slowdown
    if lost.who == "some":
        pace = subject(lost.ranks, *(("gets", "get") if slower and slower.rising else ("is", "are")))
        pace += " slower and slower" if slower and slower.rising else " slow"
        return f"{pace} in {what}: {subject(waiting, 'waits', 'wait')} {cost}"
    if lost.who == "turns":
        return f"the ranks take turns at being slow in {what}, and wait for one another: that costs {cost}"
    if not slower:
        return f"every rank loses time in {what}: {cost}"
    change = "get slower and slower" if slower.rising else "have got slower"
    reason = "with" if lost.phase == "batches" else "in"
    return f"steps {change} {reason} {what}: from {_duration(slower.before)} to {_duration(lost.step_time)}"


def _gain(lost: LostTime) -> str:
    left = max(0.0, lost.step_time - lost.seconds)
    return (
        f"That costs about {min(1.0, lost.seconds / lost.step_time):.0%} of the job's time: "
        f"without it, a step would take {_duration(left)}."
    )


def _measurements(evidence: RoundEvidence, lost: LostTime) -> list[str]:
    """Returns what was measured, and what it was compared with."""
    facts = []
    if slower := lost.slowdown:
        heard = max(pulse.time for pulse in evidence.round.pulses.values())
        step = job_step(evidence.job, evidence.round, slower.since_step, heard - slower.lasted)
        facts.append(f"It began near step {step:,}; until then a step took {_duration(slower.before)}.")
        if lost.who == "all" and len(lost.ranks) > 1:
            facts.append("It is the same on every rank, so no rank holds the others back.")
    elif lost.who == "some":
        facts.append(f"The other ranks need {_duration(lost.usual)} a step for that.")
        if lost.larger_inputs >= thresholds.LARGER_INPUTS:
            facts.append(f"Its batches are {lost.larger_inputs:.1f} times the size of theirs.")
    if lost.who == "turns":
        facts.append(sentence(f"{subject(lost.ranks, 'is', 'are')} slow in different steps"))
    return facts
