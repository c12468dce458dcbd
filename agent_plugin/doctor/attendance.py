"""Tracks, for the leader, which nodes have joined a check, which are alive, and their clocks' offsets."""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from agent_plugin.doctor.options import Options
from agent_plugin.doctor.protocol import LEADER, SILENCE, Beat, Hello, poll_interval
from agent_plugin.doctor.reports import ClockOffset
from agent_plugin.membership.records import Records
from elasticboard.system.stopwatch import Stopwatch

SPARES_WAIT = 1.0  # seconds for which a full job still waits, for spares that were started with the rest
POLLS_TO_BE_HEARD = 3  # after the last node has come, before those that are not heard are left out


@dataclass
class Participant:
    """What the leader knows of one node that has joined the check."""

    hello: Hello
    beat: Beat
    came_at: float  # seconds on `Attendance.stopwatch`
    heard_at: float  # when its heartbeat last changed, on the same stopwatch
    least_ahead: float = -math.inf  # seconds by which its clock is surely ahead of this one


@dataclass
class Attendance:
    """Follows the nodes' heartbeats in the store."""

    records: Records
    participants: dict[int, Participant] = field(default_factory=dict)  # by slot
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    def gather(self, options: Options) -> dict[int, str]:
        """Waits for the nodes, and returns a different name for each that has come, by its slot."""
        flags, poll = options.flags, poll_interval(options.flags.max_nodes)
        while True:
            self._admit()
            self.listen(self.participants)
            now = self.stopwatch.elapsed
            last_came = max((node.came_at for node in self.participants.values()), default=now)
            # A node that was stopped and started again has left its old slot, with no new heartbeats.
            present = [number for number, node in self.participants.items() if node.heard_at > last_came]
            call = SPARES_WAIT if len(present) >= flags.max_nodes else options.last_call
            is_enough = len(present) >= flags.min_nodes and now - last_came >= call
            is_late = now > options.wait and now - last_came >= SPARES_WAIT + POLLS_TO_BE_HEARD * poll
            if LEADER in present and (is_enough or is_late or not options.rendezvous):
                break
            time.sleep(poll)
        names: dict[int, str] = {}
        for number in sorted(present):
            name, copy = self.participants[number].hello.name, 1
            while name in names.values():
                copy += 1
                name = f"{self.participants[number].hello.name}-{copy}"
            names[number] = name
        return names

    def _admit(self) -> None:
        for number in set(range(self.records.add("seats", 0))) - self.participants.keys():
            hello, beat = self.records.get(f"hello/{number}", Hello), self.records.get(f"beat/{number}", Beat)
            if hello and beat:
                now = self.stopwatch.elapsed
                self.participants[number] = Participant(hello, beat, now, now)

    def listen(self, numbers: Collection[int]) -> None:
        """Reads the latest heartbeats of the nodes in these slots."""
        beats = self.records.get_all([f"beat/{number}" for number in numbers], Beat) if numbers else []
        wall_time, now = time.time(), self.stopwatch.elapsed
        for number, beat in zip(numbers, beats or [], strict=True):
            node = self.participants[number]
            node.least_ahead = max(node.least_ahead, beat.time - wall_time)
            if beat != node.beat:
                node.beat, node.heard_at = beat, now

    def is_silent(self, number: int) -> bool:
        return self.stopwatch.elapsed - self.participants[number].heard_at > SILENCE

    def clock_offset(self, number: int) -> ClockOffset:
        """Returns bounds on a node's clock offset.

        They hold whatever the network's delays were, since no heartbeat is read before it is written.
        """
        node = self.participants[number]
        if number == LEADER:
            return ClockOffset()
        return ClockOffset(node.least_ahead, math.inf if node.beat.lead is None else node.beat.lead)
