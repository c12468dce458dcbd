"""Works out from the ranks' timed steps where a job loses time, and on which ranks.

Ranks that synchronise have the same step time, so that says nothing about who is slow. What tells is each
rank's time for its own work: against its own past, and against the other ranks.
"""

from collections import Counter
from dataclasses import dataclass, field
from statistics import median
from typing import Literal

from msgspec.structs import replace

from elasticboard.diagnosis import thresholds
from elasticboard.diagnosis.evidence.model import RoundEvidence, derived
from elasticboard.events.timing import OWN_WORK, PARTS, LineTime, Part, Slowdown, StepTiming

Timings = dict[int, StepTiming]
# "some": the others wait for these ranks. "all": every rank is as slow. "turns": the slow one changes.
Who = Literal["some", "all", "turns"]


@dataclass(frozen=True, kw_only=True)
class LostTime:
    """Time that each step loses. All figures are in seconds a step."""

    who: Who
    ranks: list[int]  # on which it is lost
    phase: str  # as in `Slowdown`
    seconds: float
    step_time: float
    lines: dict[int, LineTime] = field(default_factory=dict)  # by rank, where samples show one
    slowdown: Slowdown | None = None  # that of the slowest rank; None if the steps were never quicker
    usual: float = 0.0  # without a slow-down: the time of that phase on the other ranks
    larger_inputs: float = 0.0  # the same: how many times the other ranks' the slow ranks' batches are


@derived
def lost_time(evidence: RoundEvidence) -> LostTime | None:
    """Returns the loss that the evidence shows best, if any."""
    timings = {rank: pulse.timing for rank, pulse in evidence.pulses.items() if pulse.timing}
    if any(timing.for_node for timing in timings.values()):
        if not _lost_among(timings, enough=1):  # the usual case, which a large job needs to be quick
            return None
        for pulse in evidence.round.pulses.values():
            if pulse.ranks and (timing := pulse.ranks[0].timing) and timing.for_node:
                timings |= {item.rank: timing for item in pulse.ranks}
    return _lost_among(dict(sorted(timings.items())), thresholds.STRAGGLER_COVERAGE * evidence.world_size)


def _lost_among(timings: Timings, enough: float) -> LostTime | None:
    """Returns the loss that these ranks show, if there are `enough` of them."""
    slower = {rank: timing.slower for rank, timing in timings.items() if timing.slower}
    if len(slower) >= enough and (lost := _against_the_past(slower)):
        return lost
    timings = {rank: timing for rank, timing in timings.items() if timing.seconds}
    # While only some ranks have told of a slow-down, their figures are not about the same steps.
    if len(timings) < enough or (slower and not any(_is_old(item) for item in slower.values())):
        return None
    # A rank leaves out the steps in which it saves, and those who wait for it do not, so their steps differ.
    step_time = _step_time(timings)
    quickest = min(timing.seconds for timing in timings.values())
    left_out = {rank: 1 - quickest / timing.seconds for rank, timing in timings.items()}
    timings = {rank: _in_shares_of(step_time, timing) for rank, timing in timings.items()}
    return (
        _slow_ranks(timings) or _collections(timings) or _turns(timings, left_out) or _slow_loaders(timings)
    )


def _in_shares_of(step_time: float, timing: StepTiming) -> StepTiming:
    factor = timing.seconds / step_time
    if abs(factor - 1) < thresholds.SAME_STEP_TIME:
        return timing
    return replace(
        timing,
        seconds=step_time,
        shares=tuple(share * factor for share in timing.shares),
        at_least=tuple(share * factor for share in timing.at_least),
    )


def _is_old(slower: Slowdown) -> bool:
    return slower.lasted >= thresholds.SLOWDOWN_SETTLED


def _against_the_past(slower: dict[int, Slowdown]) -> LostTime | None:
    before, now = (
        median(item.before for item in slower.values()),
        median(item.now for item in slower.values()),
    )
    least = thresholds.PROVEN_GROWTH * before
    # A rank whose own work has not grown says "waiting", so that is the cause only if no rank has another.
    grown = {
        rank: item for rank, item in slower.items() if item.when_slow >= least and item.part != "waiting"
    }
    if not grown and all(item.part == "waiting" and min(item.proven) >= least for item in slower.values()):
        return _lost("all", slower, now - before, now)
    proven: Counter[str] = Counter()
    for item in grown.values():
        proven[item.part] += sum(item.proven)  # type: ignore[assignment]
    slow = {rank: item for rank, item in grown.items() if item.part == max(proven, key=proven.__getitem__)}
    if not slow or min(map(sum, zip(*(item.proven for item in slow.values()), strict=False))) < least:
        return None
    worst = max(slow.values(), key=lambda item: item.growth)
    if worst.part == "batches":
        return _lost("all", slow, now - before, now)
    in_lumps = worst.when_slow >= thresholds.LUMPY * worst.growth
    share = thresholds.SHARES_LUMPS if in_lumps else thresholds.SHARES_GROWTH
    slow = {rank: item for rank, item in slow.items() if item.growth >= share * worst.growth}
    waits_grew = median(item.waiting for item in slow.values()) >= worst.growth / 2
    if len(slow) > 1 and in_lumps and waits_grew:
        return _lost("turns", slow, min(now - before, sum(item.growth for item in slow.values())), now)
    if max(min(item.proven) for item in slow.values()) < least:
        return None
    # On a busy machine another rank's growth can hide behind a wait or another phase that grew more.
    others = [item for rank, item in slower.items() if rank not in slow]
    if others and all(item.waiting < (item.now - item.before) / 2 for item in others):
        return None
    return _lost("some" if others else "all", slow, min(now - before, worst.growth), now)


def _lost(who: Who, slow: dict[int, Slowdown], seconds: float, step_time: float) -> LostTime | None:
    worst = max(slow.values(), key=lambda item: (item.line is not None, item.growth))
    lines = {rank: item.line for rank, item in slow.items() if item.line}
    if seconds <= 0:
        return None
    return LostTime(
        who=who,
        ranks=list(slow),
        phase=worst.phase,
        seconds=seconds,
        step_time=step_time,
        lines=lines,
        slowdown=worst,
    )


def _share(timing: StepTiming, part: Part) -> float:
    return timing.shares[PARTS.index(part)]


def _at_least(timing: StepTiming, part: Part) -> float:
    return timing.at_least[PARTS.index(part)]


def _step_time(timings: Timings) -> float:
    return median(timing.seconds for timing in timings.values())


def _is_worth_telling(share: float, step_time: float) -> bool:
    return share >= thresholds.LOST_SHARE and share * step_time >= thresholds.LOST_SECONDS


def _lines_in(timing: StepTiming, part: Part) -> list[LineTime]:
    phases = ("data", "other") if part == "between" else (part,)
    return [line for line in timing.lines if line.phase in phases]


def _slow_ranks(timings: Timings) -> LostTime | None:
    """Finds ranks that have always been slower than their peers."""
    if len(timings) < 2 or any(timing.in_pipeline for timing in timings.values()):
        return None
    waits = [_share(timing, "waiting") for timing in timings.values()]
    if max(waits) - min(waits) < thresholds.LOST_SHARE:  # the usual case, which a large job needs to be quick
        return None
    step_time = _step_time(timings)
    # The lower median, so that of two ranks the quicker one is the measure.
    usual = {
        part: sorted(_share(timing, part) for timing in timings.values())[(len(timings) - 1) // 2]
        for part in OWN_WORK
    }

    usual_delay = median(timing.delayed for timing in timings.values())

    def surely(timing: StepTiming, part: Part) -> float:
        """Returns the least share of a part. A wait for a CPU that the peers have too is no excuse."""
        shared_delay = min(timing.delayed, usual_delay) if part == "between" else 0.0
        return min(_share(timing, part), _at_least(timing, part) + shared_delay)

    def excess(timing: StepTiming) -> float:
        """Returns the share by which it is surely slower, less any by which it is quicker elsewhere."""
        return sum(
            max(0.0, surely(timing, part) - share) + min(0.0, _share(timing, part) - share)
            for part, share in usual.items()
        )

    slow = {rank: timing for rank, timing in timings.items() if _is_worth_telling(excess(timing), step_time)}
    if not slow or len(slow) > len(timings) / 2:
        return None
    others = [timing for rank, timing in timings.items() if rank not in slow]
    worst = max(slow.values(), key=excess)
    more_waiting = median(_share(timing, "waiting") for timing in others) - _share(worst, "waiting")
    if more_waiting < thresholds.LOST_SHARE:
        return None
    more = {part: _share(worst, part) - share for part, share in usual.items()}
    part = max(more, key=more.__getitem__)
    together = part in ("forward", "backward") and min(more["forward"], more["backward"]) >= more[part] / 4
    lines = {} if together else _extra_lines(slow, others, part, more[part] * step_time)
    usual_size = median(timing.input_size for timing in others)
    return LostTime(
        who="some",
        ranks=list(slow),
        phase="compute" if together else next((line.phase for line in lines.values()), part),
        seconds=min(more_waiting, sum(more.values())) * step_time,
        step_time=step_time,
        lines=lines,
        usual=(usual["forward"] + usual["backward"] if together else usual[part]) * step_time,
        larger_inputs=worst.input_size / usual_size if usual_size else 0.0,
    )


def _extra_lines(slow: Timings, others: list[StepTiming], part: Part, extra: float) -> dict[int, LineTime]:
    """Returns for each slow rank the line that takes most of its `extra` seconds, against a peer's lines."""
    peer = next((timing for timing in others if timing.lines), None)
    usual = {line.frame: line.seconds for line in _lines_in(peer, part)} if peer else {}
    found = {}
    for rank, timing in slow.items() if peer else ():
        lines = [
            LineTime(line.phase, line.frame, line.seconds, usual.get(line.frame, 0.0))
            for line in _lines_in(timing, part)
        ]
        line = max(lines, key=lambda line: line.seconds - line.before, default=None)
        if line and line.seconds - line.before >= extra / 2:
            found[rank] = line
    return found


def _longest_lines(timings: Timings, phases: tuple[str, ...]) -> dict[int, LineTime]:
    """Returns each rank's longest line in these phases. A rank's lines come longest first."""
    lines = {
        rank: next((line for line in timing.lines if line.phase in phases), None)
        for rank, timing in timings.items()
    }
    return {rank: line for rank, line in lines.items() if line}


def _cost_in_turns(timings: Timings, shares: dict[int, float]) -> float:
    """Returns the share of a step that is lost where ranks spend these shares, perhaps at different steps."""
    if sum(shares.values()) < thresholds.LOST_SHARE:
        return 0.0
    with_waits = median(shares[rank] + timing.idle for rank, timing in timings.items())
    return min(sum(shares.values()), with_waits)


def _collections(timings: Timings) -> LostTime | None:
    """Finds garbage collections that have held the job up from its start."""
    # In a large job some rank collects in most steps, though no rank does so all the time.
    share_of = _share if len(timings) >= thresholds.MANY_RANKS else _at_least
    shares = {rank: share_of(timing, "gc") for rank, timing in timings.items()}
    step_time, cost = _step_time(timings), _cost_in_turns(timings, shares)
    if not _is_worth_telling(cost, step_time):
        return None
    # Collections in the same step overlap, so however many ranks there are, a step loses only one's length.
    length = sum(share * timings[rank].collecting for rank, share in shares.items()) / sum(shares.values())
    cost = min(cost, length or cost)
    if not _is_worth_telling(cost, step_time):
        return None
    in_turns = cost >= thresholds.LUMPY * max(_share(timing, "gc") for timing in timings.values())
    if not in_turns and not _is_worth_telling(min(shares.values()), step_time):
        return None
    return LostTime(
        who="turns" if in_turns else "all",
        ranks=[rank for rank, share in shares.items() if share],
        phase="gc",
        seconds=cost * step_time,
        step_time=step_time,
        lines=_longest_lines(timings, ("gc",)),
    )


def _turns(timings: Timings, left_out: dict[int, float]) -> LostTime | None:
    """Finds ranks that have taken turns at being slow between the passes, from the job's start.

    `left_out` is the share by which each rank's steps are longer than the quickest rank's. That much of its
    waiting may be for a save or an evaluation.
    """
    shares = {rank: timing.uneven for rank, timing in timings.items()}
    if len(ranks := [rank for rank, share in shares.items() if share]) < 2:
        return None
    timings = {rank: replace(item, idle=item.idle - left_out[rank]) for rank, item in timings.items()}
    step_time, cost = _step_time(timings), _cost_in_turns(timings, shares)
    in_turns = cost >= thresholds.LUMPY * max(shares.values())
    if not in_turns or not _is_worth_telling(cost, step_time) or any(t.in_pipeline for t in timings.values()):
        return None
    # Samples do not tell a line's slow steps from its others, so only its time can tell. One rank's few
    # samples may have missed the right line, so no rank may have another that fits.
    fitting = [
        (rank, line)
        for rank in ranks
        for line in _lines_in(timings[rank], "between")
        if 1 / 2 < line.seconds / (shares[rank] * step_time) < 3
    ]
    lines = dict(fitting) if len({(line.frame.file, line.frame.line) for _, line in fitting}) == 1 else {}
    return LostTime(
        who="turns",
        ranks=ranks,
        phase=next((line.phase for line in lines.values()), "between"),
        seconds=cost * step_time,
        step_time=step_time,
        lines=lines,
    )


def _slow_loaders(timings: Timings) -> LostTime | None:
    """Finds a job whose ranks have all waited for their DataLoaders from its start."""
    step_time, share = _step_time(timings), min(timing.loader for timing in timings.values())
    if not _is_worth_telling(share, step_time):
        return None
    share = median(timing.loader_mean for timing in timings.values())
    return LostTime(
        who="all",
        ranks=list(timings),
        phase="data",
        seconds=share * step_time,
        step_time=step_time,
        lines=_longest_lines(timings, ("data",)),
    )
