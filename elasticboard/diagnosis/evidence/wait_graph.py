"""Who waits for whom: one graph for live jobs, dumps, watchdog messages and bare stacks."""

from collections import Counter, defaultdict
from functools import cached_property
from itertools import chain

from elasticboard.diagnosis import thresholds
from elasticboard.diagnosis.evidence import opaque, stacks
from elasticboard.diagnosis.evidence.completion import is_outdated, left_behind
from elasticboard.diagnosis.evidence.model import Capability, Coverage, RoundEvidence, derived
from elasticboard.diagnosis.evidence.operations import Operation, Wait, stream_of
from elasticboard.diagnosis.evidence.recorded_waits import recorded_waits
from elasticboard.diagnosis.evidence.unrecorded_waits import call_of, unrecorded_waits

# The shortcut for cycles gives up when a pass leaves a larger share of the ranks than this. While each pass
# removes a tenth, all passes together cost at most ten times the first; a long chain would be quadratic.
_MAX_SHARE_LEFT = 0.9


class WaitGraph:
    """Ranks point to the operations that they wait in, and operations to the ranks that they lack."""

    def __init__(self, evidence: RoundEvidence) -> None:
        self._evidence = evidence
        waits = recorded_waits(evidence) if evidence.has(Capability.QUEUES) else {}
        disputed = {
            stream_of(item.call)
            for wait in waits.values()
            for item in wait.operations
            if item.is_finished_elsewhere and item.call
        }
        self.left_behind = left_behind(evidence, disputed)
        for rank in self.left_behind:
            waits.pop(rank, None)  # it only seems to wait
        found = waits or unrecorded_waits(evidence)
        self.waits: dict[int, Wait] = {rank: found[rank] for rank in sorted(found)}
        self.is_recorded = bool(waits)
        self._operations: list[Operation] = []
        for rank, wait in self.waits.items():
            wait.main.arrived.append(rank)
            for operation in wait.operations:
                if not operation.waiters:
                    self._operations.append(operation)
                operation.waiters.append(rank)

    @cached_property
    def main_operations(self) -> list[Operation]:
        """The operations in which ranks are shown to wait."""
        return list(dict.fromkeys(wait.main for wait in self.waits.values()))

    @cached_property
    def operations(self) -> list[Operation]:
        """All that ranks wait in. Those that say most come first: main ones, collectives, crowded ones."""
        return sorted(
            self._operations, key=lambda item: (not item.arrived, not item.position, -len(item.waiters))
        )

    @cached_property
    def _lacking(self) -> dict[int, Operation]:
        """Each rank that is waited for, with the first operation that it has not issued."""
        lacking: dict[int, Operation] = {}
        for operation in self.operations:
            for rank in operation.missing:
                lacking.setdefault(rank, operation)
        return lacking

    @cached_property
    def roots(self) -> dict[int, Operation]:
        """The ranks that others wait for and that wait for nobody, each with an operation that lacks it."""
        lacking = self._lacking
        if self.left_behind:
            lacking = {rank: item for rank, item in lacking.items() if rank not in self.left_behind}
        idle = [rank for rank in lacking if rank not in self.waits]
        if self._evidence.final:
            early = [
                rank for rank in lacking if rank in self.waits and self._stopped_early(rank, lacking[rank])
            ]
            roots = [rank for rank in sorted(idle + early) if not self._is_outdated(rank)]
        else:
            roots = self._without_unseen_waiters(idle) or self._doubtful_waiters(list(lacking))
            if late := self._late_for_set_up(roots):
                return dict.fromkeys(late, lacking[roots[0]])
        return {rank: lacking[rank] for rank in sorted(roots)}

    @cached_property
    def unrecorded_ranks(self) -> list[int]:
        """The ranks that are waited for, of which there is no record, or only the start of one."""
        records, needed = self._evidence.records, set(self._lacking)
        needed.update(rank for rank in self.waits if records[rank].coverage is Coverage.CUT)
        return sorted(
            rank for rank in needed if rank not in records or records[rank].coverage is Coverage.CUT
        )

    def is_settled(self, ranks: set[int]) -> bool:
        """Whether those whom these ranks wait for have been seen twice, or have had the time to be.

        A rank whose evidence is a moment late could change who is at fault.
        """
        stalled = self._evidence.stalled
        awaited = {
            rank for operation in {self.waits[rank].main for rank in ranks} for rank in operation.awaited
        }
        if all(rank in stalled and stalled[rank].confirmed for rank in awaited):
            return True
        return max(stalled[rank].idle for rank in ranks) >= thresholds.EVIDENCE_DUE / 2

    def _is_outdated(self, rank: int) -> bool:
        record, stalled = self._evidence.records.get(rank), self._evidence.stalled
        lacking = (item for item in self.operations if item.call and rank in item.missing) if record else ()
        return any(
            is_outdated(record, item.call, stalled[item.waiters[0]])
            for item in lacking
            if record and item.call
        )

    def _stopped_early(self, rank: int, operation: Operation) -> bool:
        """Whether it has only sends and receives open, which most ranks with the same ones went past."""
        stalled = self._evidence.stalled
        queue = stalled[rank].queue
        if not operation.position or not queue or any(call.peer is None for call in queue):
            return False
        own = tuple(call.op for call in queue)
        alike, went_on = self._openings(len(queue))
        most_went_on = went_on[own] >= thresholds.PEERS_WENT_ON and 2 * went_on[own] > len(alike[own])
        return most_went_on and not alike[own].isdisjoint(operation.waiters)

    def _openings(self, length: int) -> tuple[dict[tuple[str, ...], set[int]], Counter[tuple[str, ...]]]:
        """Groups the ranks by the transfers that their queue begins with, and counts who has more queued."""
        key = "openings", length
        if key not in self._evidence.memo:
            alike: dict[tuple[str, ...], set[int]] = defaultdict(set)
            went_on: Counter[tuple[str, ...]] = Counter()
            for rank, record in self._evidence.stalled.items():
                opening = tuple(call.op for call in record.queue[:length] if call.peer is not None)
                alike[opening].add(rank)
                went_on[opening] += len(record.queue) > length
            self._evidence.memo[key] = alike, went_on
        return self._evidence.memo[key]

    def _without_unseen_waiters(self, ranks: list[int]) -> list[int]:
        """Leaves out the ranks that may be waiting for the others in a way that no recorder shows."""
        evidence = self._evidence
        records = [evidence.stalled[rank] for rank in ranks if rank in evidence.stalled]
        waiting = {item.rank for item in records if self.is_recorded and call_of(evidence, item)}
        records = [item for item in records if item.rank not in waiting]
        unreadable = {item.rank for item in records if opaque.may_wait_unseen(item)}
        # At equal progress, a rank that answers and has nothing in flight is known to be the one at fault.
        order = {item.rank: (opaque.progress_of(item), item.rank in unreadable) for item in records}
        least = min(order.values(), default=None)
        waiting.update(rank for rank in unreadable if order[rank] != least)
        return [rank for rank in ranks if rank not in waiting] or ranks

    def _late_for_set_up(self, roots: list[int]) -> list[int]:
        """Returns the ranks that wait in nothing at all, if these roots only set a communicator up."""
        evidence, stalled = self._evidence, self._evidence.stalled
        setting_up = (
            rank in stalled and stalled[rank].asynchronous and call_of(evidence, stalled[rank])
            for rank in roots
        )
        if not roots or not self.is_recorded or not all(setting_up):
            return []
        others = (record for rank, record in stalled.items() if rank not in self.waits)
        return [
            item.rank for item in others if not call_of(evidence, item) and not opaque.may_wait_unseen(item)
        ]

    def _doubtful_waiters(self, ranks: list[int]) -> list[int]:
        """Returns the ranks that have operations pending, and yet may be held up by something else."""

        def is_doubtful(rank: int) -> bool:
            record = self._evidence.stalled[rank]
            if record.asynchronous:
                return stacks.is_host_work(record.frames)
            needed_for_sure = any(self.waits[other].proven for other in self._lacking[rank].waiters)
            return needed_for_sure and not self.waits[rank].proven

        return list(filter(is_doubtful, ranks))

    @cached_property
    def deadlocked(self) -> set[int]:
        """The ranks that can never go on: each is blocked, and needs another of them."""
        roots, waits = self.roots, self.waits

        def is_blocked(rank: int) -> bool:
            wait = waits.get(rank)
            return wait is not None and wait.blocked and rank not in roots

        def is_held(rank: int) -> bool:
            wait = waits[rank]
            return (any if wait.needs_all else all)(map(blockers.__contains__, wait.operations))

        if self._is_free_of_cycles():
            return set()
        # Only ranks that are waited for can hold others up, and in a large job they may be few.
        doomed = set(filter(is_blocked, self._lacking))
        blockers: dict[Operation, int] = {}  # how many of the ranks that it lacks are doomed, where any is
        needed_by: dict[int, list[Operation]] = defaultdict(list)
        for operation in self._operations:
            for rank in operation.missing:
                if rank in doomed:
                    blockers[operation] = blockers.get(operation, 0) + 1
                    needed_by[rank].append(operation)
        to_check = list(doomed)
        while to_check and blockers:
            rank = to_check.pop()
            if rank not in doomed or is_held(rank):
                continue
            doomed.remove(rank)
            for operation in needed_by[rank]:
                blockers[operation] -= 1
                if not blockers[operation]:
                    del blockers[operation]
                    to_check += operation.waiters
        return {rank for rank in waits if is_blocked(rank) and is_held(rank)} if blockers else set()

    def _is_free_of_cycles(self) -> bool:
        """Whether peeling off the ranks that nobody waits for soon leaves none, as in most hangs.

        This is only a shortcut, and gives up with False once a pass peels off few.
        """
        lacks = {
            rank: [peer for item in wait.operations for peer in item.missing]
            for rank in self._lacking
            if (wait := self.waits.get(rank))
        }
        left = set(lacks)
        while left:
            before = len(left)
            left &= set(chain.from_iterable(map(lacks.__getitem__, left)))
            if len(left) > _MAX_SHARE_LEFT * before:
                return False
        return True

    def cycle(self, among: set[int]) -> list[tuple[int, Operation]]:
        """Returns some of these ranks that wait for one another in turn, each with its operation, or none.

        If no cycle consists of operations that are not issued, one through the order of queues will do.
        """
        return self.cycle_of_missing(among) or self._search(among, through_queues=True)

    def cycle_of_missing(self, among: set[int]) -> list[tuple[int, Operation]]:
        """Returns a cycle in which each rank waits in an operation that the next has not issued, or none."""
        return self._search(among, through_queues=False)

    def _search(self, among: set[int], through_queues: bool) -> list[tuple[int, Operation]]:
        def successors(node: int | Operation) -> list[int] | list[Operation]:
            if isinstance(node, Operation):
                return [rank for rank in (node.awaited if through_queues else node.missing) if rank in among]
            wait = self.waits[node]
            return [wait.main] if through_queues else wait.operations[::-1]

        cleared: set[int | Operation] = set()
        for start in sorted(among):
            path: dict[int | Operation, list[int] | list[Operation]] = {}  # each with what is left to try
            if start not in cleared:
                path[start] = successors(start)
            while path:
                untried = path[next(reversed(path))]
                if not untried:
                    cleared.add(path.popitem()[0])
                    continue
                node = untried.pop()
                if node in path:
                    return _pairs(list(path)[list(path).index(node) :])
                if node not in cleared:
                    path[node] = successors(node)
        return []


def _pairs(loop: list[int | Operation]) -> list[tuple[int, Operation]]:
    """Pairs each rank of a closed walk with the operation that follows it."""
    steps = zip(loop, [*loop[1:], loop[0]], strict=True)
    return [(rank, item) for rank, item in steps if isinstance(rank, int) and isinstance(item, Operation)]


@derived
def wait_graph(evidence: RoundEvidence) -> WaitGraph:
    return WaitGraph(evidence)
