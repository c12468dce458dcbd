"""Works out one job's side of a comparison."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from statistics import median, quantiles

from elasticboard import events as ev
from elasticboard.comparison.result import Estimate, Figures, SlowRanks
from elasticboard.state import Curves, Job, Round, checkpoint_sets, goodput, time_split
from elasticboard.state.curves import Point
from elasticboard.state.round_time import round_time

PHASE = "phase/"
_IN_ORDER = ("data", "forward", "backward", "waiting", "optimizer", "gc", "save", "other")
STRETCHES = 10  # of about equally many steps, into which a job is cut to see how much its steps vary
FEWEST_STRETCHES = 3  # that show anything of that
WARM_UP_SHARE, WARM_UP_MOST = 0.1, 100  # of a round's steps, and steps, that are left out at its start
LAGS_BY = 0.05  # the share of a step by which a slow rank's phase is longer than the quickest one's
LAGS_IN = 0.6  # the share of the points in which it is

Span = tuple[int, float]  # some steps in a row, and their seconds


def estimate(spans: Sequence[Span]) -> Estimate | None:
    """Returns the usual seconds in a step. Neighbouring spans are merged first, since they are alike."""
    least = sum(steps for steps, _ in spans) / STRETCHES
    means, steps, seconds = [], 0, 0.0
    for more_steps, more_seconds in spans:
        steps, seconds = steps + more_steps, seconds + more_seconds
        if steps >= least:
            means.append(seconds / steps)
            steps, seconds = 0, 0.0
    if not means:
        return None
    low, middle, high = quantiles(means, method="inclusive") if len(means) > 1 else means * 3
    return Estimate(round(middle, 6), round(low, 6), round(high, 6), len(means))


def usual_rounds(job: Job) -> list[Round]:
    """Returns the rounds of the world size with which the job has made the most steps."""
    steps: Counter[int] = Counter()
    for round in reversed(job.rounds):
        steps[round.world_size] += round.steps
    return [round for round in job.rounds if round.world_size == steps.most_common(1)[0][0]]


def _warm_up(round: Round) -> float:
    return min(WARM_UP_MOST, WARM_UP_SHARE * round.steps)


def _pulse_spans(job: Job, round: Round) -> list[Span]:
    """Returns the steps between the pulses of the round's first node, without saves and evaluations."""
    node = round.members[0]
    pulses = [pulse for pulse in job.history.get(node, ()) if pulse.round == round.number and pulse.ranks]
    pulses += [round.pulses[node]] if node in round.pulses else []
    counts = [pulse.spent for pulse in pulses if pulse.spent and pulse.spent.steps > _warm_up(round)]
    if counts:
        spans = [(late.steps - soon.steps, late.training - soon.training) for soon, late in pairwise(counts)]
    else:  # the first release logged only each rank's recent mean
        ranks = [pulse.ranks[0] for pulse in pulses if pulse.ranks[0].step > _warm_up(round)]
        spans = [
            (late.step - soon.step, (late.step - soon.step) * late.step_time)
            for soon, late in pairwise(ranks)
        ]
    return [(steps, seconds) for steps, seconds in spans if steps > 0 and seconds > 0]


def _points(curves: Curves, name: str, rounds: list[Round]) -> list[list[Point]]:
    """Returns a curve's finite points in each of these rounds, past the warm-up."""
    by_number, found = {round.number: round for round in rounds}, []
    for curve in curves.by_name.get(name, ()):
        if curve.round in by_number and curve.points and not curve.own_steps:
            first = curve.points[0].step + _warm_up(by_number[curve.round])
            found.append([point for point in curve.points if point.step >= first and point.mean >= 0])
    return found


def _curve_estimate(curves: Curves, name: str, rounds: list[Round]) -> Estimate | None:
    spans = [
        (late.step - soon.step, (late.step - soon.step) * late.mean)
        for points in _points(curves, name, rounds)
        for soon, late in pairwise(points)
        if late.step > soon.step
    ]
    return estimate(spans)


def _step_time(job: Job, curves: Curves, rounds: list[Round]) -> Estimate | None:
    by_pulses = estimate([span for round in rounds for span in _pulse_spans(job, round)])
    if by_pulses and by_pulses.stretches >= FEWEST_STRETCHES:
        return by_pulses
    return _curve_estimate(curves, "step_time", rounds) or by_pulses  # a job of a few seconds has few pulses


def _slow_in_phase(curves: Curves, name: str, round: Round, step_seconds: float) -> SlowRanks | None:
    """Returns the ranks that take the longest in a phase, if they are few and nearly always the same."""
    points = [point for own in _points(curves, name, [round]) for point in own]
    lagging = [
        point
        for point in points
        if point.high - point.low >= LAGS_BY * step_seconds and point.high_rank != point.low_rank
    ]
    if len(lagging) < max(FEWEST_STRETCHES, LAGS_IN * len(points)):
        return None
    counts = Counter(point.high_rank for point in lagging)
    ranks = sorted(rank for rank, count in counts.items() if count >= len(lagging) / STRETCHES)
    own = [point for point in lagging if point.high_rank in ranks]
    if len(own) < LAGS_IN * len(points) or len(ranks) > round.world_size / 2:
        return None
    seconds = median(point.high - point.low for point in own)
    return SlowRanks(ranks, round.nodes_of(ranks), name.removeprefix(PHASE), seconds)


def _slow_ranks(
    findings: Sequence[ev.Finding], curves: Curves, rounds: list[Round], step_time: Estimate | None
) -> list[SlowRanks]:
    """Returns those that the phases show, and the stragglers that were reported in the longest round."""
    if not rounds or not step_time:
        return []
    round = max(rounds, key=lambda item: item.steps)
    names = [name for name in curves.by_name if name.startswith(PHASE) and name != f"{PHASE}waiting"]
    found = [slow for name in names if (slow := _slow_in_phase(curves, name, round, step_time.seconds))]
    found.sort(key=lambda slow: -(slow.seconds or 0))
    for finding in findings:
        if finding.kind == ev.Kind.STRAGGLER and finding.round == round.number and finding.stands:
            place = finding.locations[0].place if finding.locations else ""
            same = next((slow for slow in found if set(slow.ranks) & set(finding.culprits)), None)
            phase, seconds = (same.phase, same.seconds) if same else ("", None)
            named = SlowRanks(finding.culprits, round.nodes_of(finding.culprits), phase, seconds, place)
            found = [named, *(slow for slow in found if slow is not same)]
    return found


def _pauses(job: Job, other_seconds: float) -> float:
    if not job.round or not job.round.first_step:
        return other_seconds
    end = job.end.time if job.end else job.heard
    return max(0.0, other_seconds - max(0.0, end - round_time(job.round).last_step))


def figures(job: Job, findings: Sequence[ev.Finding], curves: Curves) -> Figures:
    rounds, split = usual_rounds(job), time_split(job)
    step_time = _step_time(job, curves, rounds)
    phases = {name: _curve_estimate(curves, PHASE + name, rounds) for name in _IN_ORDER}
    return Figures(
        job=job.id,
        world_size=rounds[-1].world_size if rounds else 0,
        nodes=len(rounds[-1].members) if rounds else 0,
        steps=sum(round.steps for round in job.rounds),
        step_time=step_time,
        phases={name: found for name, found in phases.items() if found},
        slow_ranks=_slow_ranks(findings, curves, rounds, step_time),
        seconds={name: round(seconds, 2) for name, seconds in split.by_name().items()},
        pauses=round(_pauses(job, split.other), 2),
        saves=sum(not item.inherited for item in checkpoint_sets(job)),
        restarts=max(0, len(job.rounds) - 1),
        goodput=goodput(job),
    )
