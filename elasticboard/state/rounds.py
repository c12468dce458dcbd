"""Everything that is known of one completed rendezvous and its workers."""

import math
from collections import Counter
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import chain
from operator import attrgetter
from typing import Any

from elasticboard import events as ev
from elasticboard.state.checkpoints import Checkpoint
from elasticboard.state.fingerprints import with_newer

_CHECKPOINT_EVENTS = (
    ev.CheckpointBegan,
    ev.CheckpointEnded,
    ev.CheckpointMoved,
    ev.CheckpointRemoved,
    ev.JustInTimeSave,
)


@dataclass(frozen=True)
class Stall:
    """A wait that lasted unusually long. `ended` is None while it goes on."""

    began: ev.StallBegan
    ended: ev.StallEnded | None = None


def _keep_latest(table: dict[int, ev.Snapshot], snapshot: ev.Snapshot) -> None:
    """Stores a snapshot unless the rank has a newer one. A replay fetches older ones later."""
    known = table.get(snapshot.rank)
    if not known or known.writer != snapshot.writer or known.seq <= snapshot.seq:
        table[snapshot.rank] = snapshot


@dataclass
class Round:
    """One completed rendezvous, and what its workers did.

    Each entry is written by one node only, so the order in which nodes are read does not matter.

    It is changed only by `after`, before anybody else has it, so what is derived from it can be kept.
    """

    number: int
    span: tuple[float, float] = field(default=(math.inf, 0.0), compare=False)  # the times of its records
    placements: dict[str, ev.RoundStarted] = field(default_factory=dict)
    first_steps: dict[str, ev.TrainingBegan] = field(default_factory=dict)
    endings: dict[str, ev.RoundEnded] = field(default_factory=dict)
    pulses: dict[str, ev.Pulse] = field(default_factory=dict)  # each node's latest that has ranks
    workers: dict[int, ev.WorkerStarted] = field(default_factory=dict)
    raised: dict[int, ev.WorkerRaised] = field(default_factory=dict)
    exits: dict[int, ev.WorkerExited] = field(default_factory=dict)
    snapshots: dict[int, ev.Snapshot] = field(default_factory=dict)  # the latest of any kind
    stalled: dict[int, ev.Snapshot] = field(default_factory=dict)  # the latest taken for lack of progress
    checkpoints: dict[tuple[int, int], Checkpoint] = field(default_factory=dict)  # by (rank, id)
    removals: dict[tuple[str, int], ev.CheckpointRemoved] = field(default_factory=dict)  # by writer and seq
    attempts: dict[str, ev.SaveOutcome] = field(default_factory=dict)  # of saves just in time, by name
    numbered: dict[int, ev.StepNumbered] = field(default_factory=dict)  # by seq; only rank 0 logs them
    logged_steps: dict[int, int] = field(default_factory=dict)  # each rank's highest in an event
    stalls: dict[tuple[str, int], Stall] = field(default_factory=dict)  # by the writer and seq of its start
    fingerprints: dict[str, tuple[ev.Fingerprint, ...]] = field(default_factory=dict)  # by node, oldest first
    models: dict[tuple[int, int], ev.ModelSeen] = field(default_factory=dict)  # by rank and seq
    losses_after_loads: dict[int, ev.LossAfterLoad] = field(default_factory=dict)  # rank 0's, by step

    def after(self, records: list[ev.Record]) -> "Round":
        """Returns a copy of the round with `records` applied, which must be in order."""
        span = min(self.span[0], records[0].time), max(self.span[1], records[-1].time)
        round = Round(self.number, span, *(dict(getattr(self, item.name)) for item in fields(self)[2:]))
        for record in records:
            round._apply(record)
        kinds = set(map(type, records))
        if ev.Snapshot not in kinds:
            round.evidence_memo = self.evidence_memo
        if kinds.isdisjoint(_CHECKPOINT_EVENTS):
            round.checkpoint_memo = self.checkpoint_memo
        return round

    @cached_property
    def memo(self) -> dict[str, Any]:
        """A cache for what others derive from this round alone."""
        return {}

    @cached_property
    def evidence_memo(self) -> dict[str, Any]:
        """A cache for what is derived from the snapshots alone. It outlasts the pulses of a long hang."""
        return {}

    @cached_property
    def checkpoint_memo(self) -> dict[str, Any]:
        """A cache for what is derived from the saves and loads alone."""
        return {}

    def _note_step(self, rank: int, step: int) -> None:
        if step > self.logged_steps.get(rank, 0):
            self.logged_steps[rank] = step

    def _apply(self, record: ev.Record) -> None:
        match record:
            case ev.Pulse():
                latest = self.pulses.get(record.node)
                if record.ranks and (latest is None or record.seq > latest.seq):
                    self.pulses[record.node] = record
                if record.fingerprints and (latest is None or record.seq >= latest.seq):
                    known_ones = self.fingerprints.get(record.node, ())
                    placement = self.placements.get(record.node)
                    size = placement.world_size if placement else 0
                    self.fingerprints[record.node] = with_newer(known_ones, record.fingerprints, size)
            case ev.ModelSeen():
                self.models[record.rank, record.seq] = record
            case ev.LossAfterLoad():
                self.losses_after_loads[record.step] = record
            case ev.RoundStarted():
                self.placements[record.node] = record
            case ev.TrainingBegan():
                self.first_steps[record.node] = record
            case ev.RoundEnded():
                self.endings[record.node] = record
            case ev.WorkerStarted():
                self.workers[record.rank] = record
            case ev.WorkerRaised():
                self.raised.setdefault(record.rank, record)
                self._note_step(record.rank, record.step)
            case ev.WorkerExited():
                self.exits[record.rank] = record
                self._note_step(record.rank, record.step)
            case ev.Snapshot():
                _keep_latest(self.snapshots, record)
                self._note_step(record.rank, record.step)
                if record.reason == "stall":
                    _keep_latest(self.stalled, record)
            case ev.CheckpointBegan():
                self.checkpoints[record.rank, record.id] = Checkpoint(record)
                self._note_step(record.rank, record.step)
            case ev.CheckpointEnded() if known := self.checkpoints.get((record.rank, record.id)):
                self.checkpoints[record.rank, record.id] = replace(known, ended=record)
            case ev.CheckpointMoved() if known := self.checkpoints.get((record.rank, record.id)):
                self.checkpoints[record.rank, record.id] = replace(known, moved=record)
            case ev.CheckpointRemoved():
                self.removals[record.writer, record.seq] = record
            case ev.JustInTimeSave() if record.attempt:
                self.attempts[record.attempt] = record.outcome
            case ev.StepNumbered():
                self.numbered[record.seq] = record
            case ev.StallBegan():
                self.stalls[record.writer, record.seq] = Stall(record)
            case ev.StallEnded():
                for key, stall in reversed(self.stalls.items()):
                    if key[0] == record.writer:
                        self.stalls[key] = replace(stall, ended=record)
                        break

    @property
    def seats(self) -> dict[str, ev.RoundStarted]:
        return self.placements  # its name in earlier releases

    @cached_property
    def world_size(self) -> int:
        return max((placement.world_size for placement in self.placements.values()), default=0)

    @cached_property
    def members(self) -> list[str]:
        """Node names by group rank."""
        placements = sorted(self.placements.values(), key=lambda placement: placement.group_rank)
        return (
            list(placements[0].members)
            if placements and placements[0].members
            else [placement.node for placement in placements]
        )

    @cached_property
    def started(self) -> float:
        return min((placement.time for placement in self.placements.values()), default=0.0)

    @cached_property
    def duration(self) -> float:
        """How long the rendezvous took for the node that waited longest."""
        return max((placement.duration for placement in self.placements.values()), default=0.0)

    @cached_property
    def first_step(self) -> float | None:
        return min((event.time - event.ago for event in self.first_steps.values()), default=None)

    @cached_property
    def ending(self) -> ev.RoundEnded | None:
        """How the round ended.

        The nodes' reports differ only if some were cut off. The commonest one that names a cause is taken.
        """
        votes = Counter((end.reason, end.gone) for end in self.endings.values())

        def doubt(end: ev.RoundEnded) -> tuple[Any, ...]:
            vague = end.alone and end.reason == "node_lost" and not end.gone
            return vague, -votes[end.reason, end.gone], end.alone, end.node in end.gone, end.order

        return min(self.endings.values(), key=doubt, default=None)

    @cached_property
    def open_stall(self) -> ev.StallBegan | None:
        unended = [stall.began for stall in self.stalls.values() if not stall.ended]
        return max(unended, key=lambda began: began.order, default=None)

    @cached_property
    def rank_pulses(self) -> dict[int, ev.RankPulse]:
        return {rank.rank: rank for pulse in self.pulses.values() for rank in pulse.ranks}

    def steps_of(self, rank: int) -> int:
        """Returns the steps that a rank is known to have made in this round."""
        pulse = self.rank_pulses.get(rank)
        return max(pulse.step if pulse else 0, self.logged_steps.get(rank, 0))

    @cached_property
    def steps(self) -> int:
        """The steps of the rank that has made the most. An event may be newer than any pulse."""
        ranks = chain(*(pulse.ranks for pulse in self.pulses.values()))
        pulsed = max(map(attrgetter("step"), ranks), default=0)
        return max(pulsed, max(self.logged_steps.values(), default=0), int(bool(self.first_steps)))

    @cached_property
    def warmed_up(self) -> bool:
        """Whether it has made a step or, with no optimizer, more collectives than DDP's set-up."""
        return any(pulse.step or pulse.completed >= 10 for pulse in self.rank_pulses.values())

    @cached_property
    def is_under_way(self) -> bool:
        """Whether the script has got past its start on some rank."""
        return bool(self.steps) or any(pulse.under_way for pulse in self.rank_pulses.values())

    @cached_property
    def under_way_since(self) -> float | None:
        """When a script whose steps cannot be counted got past its set-up."""
        firsts = ((pulse.time, pulse.ranks[0].uncounted) for pulse in self.pulses.values())
        return min((max(self.started, time - since) for time, since in firsts if since), default=None)

    @cached_property
    def last_progress(self) -> float:
        """When a rank last made progress."""
        gone = ending.gone if (ending := self.ending) else ()  # one that was frozen may pulse much later
        pulses = [pulse for pulse in self.pulses.values() if pulse.node not in gone] or self.pulses.values()
        moved = (pulse.time - min(map(attrgetter("idle"), pulse.ranks)) for pulse in pulses)
        return max(moved, default=self.started)

    def nodes_of(self, ranks: list[int]) -> list[str]:
        """Returns the names of the nodes that run these ranks."""
        return sorted({self.workers[rank].node for rank in ranks if rank in self.workers})

    def _is_undone(self, attempt: str) -> bool:
        return self.attempts.get(attempt, "saved") != "saved"

    def lasting_removals(self) -> list[ev.CheckpointRemoved]:
        """Returns the deletions, but for those of a save that the agents have undone."""
        return [event for event in self.removals.values() if not self._is_undone(event.attempt)]

    def _saves_and_loads(self) -> tuple[list[Checkpoint], list[Checkpoint]]:
        if "split" not in self.checkpoint_memo:
            ordered = [self.checkpoints[key] for key in sorted(self.checkpoints)]
            saves = [item for item in ordered if item.is_save and not self._is_undone(item.began.attempt)]
            self.checkpoint_memo["split"] = saves, [item for item in ordered if not item.is_save]
        split: tuple[list[Checkpoint], list[Checkpoint]] = self.checkpoint_memo["split"]
        return split

    def saves(self) -> list[Checkpoint]:
        """Returns the saves, but for those that the agents have undone."""
        return self._saves_and_loads()[0]

    def loads(self) -> list[Checkpoint]:
        return self._saves_and_loads()[1]
