"""Lays a job out over time: what each node was doing, what happened, and how fast it trained."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from elasticboard import events as ev
from elasticboard.state.job import Job
from elasticboard.state.nodes import WriterState
from elasticboard.state.rounds import Round

Phase = Literal["rendezvous", "startup", "training", "stall", "save", "down", "parked", "spare", "excluded"]

# The phases of an agent that waits for no round, by what it awaits.
_IDLE: dict[str, Phase] = {"parked": "parked", "vacancy": "spare", "excluded": "excluded"}


class Segment(Struct, frozen=True):
    """A stretch of time that a node spent in one phase."""

    phase: Phase
    start: float
    end: float
    round: int = 0
    detail: str = ""


class Lane(Struct, frozen=True):
    """One node's row of the timeline."""

    node: str
    segments: list[Segment]  # in order, with no gap and no overlap
    overlays: list[Segment]  # stalls and saves, which happen within the others


class Marker(Struct, frozen=True):
    """A fault or a command, shown as a point in time."""

    kind: Literal["fault", "command"]
    time: float
    node: str  # empty where it concerns the whole job
    text: str


class Level(Struct, frozen=True):
    """A value that held from `start` to `end`."""

    start: float
    end: float
    value: float


def last_time(job: Job, now: float) -> float:
    """Returns where the axis ends: the present, unless the job has ended or fallen silent."""
    return job.heard if job.outcome(now) or job.is_silent(now) else max(now, job.heard)


def _round_ends(job: Job, last: float) -> dict[int, float]:
    starts = [*(round.started for round in job.rounds[1:]), last]
    return {
        round.number: min(round.ending.time, following) if round.ending else following
        for round, following in zip(job.rounds, starts, strict=False)
    }


def _agent_end(job: Job, agent: WriterState, started: ev.NodeStarted, last: float) -> float:
    """Returns when an agent exited, died or fell silent, or `last` if it still runs."""
    if agent.exited:
        return agent.exited.time
    losses = [loss for loss in job.all(ev.NodeLost) if (loss.target, loss.pid) == (agent.node, started.pid)]
    if losses and agent.state(losses[-1], last) == "dead":
        return losses[-1].time - losses[-1].silent_for
    return agent.heard if agent.is_silent(last) else last


def _training_began(job: Job, round: Round, node: str) -> float | None:
    """Returns when a node began to train in a round, if it did."""
    if first := round.first_steps.get(node):
        return first.time - first.ago
    node = round.members[0] if job.thinned else node  # the only one with a history
    if round.first_steps or not (latest := round.pulses.get(node)):
        return None
    # A script with no optimizer. One burst of collectives is only DDP setting itself up.
    pulses = [pulse for pulse in job.history.get(node, ()) if pulse.round == round.number] + [latest]
    counts = [(pulse.time, sum(rank.completed for rank in pulse.ranks)) for pulse in pulses]
    grew = [time for (time, before), (_, after) in itertools.pairwise(counts) if 0 < before < after]
    return grew[0] if grew else round.under_way_since


def _phase_changes(
    job: Job,
    started: ev.NodeStarted,
    ends: dict[int, float],
    waits: list[ev.RendezvousWaiting],
    last: float,
) -> Iterator[tuple[float, Phase, int]]:
    """Yields the time, new phase and round of each change in one agent's phase. `waits` are its own."""
    agent = job.writers[started.writer]
    end = _agent_end(job, agent, started, last)
    changes: list[tuple[float, Phase, int]] = [(started.time, "rendezvous", 0)]
    for round in job.rounds:
        if not (placement := round.placements.get(started.node)) or placement.writer != started.writer:
            continue
        changes += [
            (placement.time - placement.duration, "rendezvous", 0),
            (placement.time, "startup", round.number),
        ]
        if began := _training_began(job, round, started.node):
            changes.append((min(began, ends[round.number]), "training", round.number))
        if ends[round.number] < last:
            changes.append((ends[round.number], "down", 0))
    if agent.waiting and agent.waiting.awaiting not in _IDLE and (since := agent.waiting_since):
        changes.append((since, "rendezvous", 0))
    for wait in waits:
        if wait.awaiting in _IDLE:
            place = sum(change[0] <= wait.time for change in changes)
            changes.insert(place, (wait.time, _IDLE[wait.awaiting], 0))
    yield from (change for change in changes if change[0] < end)
    yield end, "down", 0


def _joined(segments: Iterable[Segment]) -> list[Segment]:
    """Joins neighbouring segments of the same phase and round that touch, and drops empty ones.

    Unlike `spans.merged`, it keeps their order and labels.
    """
    joined: list[Segment] = []
    for segment in segments:
        before = joined[-1] if joined else None
        same = before and (before.phase, before.round) == (segment.phase, segment.round)
        if before and same and segment.start <= before.end:
            joined[-1] = replace(before, end=max(before.end, segment.end))
        elif segment.end > segment.start:
            joined.append(segment)
    return joined


def _stalls(round: Round, end: float, findings: Sequence[ev.Finding]) -> list[Segment]:
    found = []
    for stall in round.stalls.values():
        until = min(stall.ended.time, end) if stall.ended else end
        began = stall.began
        found.append(Segment("stall", began.time - began.waited, until, round.number, began.describe()))
    # A wait that leaves no collective pending, such as a recv on gloo, is known only by its finding.
    found += [
        Segment("stall", max(finding.time, round.started), end, round.number, finding.summary)
        for finding in findings
        if finding.active and finding.blocking and finding.time and finding.round == round.number
    ]
    return _joined(sorted(found, key=lambda segment: segment.start))


def lanes(job: Job, now: float, nodes: Sequence[str], findings: Sequence[ev.Finding] = ()) -> list[Lane]:
    """Returns a lane for each of these nodes."""
    last = last_time(job, now)
    ends = _round_ends(job, last)
    starts: dict[str, list[ev.NodeStarted]] = {node: [] for node in nodes}
    overlays: dict[str, list[Segment]] = {node: [] for node in nodes}
    for started in job.all(ev.NodeStarted):
        if started.node in starts:
            starts[started.node].append(started)
    for round in job.rounds:
        stalls = _stalls(round, ends[round.number], findings)
        for node in overlays.keys() & round.placements.keys():
            overlays[node] += stalls
        for save in round.saves():
            if (node := save.began.node) in overlays:
                end = save.ended.time if save.ended else ends[round.number]
                text = (save.ended or save.began).describe()
                overlays[node].append(Segment("save", save.began.time, end, round.number, text))
    for resumed in job.all(ev.NodeResumed):
        if resumed.node in overlays and not resumed.workers_ran:
            woke = resumed.time - resumed.ago
            overlays[resumed.node].append(
                Segment("stall", woke - resumed.lasted, woke, resumed.round, resumed.describe())
            )

    result, waits = [], [item for item in job.all(ev.RendezvousWaiting) if item.node in starts]
    for node in nodes:
        changes: list[tuple[float, Phase, int]] = []
        if job.launcher and starts[node] and job.rounds and node in job.rounds[0].placements:
            changes.append((job.launcher.time, "startup", 0))  # an agent logs nothing until torch is loaded
        for started in starts[node]:
            changes = [change for change in changes if change[0] < started.time]
            own = [wait for wait in waits if wait.writer == started.writer]
            changes += _phase_changes(job, started, ends, own, last)
        times = [*itertools.accumulate((change[0] for change in changes), max), last]
        segments = _joined(
            Segment(phase, start, end, number)
            for (_, phase, number), (start, end) in zip(changes, itertools.pairwise(times), strict=True)
        )
        # A node that is down takes no part in the stall that it causes.
        alive = {segment.round: segment.end for segment in segments}
        shown = [
            replace(item, end=min(item.end, alive.get(item.round, item.end)))
            if item.phase == "stall"
            else item
            for item in overlays[node]
        ]
        result.append(Lane(node, segments, [item for item in shown if item.end >= item.start]))
    return result


def markers(job: Job, findings: Sequence[ev.Finding] = ()) -> list[Marker]:
    """Returns the job's faults and commands, in order of time."""
    found = [
        Marker("fault", end.time, end.node, end.describe()) for end in job.all(ev.WorkerExited) if end.failed
    ]
    losses = {(loss.target, loss.pid, loss.round): loss for loss in reversed(job.all(ev.NodeLost))}
    found += [Marker("fault", loss.time, loss.target, loss.describe()) for loss in losses.values()]
    found += [Marker("fault", fault.time, fault.node, fault.text) for fault in job.all(ev.HardwareFault)]
    found += [
        Marker("fault", finding.time, node, finding.summary)
        for finding in findings
        if finding.severity == "error" and finding.blocking and finding.time
        for node in finding.nodes or [""]
    ]
    logged = (event.finding for event in job.all(ev.FindingRaised) if event.round in job.outlined)
    found += [  # these rounds' exits have not been read
        Marker("fault", finding.time, node, finding.summary)
        for finding in logged
        if finding.severity == "error" and not finding.blocking and finding.kind != ev.Kind.NODE_LOST
        for node in finding.nodes or [""]
    ]
    found += [
        Marker("command", result.time, result.command.node, result.describe())
        for result in job.all(ev.CommandResult)
    ]
    return sorted(found, key=lambda marker: marker.time)


def world_sizes(job: Job, now: float) -> list[Level]:
    """Returns the world size of each round, for the time that the round lasted."""
    ends = _round_ends(job, last_time(job, now))
    return [Level(round.started, ends[round.number], round.world_size) for round in job.rounds]


def step_rates(job: Job, start: float, end: float, most: int = 400) -> list[Level]:
    """Returns the steps per second between the pulses of each round's first node, in at most about `most`
    levels.
    """
    levels = []
    shortest = max((end - start) / most, 0.5)  # seconds; less would show only how steps round off
    for round in job.rounds:
        node = next((name for name in round.members if name in round.pulses), None)
        if node is None or node not in round.first_steps:
            continue
        history, latest = job.history.get(node, []), round.pulses[node]
        began = round.first_steps[node].time
        low = bisect.bisect_right(history, max(began, start), key=lambda pulse: pulse.time)
        high = bisect.bisect_right(history, min(latest.time, end), key=lambda pulse: pulse.time)
        pulses = [item for item in history[max(low - 1, 0) : high + 1] if item.round == round.number]
        points = [] if pulses and began < pulses[0].time <= start else [(began, 1)]
        for pulse in (*pulses, latest):
            if pulse.ranks and (not points or pulse.time - points[-1][0] >= shortest):
                points.append((pulse.time, max(rank.step for rank in pulse.ranks)))
        if len(points) == 1 and latest.time - points[0][0] >= 0.5:  # the whole round is shorter than a level
            points.append((latest.time, max(rank.step for rank in latest.ranks)))
        levels += [
            Level(before, after, max(0, second - first) / (after - before))
            for (before, first), (after, second) in itertools.pairwise(points)
        ]
    return levels
