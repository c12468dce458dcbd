"""Each rank's queue of operations, from a dump or a watchdog's message, set against its peers'."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from elasticboard.diagnosis.phrases import at, clauses, group_name, locations, sides_by, subject
from elasticboard.diagnosis.scene import Scene
from elasticboard.events import Collective, Location, Snapshot
from elasticboard.events.text import format_ranks

EAGER = 64  # collectives that a root may finish ahead of a member, out of NCCL's buffers
_NEEDS_ALL = ("all", "barrier", "reduce_scatter")  # these finish nowhere until every member has run them


def needs_all(call: Collective) -> bool:
    return call.op.lstrip("_").startswith(_NEEDS_ALL)


def stream(call: Collective) -> str:
    return f"{call.backend}:{call.group}"


def named(call: Collective) -> str:
    if call.peer is not None and call.peer >= 0:
        return f"{call.op} {'to' if call.op == 'send' else 'from'} rank {call.peer}"
    where = f" #{call.position} of {group_name(call.group)}" if call.position and call.group else ""
    return call.op.lstrip("_") + where


@dataclass(frozen=True)
class Queues:
    scene: Scene

    @cached_property
    def pending(self) -> dict[int, list[Collective]]:
        """Of every rank that left a record, oldest first."""
        return {
            rank: [call for call in seen.collectives if call.pending]
            for rank, seen in self.scene.stuck.items()
        }

    @cached_property
    def whole(self) -> dict[int, Snapshot]:
        return {rank: seen for rank, seen in self.scene.stuck.items() if seen.via != "cut-dump"}

    def members(self, rank: int, call: Collective) -> list[int]:
        return self.scene.unpack(self.scene.stuck[rank].groups.get(call.group, ""))

    @cached_property
    def _finished(self) -> dict[tuple[str, str], dict[int, int]]:
        return {}

    def finished(self, rank: int, call: Collective) -> dict[int, int]:
        """The last collective that each member of the group has finished, if known; the furthest first."""
        key, stuck = stream(call), self.scene.stuck
        group = key, stuck[rank].groups.get(call.group, "")
        if group not in self._finished:
            found = {}
            for member in self.members(rank, call):
                if member in stuck and key in stuck[member].positions:
                    open_ones = (
                        item.position
                        for item in self.pending[member]
                        if item.position and stream(item) == key
                    )
                    found[member] = min(open_ones, default=stuck[member].positions[key] + 1) - 1
            # An abort marks as finished what some member has never issued. That proves nothing.
            issued = min(
                (stuck[member].positions[key] for member in found if member in self.whole), default=None
            )
            self._finished[group] = {
                member: last
                for member, last in sorted(found.items(), key=lambda item: -item[1])
                if issued is None or last <= issued
            }
        return self._finished[group]

    @cached_property
    def left_behind(self) -> dict[int, str]:
        """Ranks that show as unfinished what their peers have finished, which took their part in it."""
        found = {}
        for rank, calls in self.pending.items():
            passed = [
                call
                for call in calls
                if call.backend != "gloo" and needs_all(call)
                if 0 < call.position <= next(iter(self.finished(rank, call).values()), 0)
            ]
            if not passed:
                continue
            first = passed[0]
            ahead = [peer for peer, last in self.finished(rank, first).items() if last >= first.position]
            # A broken link also leaves one collective unfinished, but on all the ranks behind it.
            if len(passed) > 1 or len(ahead) == len(self.members(rank, first)) - 1:
                more = f", and peers have finished {len(passed) - 1} later ones too" * (len(passed) > 1)
                found[rank] = (
                    f"Rank {rank} shows {named(first)} as unfinished, but {subject(ahead, 'has', 'have')} "
                    f"finished it{more}. That cannot happen without rank {rank}'s GPU."
                )
        return found

    @cached_property
    def waiters(self) -> list[int]:
        return [rank for rank, calls in self.pending.items() if calls and rank not in self.left_behind]

    @cached_property
    def meetings(self) -> list[tuple[Collective, list[int]]]:
        """Each group's and each pair's first unfinished operation, with the ranks that have it queued.

        Collectives that some rank has got to come first: they say the most.
        """
        found: dict[object, tuple[Collective, list[int]]] = {}
        for rank in self.waiters:
            firsts = {
                (stream(call), call.peer, call.peer is None or call.op): call
                for call in self.pending[rank][::-1]
            }
            for (key, peer, op), call in firsts.items():
                members = self.scene.stuck[rank].groups.get(call.group)
                found.setdefault((key, members, call.position, peer, op), (call, []))[1].append(rank)
        current = {(stream(call), call.position) for rank in self.waiters for call in self.pending[rank][:1]}
        return sorted(
            found.values(),
            key=lambda item: (
                not item[0].position,
                (stream(item[0]), item[0].position) not in current,
                -len(item[1]),
            ),
        )

    def awaited(self, call: Collective, ranks: list[int]) -> list[int]:
        if call.peer is not None:
            return [call.peer] * (call.peer >= 0)
        return self.members(ranks[0], call) if call.position else []

    def _is_outdated(self, rank: int, call: Collective, waiter: int) -> bool:
        """Its record is older than the others': they have finished what it does not show as issued."""
        position = self.whole[rank].positions.get(stream(call))
        if position is None or not call.position:
            return False
        return call.position - position > EAGER or any(
            stream(other) == stream(call)
            and not other.pending
            and position + (call.backend == "gloo") < other.position
            for other in self.scene.stuck[waiter].collectives
            if needs_all(other)
        )

    def _stopped_early(self, rank: int, call: Collective, waiters: list[int]) -> bool:
        """It has only transfers open, and most ranks that have the very same ones open went on past them."""

        def opening(other: int) -> list[str]:
            return [
                item.op for item in self.pending[other][: len(self.pending[rank])] if item.peer is not None
            ]

        own = opening(rank)
        if (
            len(own) < len(self.pending[rank])
            or not call.position
            or all(opening(peer) != own for peer in waiters)
        ):
            return False
        went_on = Counter(len(self.pending[peer]) > len(own) for peer in self.pending if opening(peer) == own)
        return went_on[True] > went_on[False]

    @cached_property
    def absent(self) -> dict[int, tuple[Collective, list[int]]]:
        """Ranks that wait for nobody, with an operation that they have not issued and who waits in it."""
        found: dict[int, tuple[Collective, list[int]]] = {}
        outdated = set()
        for call, waiters in self.meetings:
            for rank in self.awaited(call, waiters):
                seen = self.whole.get(rank)
                if not seen or rank in found or rank in self.left_behind:
                    continue
                # A watchdog speaks of one group only, whereas a dump would list any other.
                position = seen.positions.get(stream(call), call.position if seen.via == "text" else 0)
                if position >= call.position and (call.position or seen.via == "text"):
                    continue
                if self._is_outdated(rank, call, waiters[0]):
                    outdated.add(rank)
                elif not self.pending[rank] or self._stopped_early(rank, call, waiters):
                    found[rank] = call, waiters
        return {rank: meeting for rank, meeting in found.items() if rank not in outdated}

    @cached_property
    def unheard(self) -> list[int]:
        """Ranks that are waited for, of which there is no record, or only the start of one."""
        awaited = {rank for call, waiters in self.meetings for rank in self.awaited(call, waiters)}
        return sorted(awaited - self.whole.keys())

    def places(self, ranks: list[int], note: str) -> list[Location]:
        calls = {rank: self.pending[rank] or self.scene.stuck[rank].collectives[-1:] for rank in ranks}
        return locations({rank: own[0].where for rank, own in calls.items() if own}, note)

    def waits_told(self) -> str:
        sides = sides_by(
            self.waiters, lambda rank: (named(self.pending[rank][0]), self.pending[rank][0].where)
        )
        return clauses(
            f"{format_ranks(ranks)} in {what}{at(where)}" for (what, where), ranks in reversed(sides.items())
        )
