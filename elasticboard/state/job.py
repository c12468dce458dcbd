"""A job, folded from its records."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from elasticboard import events as ev
from elasticboard.state.nodes import SILENT_AFTER, Life, NodeState
from elasticboard.state.rounds import Round

R = TypeVar("R", bound=ev.Record)
E = TypeVar("E", bound=ev.Event)


def _insert(records: list[R], record: R) -> bool:
    """Keep the list in order. False for a duplicate, which a writer's retry can leave."""
    order = record.order
    if not records or records[-1].order < order:
        records.append(record)
        return True
    index = bisect.bisect_left(records, order, key=lambda other: other.order)
    if records[index].order == order:
        return False
    records.insert(index, record)
    return True


@dataclass(frozen=True)
class Job:
    """Never changes: `extended` gives a new one, so any thread may read it at leisure."""

    id: str
    events: list[ev.Event] = field(default_factory=list)
    history: dict[str, list[ev.Pulse]] = field(default_factory=dict)  # thinned pulses, by node
    lives: dict[str, Life] = field(default_factory=dict)  # by writer
    damaged: int = 0  # lines of the log that were skipped
    _rounds: dict[int, Round] = field(default_factory=dict)
    _by_type: dict[type[ev.Event], list[ev.Event]] = field(default_factory=dict)

    def extended(self, records: Iterable[ev.Record], damaged: int = 0) -> "Job":
        ordered = sorted(records, key=lambda record: record.order)
        if not ordered:
            return replace(self, damaged=self.damaged + damaged) if damaged else self
        events = list(self.events) if any(isinstance(item, ev.Event) for item in ordered) else self.events
        lives, rounds, history, by_type = dict(self.lives), {}, {}, {}
        for record in ordered:
            if isinstance(record, ev.Event):
                if not _insert(events, record):
                    continue
                if type(record) not in by_type:
                    by_type[type(record)] = list(self._by_type.get(type(record), ()))
                _insert(by_type[type(record)], record)
            elif isinstance(record, ev.Pulse) and record.kept:
                if record.node not in history:
                    history[record.node] = list(self.history.get(record.node, ()))
                _insert(history[record.node], record)
            life = lives.get(record.writer) or Life(record.writer, record.node)
            lives[record.writer] = life.after(record)
            if record.round and record.node:
                if record.round not in rounds:
                    known = self._rounds.get(record.round)
                    rounds[record.round] = known.copy() if known else Round(record.round)
                rounds[record.round].apply(record)
        return Job(
            self.id,
            events,
            self.history | history,
            lives,
            self.damaged + damaged,
            self._rounds | rounds,
            self._by_type | by_type,
        )

    def until(self, moment: float) -> "Job":
        """The job as it was at that time."""
        records: list[ev.Record] = [*self.events, *(p for pulses in self.history.values() for p in pulses)]
        records += [pulse for round in self._rounds.values() for pulse in round.pulses.values()]
        return Job(self.id, damaged=self.damaged).extended(item for item in records if item.time <= moment)

    def all(self, kind: type[E]) -> list[E]:
        """The events of one type, in order."""
        return self._by_type.get(kind, [])  # type: ignore[return-value]

    @property
    def rounds(self) -> list[Round]:
        return [round for _, round in sorted(self._rounds.items()) if round.seats]

    @property
    def round(self) -> Round | None:
        """The latest round."""
        return next((round for _, round in sorted(self._rounds.items(), reverse=True) if round.seats), None)

    @property
    def round_number(self) -> int:
        return self.round.number if self.round else 0

    @property
    def world_size(self) -> int:
        return self.round.world_size if self.round else 0

    @property
    def launcher(self) -> ev.LauncherStarted | None:
        return next(iter(self.all(ev.LauncherStarted)), None)

    @property
    def config(self) -> ev.NodeStarted | None:
        """The first node's settings."""
        return next(iter(self.all(ev.NodeStarted)), None)

    @property
    def name(self) -> str:
        told = self.launcher or self.config
        return told.name if told else self.id

    @property
    def started(self) -> float:
        return self.events[0].time if self.events else 0.0

    @property
    def heard(self) -> float:
        """The time of the newest record."""
        return max((life.heard for life in self.lives.values()), default=0.0)

    @property
    def dropped(self) -> int:
        return sum(life.dropped for life in self.lives.values())

    @property
    def restarts(self) -> int:
        """How much of --max-restarts is spent."""
        return max((end.restarts for end in self.all(ev.RoundEnded)), default=0)

    @property
    def nodes(self) -> dict[str, Life]:
        """Each node's latest life, in the order of their names."""
        latest = {event.node: self.lives[event.writer] for event in self.all(ev.NodeStarted)}
        latest = {life.node: life for life in self.lives.values() if life.node} | latest
        return dict(sorted(latest.items(), key=lambda item: (len(item[0]), item[0])))

    def node_states(self, now: float) -> dict[str, NodeState]:
        losses = {(loss.target, loss.pid): loss for loss in self.all(ev.NodeLost)}
        return {
            name: life.state(losses.get((name, life.started.pid)) if life.started else None, now)
            for name, life in self.nodes.items()
        }

    @property
    def end(self) -> ev.JobEnded | None:
        return next(iter(self.all(ev.JobEnded)), None)

    def outcome(self, now: float) -> ev.Outcome | None:
        """None while the job goes on, or went silent without a word."""
        if self.end:
            return self.end.outcome
        exits = [life.exited for life in self.nodes.values() if life.exited]
        if self.launcher or not exits or {*self.node_states(now).values()} - {"exited", "dead"}:
            return None
        return "failed" if any(end.reason in ("failed", "error") for end in exits) else "stopped"

    def is_silent(self, now: float) -> bool:
        return now - self.heard > SILENT_AFTER
