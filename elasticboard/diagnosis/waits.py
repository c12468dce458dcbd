"""Who waits for whom."""

import re
from collections import defaultdict
from functools import cached_property
from operator import attrgetter

from msgspec import Struct

from elasticboard.diagnosis.phrases import operation
from elasticboard.diagnosis.scene import Scene
from elasticboard.events import Collective, Frame, Snapshot

_BLOCKING_FILE = re.compile(r"/torch/(distributed/|nn/parallel/|_ops\.py|futures/)")
_BLOCKING_CALLS = ("_engine_run_backward", "synchronize")
_RECORDED = ("dump", "cut-dump", "text")
_missing = attrgetter("missing")
_WAIT = re.compile(r"\bwait(_all|_tensor)?\(")
_GPU_SYNC = re.compile(r"\.(item|cpu|tolist|numpy|synchronize)\(")


class Point(Struct, eq=False, gc=False):
    """One operation that ranks meet in."""

    op: str
    group: str
    position: int
    missing: list[int]  # have not issued it, or are not known to have
    held_up: list[int] = []  # have issued it behind an older GPU operation
    arrived: list[int] = []  # are waiting in it

    @property
    def awaits(self) -> list[int]:
        return self.missing + self.held_up


class Wait(Struct, frozen=True, gc=False):
    points: list[Point]
    needs_all: bool  # otherwise it waits in one of them, and which is not known
    blocked: bool  # its thread is known to sit in the wait, unchanged over two snapshots
    where: Frame | None

    @property
    def point(self) -> Point:
        if len(self.points) == 1:
            return self.points[0]
        return next((point for point in self.points if point.awaits), self.points[0])


def in_blocking_call(snapshot: Snapshot) -> bool:
    """Pending is not blocked: Join, comm hooks and async saves all leave operations pending."""
    if not snapshot.frames or snapshot.via != "probe":
        return False
    top = snapshot.frames[0]
    if _BLOCKING_FILE.search(top.file):
        return "/torch/distributed/checkpoint/" not in top.file
    on_gpu = any(call.pending and call.backend == "nccl" for call in snapshot.collectives)
    return top.function in _BLOCKING_CALLS or bool(
        _WAIT.search(top.source) or (on_gpu and _GPU_SYNC.search(top.source))
    )


def in_distributed(snapshot: Snapshot) -> bool:
    """Narrower, for when nothing is pending: a backward pass may simply be long."""
    return bool(snapshot.frames) and "/torch/distributed/" in snapshot.frames[0].file and snapshot.cpu < 0.5


class Waits:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._points: dict[tuple[object, ...], Point] = {}
        self._pending: dict[int, list[Collective]] = {}  # by the identity of a tuple that ranks may share
        self.of: dict[int, Wait] = {}
        for rank, snapshot in sorted(scene.stuck.items()) if scene.one_world else ():
            if wait := self._find(snapshot):
                self.of[rank] = wait
                wait.point.arrived.append(rank)

    def _evidence(self, rank: int) -> Snapshot | None:
        """What a rank has issued. An older snapshot would miss what came after it."""
        scene = self._scene
        return scene.stuck.get(rank) or (scene.round.snapshots.get(rank) if scene.has_left(rank) else None)

    def _pending_of(self, snapshot: Snapshot) -> list[Collective]:
        if (pending := self._pending.get(id(snapshot.collectives))) is None:
            pending = self._pending[id(snapshot.collectives)] = [c for c in snapshot.collectives if c.pending]
        return pending

    def _find(self, snapshot: Snapshot) -> Wait | None:
        confirmed, blocking = snapshot.repeats > 0, in_blocking_call(snapshot)
        if point := self._forming(snapshot):
            return Wait([point], True, confirmed, snapshot.where)
        pending = self._pending_of(snapshot)
        if snapshot.via in _RECORDED:
            return self._recorded(snapshot, pending[0]) if pending else None
        if pending and pending[0].backend == "nccl":  # the CPU runs ahead: the GPU is at the oldest
            point = (
                self._nccl_transfer(snapshot, pending[0])
                if pending[0].peer is not None
                else self._collective(snapshot, pending[0])
            )
            return Wait([point], True, confirmed and blocking, pending[0].where or snapshot.where)
        if not blocking:
            return None
        if awaited := [call for call in pending if call.awaited]:
            return Wait(
                [self._collective(snapshot, call) for call in awaited], True, confirmed, snapshot.where
            )
        if (last := snapshot.transfer) and snapshot.frames[0].function == last.op:
            return Wait(
                [self._transfer(snapshot, last.op, last.group, last.peer)], True, confirmed, snapshot.where
            )
        points = [self._collective(snapshot, call) for call in pending]
        for posted in snapshot.transfers:
            for op, count in (("send", posted.sent), ("recv", posted.received)):
                if (
                    count
                    and posted.peer >= 0
                    and (point := self._transfer(snapshot, op, posted.group, posted.peer)).missing
                ):
                    points.append(point)
        # `event.wait()` reads the same as `work.wait()`, but has Python frames above it.
        return Wait(points, False, confirmed, snapshot.where) if points else None

    def _recorded(self, snapshot: Snapshot, call: Collective) -> Wait:
        """With no stack and no count of transfers, the queues are all that there is to go by."""
        if call.peer is None:
            return Wait([self._collective(snapshot, call)], True, True, call.where)
        point = self._transfer(snapshot, call.op, call.group, call.peer)
        seen = self._evidence(call.peer)
        queue = [other for other in seen.collectives if other.pending] if seen else []
        answers = [(other.group, other.peer, other.op != call.op) for other in queue]
        if (answer := (call.group, snapshot.rank, True)) not in answers:
            point.missing += [call.peer] * (call.peer >= 0)
        elif answers[0] != answer:
            point.held_up.append(call.peer)
        return Wait([point], True, False, call.where)  # a transfer need not hold its rank up

    def _forming(self, snapshot: Snapshot) -> Point | None:
        init, call = snapshot.init, snapshot.group_calls[-1] if snapshot.group_calls else None
        forming = (init and not init.done) or (call and not call.done)
        if not forming or not any(frame.file.endswith("/distributed_c10d.py") for frame in snapshot.frames):
            return None
        key: tuple[object, ...]
        if init and not init.done:
            key = ("init",)
            if key not in self._points:
                everyone = range(self._scene.world_size)
                absent = [rank for rank in everyone if not self._has_called_init(rank, snapshot)]
                self._points[key] = Point("init_process_group", "0", 0, absent)
        elif call and not call.done:
            key = ("group", call.name, call.members)
            if key not in self._points:
                absent = [
                    rank for rank in self._scene.unpack(call.members) if not self._has_made(rank, call.name)
                ]
                self._points[key] = Point("new_group", call.name, 0, absent)
        else:
            return None
        return self._points[key]

    def _has_called_init(self, rank: int, waiter: Snapshot) -> bool:
        """A script may call it again after destroy_process_group, and then the first call does not count."""
        seen = self._evidence(rank)
        return bool(
            seen and seen.init and (not seen.init.done or seen.group_call_count >= waiter.group_call_count)
        )

    def _has_made(self, rank: int, name: str) -> bool:
        seen = self._evidence(rank)
        return bool(seen and any(call.name == name for call in seen.group_calls))

    def _collective(self, snapshot: Snapshot, call: Collective) -> Point:
        members = snapshot.groups.get(call.group, "")
        key = (call.backend, call.group, members, call.position)
        if key not in self._points:
            point = self._points[key] = Point(operation(call), call.group, call.position, [])
            for rank in self._scene.unpack(members):
                seen = self._evidence(rank)
                if not seen or seen.positions.get(f"{call.backend}:{call.group}", 0) < call.position:
                    point.missing.append(rank)
                elif call.backend == "nccl" and _queued_behind(seen, call):
                    point.held_up.append(rank)
        return self._points[key]

    @cached_property
    def _posted(self) -> dict[tuple[int, str, int], tuple[int, int]]:
        snapshots = filter(None, map(self._evidence, self._scene.round.snapshots))
        return {
            (seen.rank, item.group, self._scene.launcher_rank(item.peer)): (item.sent, item.received)
            for seen in snapshots
            for item in seen.transfers
        }

    def _transfer(self, snapshot: Snapshot, op: str, group: str, named_peer: int) -> Point:
        rank, peer = snapshot.rank, self._scene.launcher_rank(named_peer)
        if peer < 0:
            return Point("recv from any rank", group, 0, [])
        sent, received = self._posted.get((rank, group, peer), (0, 0))
        its_sent, its_received = self._posted.get((peer, group, rank), (0, 0))
        if op == "send":  # a receive from any source may have taken it
            unmatched = sent > its_received + self._posted.get((peer, group, -1), (0, 0))[1]
        else:
            unmatched = received > its_sent
        return Point(f"{op} {'to' if op == 'send' else 'from'} rank {peer}", group, 0, [peer] * unmatched)

    def _nccl_transfer(self, snapshot: Snapshot, call: Collective) -> Point:
        """The counts say what the peer's CPU has posted; its GPU may not be there yet."""
        assert call.peer is not None
        point, peer = (
            self._transfer(snapshot, call.op, call.group, call.peer),
            self._scene.launcher_rank(call.peer),
        )
        if not point.missing and peer >= 0:
            seen = self._evidence(peer)
            oldest = next(iter(self._pending_of(seen)), None) if seen else None
            if not oldest:
                point.missing.append(peer)
            elif (oldest.group, oldest.peer is None) != (call.group, False):
                point.held_up.append(peer)
        return point

    @cached_property
    def points(self) -> list[Point]:
        return list(dict.fromkeys(wait.point for wait in self.of.values()))

    @cached_property
    def roots(self) -> list[int]:
        """The ranks that others wait for and that wait for nobody themselves."""
        return sorted({rank for point in self.points for rank in point.awaits if rank not in self.of})

    @cached_property
    def deadlocked(self) -> set[int]:
        """The ranks that can never go on: each is blocked, and needs another of them."""
        doomed = {rank for rank, wait in self.of.items() if wait.blocked and any(map(_missing, wait.points))}
        waiters: dict[Point, list[int]] = defaultdict(list)
        needed_by: dict[int, list[Point]] = defaultdict(list)
        for rank in doomed:
            for point in self.of[rank].points:
                waiters[point].append(rank)
        blockers = dict.fromkeys(waiters, 0)
        for point in waiters:
            for rank in doomed.intersection(point.missing):
                blockers[point] += 1
                needed_by[rank].append(point)
        doubtful = list(doomed)
        while doubtful:
            wait = self.of[rank := doubtful.pop()]
            if rank in doomed and not (any if wait.needs_all else all)(
                blockers[point] for point in wait.points
            ):
                doomed.remove(rank)
                for point in needed_by[rank]:
                    blockers[point] -= 1
                    doubtful += () if blockers[point] else waiters[point]
        return doomed

    def cycle(self, among: set[int]) -> list[int]:
        """Some ranks of these that wait for one another in turn, or none."""
        cleared: set[int | Point] = set()
        for start in sorted(among):
            path: dict[int | Point, list[int] | list[Point]] = {}
            step: int | Point | None = start
            while step is not None or path:
                if step in path:
                    walked = list(path)
                    return [item for item in walked[walked.index(step) :] if isinstance(item, int)]
                if step is not None and step not in cleared:
                    path[step] = (
                        list(self.of[step].points)
                        if isinstance(step, int)
                        else [r for r in step.awaits if r in among]
                    )
                if path and not (onward := path[next(reversed(path))]):
                    cleared.add(path.popitem()[0])
                    step = None
                else:
                    step = onward.pop() if path else None
        return []


def _queued_behind(snapshot: Snapshot, call: Collective) -> bool:
    pending = [(other.group, other.position) for other in snapshot.collectives if other.pending]
    return (call.group, call.position) in pending[1:]
