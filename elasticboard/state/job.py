"""Builds the state of a job from its records."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from typing import Any, TypeVar

from msgspec import structs

from elasticboard import events as ev
from elasticboard.events.pulses import KEPT_AT_LEAST_EVERY
from elasticboard.state.nodes import NodeState, WriterState
from elasticboard.state.rounds import Round

R = TypeVar("R", bound=ev.Record)
K = TypeVar("K")
E = TypeVar("E", bound=ev.Event)


DENSE_FOR = 3_600.0  # seconds for which a thinned history keeps every pulse of rank 0's node
SPARSE_EVERY = 300.0  # seconds between its older ones

_time = attrgetter("time")


def _merged(known: list[R], new: list[R]) -> tuple[list[R], list[R]]:
    """Returns both lists merged in order, and the records of `new` that are not duplicates.

    A writer's retry can leave duplicates.
    """
    if not new:
        return known, new
    low = bisect.bisect_left(known, ev.order(new[0]), key=ev.order)
    high = bisect.bisect_right(known, ev.order(new[-1]), key=ev.order)
    overlap = set(map(ev.order, known[low:high]))
    fresh = [next(copies) for key, copies in groupby(new, ev.order) if not (overlap and key in overlap)]
    middle = sorted(known[low:high] + fresh, key=ev.order) if high > low else fresh
    return [*known[:low], *middle, *known[high:]], fresh


def _grouped(records: Iterable[R], key: Callable[[R], K]) -> dict[K, list[R]]:
    groups: defaultdict[K, list[R]] = defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return groups


def _between(records: list[R], start: float, end: float) -> list[R]:
    return records[
        bisect.bisect_left(records, start, key=_time) : bisect.bisect_right(records, end, key=_time)
    ]


def _last_of(writers: set[str], events: list[ev.Event]) -> dict[str, ev.Event]:
    """Returns the last event of each of these writers."""
    found: dict[str, ev.Event] = {}
    for event in reversed(events):
        if len(found) == len(writers):
            break
        if event.writer in writers:
            found.setdefault(event.writer, event)
    return found


def _holds_rank_0(pulse: ev.Pulse) -> bool:
    return bool(pulse.ranks) and pulse.ranks[0].rank == 0


def _sparse(pulses: list[ev.Pulse], now: float) -> list[ev.Pulse]:
    """Returns the pulses that a thinned history keeps: rank 0's recent ones, and a few of its older ones.

    A round's first counts of collectives stay: they show when a script with no optimizer got going.
    """
    kept: dict[tuple[float, ...], ev.Pulse] = {}
    firsts: defaultdict[int, set[int]] = defaultdict(set)
    for pulse in filter(_holds_rank_0, pulses):
        if len(counts := firsts[pulse.round]) < 4:
            counts.add(sum(rank.completed for rank in pulse.ranks))
        slot = pulse.time if now - pulse.time < DENSE_FOR else pulse.time // SPARSE_EVERY
        kept[pulse.round, len(counts), slot] = pulse
    return list(kept.values())


@dataclass(frozen=True)
class Job:
    """Everything that the log says about one job.

    It is immutable: `extended` returns a new one, so any thread may read it without a lock.
    """

    id: str
    events: list[ev.Event] = field(default_factory=list)
    history: dict[str, list[ev.Pulse]] = field(default_factory=dict)  # kept pulses, by node
    writers: dict[str, WriterState] = field(default_factory=dict)  # by writer
    damaged: int = 0  # lines of the log that were skipped
    thinned: bool = False  # the history is that of rank 0's node only
    outlined: frozenset[int] = frozenset()  # rounds whose per-rank events have not been read
    whole_since: float = 0.0  # before this time, per-rank events may be missing
    _rounds: dict[int, Round] = field(default_factory=dict)
    _by_type: dict[type[ev.Event], list[ev.Event]] = field(default_factory=dict)

    def extended(self, records: Iterable[ev.Record], damaged: int = 0) -> "Job":
        """Returns the job with these records added. `damaged` counts lines that could not be read."""
        ordered = sorted((item for item in records if type(item) is not ev.Measurements), key=ev.order)
        if not ordered:
            return replace(self, damaged=self.damaged + damaged) if damaged else self
        events, fresh = _merged(self.events, [item for item in ordered if isinstance(item, ev.Event)])
        pulses = [item for item in ordered if type(item) is ev.Pulse]
        if len(fresh) + len(pulses) < len(ordered):
            ordered = sorted([*fresh, *pulses], key=ev.order)
        kept = [item for item in pulses if item.kept and (not self.thinned or _holds_rank_0(item))]
        history, writers = dict(self.history), dict(self.writers)
        rounds, by_type = dict(self._rounds), dict(self._by_type)
        for node, own_pulses in _grouped(kept, attrgetter("node")).items():
            history[node] = _merged(history.get(node, []), own_pulses)[0]
        for kind, own_events in _grouped(fresh, type).items():
            by_type[kind] = _merged(by_type[kind], own_events)[0] if kind in by_type else own_events
        for writer, own in _grouped(ordered, attrgetter("writer")).items():
            writers[writer] = (writers.get(writer) or WriterState(writer, own[0].node)).after(own)
        for number, own in _grouped((item for item in ordered if item.node), attrgetter("round")).items():
            if number:
                rounds[number] = (rounds.get(number) or Round(number)).after(own)
        return replace(
            self,
            events=events,
            history=history,
            writers=writers,
            damaged=self.damaged + damaged,
            _rounds=rounds,
            _by_type=by_type,
        )

    def thin(self) -> "Job":
        """Returns the job with only the pulses that the step rate's chart needs, and few of the old ones."""

        history = {node: _sparse(pulses, self.heard) for node, pulses in self.history.items()}
        return replace(self, thinned=True, history={node: kept for node, kept in history.items() if kept})

    def without_old_evidence(self) -> "Job":
        """Returns the job without the snapshots that later ones have replaced. Only a replay needs those."""
        tables = (table for round in self._rounds.values() for table in (round.snapshots, round.stalled))
        latest = {id(snapshot) for table in tables for snapshot in table.values()}
        events = [item for item in self.events if type(item) is not ev.Snapshot or id(item) in latest]
        snapshots: list[ev.Event] = [item for item in self.all(ev.Snapshot) if id(item) in latest]
        return replace(
            self, events=events, whole_since=self.heard, _by_type=self._by_type | {ev.Snapshot: snapshots}
        )

    @property
    def old_evidence(self) -> int:
        """About how many snapshots `without_old_evidence` would drop."""
        return len(self.all(ev.Snapshot)) - sum(len(round.snapshots) for round in self._rounds.values())

    def until(self, moment: float) -> "Job":
        """Returns the job as it was at that time.

        Only the rounds that were still going on are folded again.
        """
        events = _between(self.events, 0, moment)
        by_type = {kind: _between(own, 0, moment) for kind, own in self._by_type.items()}
        history = {node: _between(own, 0, moment) for node, own in self.history.items()}
        rounds = {number: round for number, round in self._rounds.items() if round.span[1] <= moment}
        pulses = [own[-1] for own in history.values() if own]
        for number, round in self._rounds.items():
            if round.span[0] <= moment < round.span[1]:
                kept = [pulse for own in history.values() for pulse in _between(own, round.span[0], moment)]
                kept += [pulse for pulse in round.pulses.values() if pulse.time <= moment]
                own = [*_between(events, round.span[0], moment), *kept]
                if own := [item for item in own if item.round == number and item.node]:
                    rounds[number] = Round(number).after(sorted(own, key=ev.order))
        latest = {
            pulse.writer: pulse for _, round in sorted(rounds.items()) for pulse in round.pulses.values()
        }
        writers = {writer: state for writer, state in self.writers.items() if state.heard <= moment}
        begun = {
            writer
            for writer, state in self.writers.items()
            if not state.started or state.started.time <= moment
        }
        placements = _last_of(begun - writers.keys(), by_type.get(ev.RoundStarted, []))
        placed_at = {writer: placement.seq for writer, placement in placements.items()}
        waits = by_type.get(ev.RendezvousWaiting, ())
        relevant = [
            *by_type.get(ev.NodeStarted, ()),
            *by_type.get(ev.NodeExited, ()),
            *placements.values(),
            *(item for item in waits if item.seq > placed_at.get(item.writer, 0)),
            *_last_of(begun - writers.keys(), events).values(),
            *pulses,
            *latest.values(),
        ]
        for writer, own in _grouped(sorted(relevant, key=ev.order), attrgetter("writer")).items():
            writers[writer] = writers.get(writer) or WriterState(writer, own[0].node).after(own)
        return replace(
            self,
            events=events,
            history={node: own for node, own in history.items() if own},
            writers=writers,
            _rounds=rounds,
            _by_type={kind: own for kind, own in by_type.items() if own},
        )

    def as_past_of(self, present: "Job") -> "Job":
        """Returns this past job with the gaps in its pulse history excused.

        A writer that `present` has a later record of was not silent, however few of its pulses were kept.
        """
        writers = {
            writer: structs.replace(state, unheard_for=KEPT_AT_LEAST_EVERY)
            for writer, state in self.writers.items()
            if writer in present.writers and present.writers[writer].heard > state.heard
        }
        return replace(self, writers=self.writers | writers)

    def all(self, kind: type[E]) -> list[E]:
        """Returns the events of one type, in order."""
        return self._by_type.get(kind, [])  # type: ignore[return-value]

    @cached_property
    def rounds(self) -> list[Round]:
        return [round for _, round in sorted(self._rounds.items()) if round.placements]

    @property
    def round(self) -> Round | None:
        """The latest round."""
        return self.rounds[-1] if self.rounds else None

    @property
    def round_number(self) -> int:
        return self.round.number if self.round else 0

    @property
    def world_size(self) -> int:
        return self.round.world_size if self.round else 0

    @property
    def lives(self) -> dict[str, WriterState]:
        return self.writers  # its name in earlier releases

    @property
    def launcher(self) -> ev.LauncherStarted | None:
        return next(iter(self.all(ev.LauncherStarted)), None)

    @property
    def config(self) -> ev.NodeStarted | None:
        """The first node's settings."""
        return next(iter(self.all(ev.NodeStarted)), None)

    @property
    def imported(self) -> ev.FilesRead | None:
        """The event that lists the files, if the job is known only from dumps or text logs."""
        return next(iter(self.all(ev.FilesRead)), None)

    @property
    def mode(self) -> ev.Mode:
        return self.config.mode if self.config else "run"

    @property
    def detached(self) -> bool:
        """Whether the job was observed by `attach`, and every `attach` has ended."""
        return self.mode == "attach" and all(state.exited for state in self.writers.values())

    @property
    def name(self) -> str:
        settings = self.launcher or self.config
        return settings.name if settings else self.id

    @property
    def started(self) -> float:
        return self.events[0].time if self.events else 0.0

    @cached_property
    def heard(self) -> float:
        """The time of the newest record."""
        return max((state.heard for state in self.writers.values()), default=0.0)

    @cached_property
    def dropped(self) -> int:
        return sum(state.dropped for state in self.writers.values())

    @cached_property
    def restarts(self) -> int:
        """How much of --max-restarts is spent."""
        return max((end.restarts for end in self.all(ev.RoundEnded)), default=0)

    @cached_property
    def nodes(self) -> dict[str, WriterState]:
        """The state of each node's latest agent process, in the order of their names."""
        latest = {event.node: self.writers[event.writer] for event in self.all(ev.NodeStarted)}
        latest = {state.node: state for state in self.writers.values() if state.node} | latest
        return dict(sorted(latest.items(), key=lambda item: (len(item[0]), item[0])))

    @cached_property
    def memo(self) -> dict[str, Any]:
        """A cache for what is derived from this job and asked for often."""
        return {}

    @cached_property
    def _losses(self) -> dict[tuple[str, int], list[ev.NodeLost]]:
        return _grouped(self.all(ev.NodeLost), attrgetter("target", "pid"))

    @cached_property
    def _starts(self) -> dict[tuple[str, int], list[ev.NodeStarted]]:
        return _grouped(self.all(ev.NodeStarted), attrgetter("node", "pid"))

    def loss_of(self, agent: WriterState) -> ev.NodeLost | None:
        """Returns the latest report that this agent is gone.

        In containers, all of a node's agents have one pid, so a report belongs to the one that ran then.
        """
        if not (started := agent.started) or not (losses := self._losses.get((agent.node, started.pid))):
            return None
        starts = [event.time for event in self._starts.get((agent.node, started.pid), ())]
        since = started.time if any(time < started.time for time in starts) else 0.0
        until = next((time for time in starts if time > started.time), float("inf"))
        return next((loss for loss in reversed(losses) if since <= loss.time < until), None)

    def node_states(self, now: float) -> dict[str, NodeState]:
        """Returns each node's state at `now`, by name."""
        states: dict[str, NodeState]
        when, states = self.memo.get("states", (None, {}))
        if when != now:
            states = {name: state.state(self.loss_of(state), now) for name, state in self.nodes.items()}
            self.memo["states"] = now, states
        return states

    @property
    def end(self) -> ev.JobEnded | None:
        return next(iter(self.all(ev.JobEnded)), None)

    def outcome(self, now: float) -> ev.Outcome | None:
        """Returns how the job ended, or None if it is still running or went silent without logging an end."""
        if self.end:
            return self.end.outcome
        exits = [state.exited for state in self.nodes.values() if state.exited]
        if self.launcher or not exits or {*self.node_states(now).values()} - {"exited", "dead"}:
            return None
        if self.mode == "attach" and any(end.reason == "left" for end in exits):
            return None  # `attach` has ended, but the job goes on
        if all(end.reason == "succeeded" for end in exits):
            return "succeeded"
        return "failed" if any(end.reason in ("failed", "error") for end in exits) else "stopped"

    def is_silent(self, now: float) -> bool:
        """Whether no writer has logged anything lately."""
        return all(state.is_silent(now) for state in self.writers.values())
