"""Compares two jobs' figures, and says where the time has gone."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from elasticboard import events as ev
from elasticboard.comparison.differences import differences
from elasticboard.comparison.figures import FEWEST_STRETCHES, figures
from elasticboard.comparison.result import (
    Comparison,
    Estimate,
    Figures,
    Reason,
    SlowRanks,
    Verdict,
    format_step,
)
from elasticboard.events.text import format_duration, format_ranks, plural
from elasticboard.reading.feed import Moment
from elasticboard.state import Curves, Job

LEAST_SHARE = 0.03  # of a step; two runs of one script differ by so much
LEAST_SECONDS = 3.0  # outside the steps, in all; less may be one hiccup
LEAST_SAVING = 0.5  # seconds; the same for saves, which are timed exactly
MOST_NODES = 4  # that are named as slow

_PHASES = {
    "data": "Getting data",
    "forward": "The forward pass",
    "backward": "The backward pass",
    "waiting": "Waiting for other ranks and the network",
    "optimizer": "The optimizer",
    "gc": "Garbage collection",
    "other": "The rest of the loop",
}  # the phase of saves is left to the job's own account of them


class Observed(NamedTuple):
    """All that is compared of one job."""

    job: Job
    findings: Sequence[ev.Finding] = ()
    curves: Curves = Curves()


def compare_moments(first: Moment, second: Moment) -> Comparison:
    """Compares two jobs as they were at these moments. It reads their curves."""
    return compare_jobs(*(Observed(item.job, item.findings, item.curves()) for item in (first, second)))


def compare_jobs(first: Observed, second: Observed) -> Comparison:
    """Returns how the second job does against the first."""
    one, other = figures(*first), figures(*second)
    verdict = _verdict(one.step_time, other.step_time)
    outside = list(_outside_steps(one, other))
    reasons = [
        *_slow_ranks(one, other, verdict),
        *_by_cost([*_phases(one, other, verdict), *outside], verdict),
    ]
    ratio = other.step_time.seconds / one.step_time.seconds if one.step_time and other.step_time else None
    return Comparison(
        verdict=verdict,
        ratio=ratio,
        summary=_summary(one, other, verdict) + _besides(one, outside),
        reasons=reasons,
        differences=list(differences(first.job, second.job)),
        notes=[*_on_sizes(one, other), *_on_gaps({"A": (first.job, one), "B": (second.job, other)})],
        first=one,
        second=other,
    )


def _by_cost(reasons: list[Reason], verdict: Verdict) -> list[Reason]:
    return sorted(reasons, key=lambda reason: reason.seconds or 0, reverse=verdict != "faster")


def _are_apart(one: Estimate, other: Estimate) -> bool:
    """Whether two estimates differ by more than they vary, so that their quartiles do not overlap."""
    has_spread = min(one.stretches, other.stretches) >= FEWEST_STRETCHES
    return has_spread and (one.high < other.low or other.high < one.low)


def _verdict(one: Estimate | None, other: Estimate | None) -> Verdict:
    if not one or not other:
        return "unknown"
    if abs(other.seconds - one.seconds) < LEAST_SHARE * one.seconds:
        return "same"
    if not _are_apart(one, other):
        return "unclear"
    return "slower" if other.seconds > one.seconds else "faster"


def _summary(one: Figures, other: Figures, verdict: Verdict) -> str:
    if not one.step_time or not other.step_time:
        lacking = " and ".join(label for label, side in (("A", one), ("B", other)) if not side.step_time)
        return f"The step times cannot be compared: too few steps of {lacking} were timed."
    times = f"{format_step(other.step_time.seconds)} against {format_step(one.step_time.seconds)}"
    ratio = other.step_time.seconds / one.step_time.seconds
    if verdict == "same":
        return f"B's steps take as long as A's: {times}."
    if verdict == "unclear":
        is_short = min(one.step_time.stretches, other.step_time.stretches) < FEWEST_STRETCHES
        why = "too few steps were timed to tell that from noise" if is_short else "the steps vary by as much"
        return f"B's steps take {times} in A, but {why}."
    if ratio >= 2:
        return f"B is slower: its steps take {ratio:.1f} times as long as A's, {times}."
    change = f"{ratio - 1:.0%} longer" if verdict == "slower" else f"{1 - ratio:.0%} less time"
    return f"B is {verdict}: its steps take {change} than A's, {times}."


def _besides(one: Figures, outside: list[Reason]) -> str:
    seconds = sum(reason.seconds or 0 for reason in outside)
    if not one.step_time or abs(seconds) < LEAST_SHARE * one.step_time.seconds:
        return ""
    more = "more" if seconds > 0 else "less"
    return f" Outside its steps, B spends {format_step(abs(seconds))} {more} for each step."


def _phases(one: Figures, other: Figures, verdict: Verdict) -> Iterator[Reason]:
    if not one.step_time or verdict not in ("slower", "faster"):
        return
    for name, label in _PHASES.items():
        before, after = one.phases.get(name), other.phases.get(name)
        if not before or not after or not _are_apart(before, after):
            continue
        if abs(change := after.seconds - before.seconds) >= LEAST_SHARE * one.step_time.seconds:
            times = f"{format_step(after.seconds)} against {format_step(before.seconds)}"
            text = f"{label} takes {format_step(abs(change))} {'more' if change > 0 else 'less'} in each step"
            yield Reason(f"phase/{name}", round(change, 6), f"{text}: {times}.")


def _is_new(slow: SlowRanks, known: list[SlowRanks]) -> bool:
    """Whether the other job has nothing like it, as it has where rank 0 always does the logging."""
    alike = (item for item in known if item.ranks == slow.ranks)
    return not any(not item.seconds or not slow.seconds or 2 * item.seconds > slow.seconds for item in alike)


def _slow_ranks(one: Figures, other: Figures, verdict: Verdict) -> Iterator[Reason]:
    if verdict not in ("slower", "faster"):
        return
    label, slower, quicker = ("B", other, one) if verdict == "slower" else ("A", one, other)
    for slow in slower.slow_ranks:
        if not _is_new(slow, quicker.slow_ranks):
            continue
        nodes = ", ".join(slow.nodes[:MOST_NODES]) + (", …" if len(slow.nodes) > MOST_NODES else "")
        text = f"In {label}, the others wait for {format_ranks(slow.ranks)}" + (
            f" on {nodes}" if nodes else ""
        )
        text += f" ({slow.place})" if slow.place else ""
        if slow.seconds:
            text += f", whose {slow.phase} phase takes {format_step(slow.seconds)} longer than another's"
        seconds = slow.seconds and round(slow.seconds if verdict == "slower" else -slow.seconds, 6)
        yield Reason("slow ranks", seconds, f"{text}.")


def _outside_steps(one: Figures, other: Figures) -> Iterator[Reason]:
    """Yields what else has taken more or less time, for each step, since the jobs may differ in length."""
    if not one.step_time or not one.steps or not other.steps:
        return
    saves = (
        f" ({plural(other.saves, 'checkpoint')} against {one.saves:,})" if one.saves or other.saves else ""
    )
    restarts = f" ({plural(other.restarts, 'restart')} against {one.restarts:,})"
    lost = [side.seconds["down"] + side.seconds["redone"] for side in (one, other)]
    for part, label, before, after, counts in (
        ("saves", "Saves take", one.seconds["saves"], other.seconds["saves"], saves),
        ("stalls", "Stalls take", one.seconds["stalls"], other.seconds["stalls"], ""),
        ("restarts", "Downtime and redone steps take", lost[0], lost[1], restarts),
        ("pauses", "Evaluation and other pauses take", one.pauses, other.pauses, ""),
    ):
        change = after / other.steps - before / one.steps
        is_real = abs(change) * (other if change > 0 else one).steps >= (
            LEAST_SAVING if part == "saves" else LEAST_SECONDS
        )
        if is_real and abs(change) >= LEAST_SHARE * one.step_time.seconds:
            amount = f"{format_step(abs(change))} {'more' if change > 0 else 'less'} for each step"
            totals = f"{format_duration(after)} against {format_duration(before)} in all{counts}"
            yield Reason(part, round(change, 6), f"{label} {amount}: {totals}.")


def _on_sizes(one: Figures, other: Figures) -> Iterator[str]:
    if one.world_size == other.world_size or not one.step_time or not other.step_time:
        return
    sizes = f"B has {plural(other.world_size, 'rank')} and A has {one.world_size:,}"
    speed = other.world_size * one.step_time.seconds / (one.world_size * other.step_time.seconds)
    yield (
        f"{sizes}, so their steps may not do the same work. If each rank's batch is the same in both, "
        f"B gets through {speed:.2f} times as many samples a second."
    )


def _on_gaps(sides: dict[str, tuple[Job, Figures]]) -> Iterator[str]:
    for label, (job, side) in sides.items():
        if len({round.world_size for round in job.rounds if round.steps}) > 1:
            yield f"{label} has changed its size. Its step time is with {plural(side.world_size, 'rank')}."
    if lacking := [label for label, (_, side) in sides.items() if side.step_time and not side.phases]:
        yield f"The phases of a step were not measured in {' and '.join(lacking)}."
    if lacking := [label for label, (job, _) in sides.items() if not job.all(ev.NodeSetup)]:
        yield f"Packages, torch's settings and most variables were not recorded in {' and '.join(lacking)}."
