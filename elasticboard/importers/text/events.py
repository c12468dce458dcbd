"""One round of the logs as events."""

import signal
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from elasticboard import events as ev
from elasticboard.events.imports import UNNAMED
from elasticboard.events.text import pack_ranks
from elasticboard.importers.limits import MAX_WORLD
from elasticboard.importers.text.attempts import Attempt, Exit, Spot, Watch
from elasticboard.importers.text.rounds import SIGTERM, Part

Cited = tuple[ev.Event, str, Spot | None]  # with its node, and where it was read unless it is inferred
_SIGNALS = {-number: number.name for number in signal.Signals}


def _exited(rank: int, item: Exit, attempt: Attempt) -> ev.WorkerExited:
    sent = attempt.stopped.get(item.pid)
    forced = bool(sent and sent.what == "forcefully")
    stopped = not item.first and (item.code == SIGTERM or forced)
    if rank in attempt.interrupted and not item.first:
        return ev.WorkerExited(rank, item.pid, None, "SIGTERM", True)
    if item.code < 0:
        return ev.WorkerExited(
            rank, item.pid, None, _SIGNALS.get(item.code, f"signal {-item.code}"), stopped, first=item.first
        )
    return ev.WorkerExited(rank, item.pid, item.code, first=item.first)


def _groups(watches: Mapping[int, Watch]) -> dict[int, str]:
    """Positions compare only within one group. An empty name says that the group is not known."""
    divided = any(
        watch.in_subgroup or watch.group not in (None, "0") for watch in watches.values() if watch.op
    )
    return {rank: watch.group or ("" if divided else "0") for rank, watch in watches.items()}


def _members(watches: Mapping[int, Watch], world: int) -> dict[str, str]:
    """Where a subgroup numbers its ranks as the world does, it has at least every rank up to the highest."""
    shifted = {watch.group for watch in watches.values() if watch.in_subgroup}
    highest = {watch.group: rank for rank, watch in sorted(watches.items()) if watch.group}
    known = {group: rank + 1 for group, rank in highest.items() if group not in shifted} | {"0": world}
    return {group: pack_ranks(range(size)) for group, size in known.items()}


def _snapshot(rank: int, watch: Watch, group: str, members: str) -> ev.Snapshot:
    position, op = watch.position, watch.op
    if not op and watch.enqueued != watch.completed:
        position, op = (watch.completed or 0) + 1, UNNAMED
    transfer = op in ("send", "recv", "coalesced")  # these may be counted apart from the collectives
    call = ev.Collective(
        "nccl",
        "" if transfer else group,
        position,
        op,
        () if watch.elements is None else ((watch.elements,),),
        pending=True,
        where=ev.user_frame(watch.frames),
    )
    return ev.Snapshot(
        rank,
        "stall",
        "text",
        idle=watch.waited,
        repeats=1,
        stacks=(ev.Stack(tuple(watch.frames)),) if watch.frames else (),
        collectives=(call,) if op else (),
        positions={f"nccl:{group}": max(position, watch.enqueued or 0)} if group and not transfer else {},
        groups={group: members} if group else {},
    )


def _nodes(parts: Sequence[Part]) -> dict[int, str]:
    """The ranks whose output the logs hold."""
    nodes: dict[int, str] = {}
    for part in parts:
        attempt, name = part.attempt, part.name
        spoke = [*attempt.watches, *(item.rank for item in attempt.raised.values() if item.rank is not None)]
        nodes |= dict.fromkeys(
            [*spoke, *(rank for seat in attempt.seats.values() for rank in seat.ranks)], name
        )
    for part in parts:
        name = part.name
        for rank, item in part.exits.items():  # an agent's ranks follow one another
            nodes |= dict.fromkeys(range(max(0, rank - item.local_rank), rank + 1), item.host or name)
    return dict(sorted(nodes.items()))


def _ending(part: Part) -> Iterator[Cited]:
    attempt, failed = part.attempt, bool(part.attempt.noticed or part.exits)
    spent = max((seat.restarts for seat in attempt.seats.values()), default=0)
    if told := attempt.ending.get("restart"):
        reason: ev.Reason = "worker_failed" if told.what else "node_joined"
        yield (
            ev.RoundEnded(reason, "restart", told.what, bool(told.what), spent + bool(told.what)),
            part.name,
            told.spot,
        )
    elif failed and (told := attempt.ending.get("fail")):
        yield ev.RoundEnded("worker_failed", "fail", restarts=spent), part.name, told.spot
    elif told := attempt.ending.get("succeed"):
        yield ev.RoundEnded("finished", "succeed", restarts=spent), part.name, told.spot
    elif attempt.noticed and attempt is not part.writer.now:
        yield ev.RoundEnded("worker_failed", "restart", restarts=spent), part.name, None


def _said(part: Part, nodes: Mapping[int, str]) -> Iterator[Cited]:
    attempt, name = part.attempt, part.name
    for raised in attempt.raised.values():
        if raised.rank is not None and raised.uncaught:
            yield ev.WorkerRaised(raised.rank, raised.error), nodes[raised.rank], raised.spot
        else:
            who = (
                f"rank {raised.rank}"
                if raised.rank is not None
                else ""
                if raised.local_rank is None
                else f"local rank {raised.local_rank}"
            )
            yield ev.ErrorPrinted(raised.error, who, raised.uncaught), name, raised.spot
    yield from ((stall.report, name, stall.spot) for stall in attempt.stalls.values() if stall.report.missing)
    for item in part.unranked[:1]:
        how = _exited(0, item, attempt).how
        yield ev.Remark("worker_failed", f"Local rank {item.local_rank} of {name} {how}"), name, item.spot
    for item in list(attempt.tasks.values())[:1] if not part.exits else ():
        how = _exited(0, item, attempt).how
        yield ev.Remark("worker_failed", f"Slurm's task {item.rank} on {item.host} {how}"), name, item.spot
    yield from ((ev.Remark(topic, told.what), name, told.spot) for topic, told in attempt.remarks.items())


def round_events(parts: Sequence[Part]) -> Iterator[Cited]:
    """A rank's snapshot comes after its exception, so that the exception does not void it."""
    nodes = _nodes(parts)
    awaited = (
        rank for part in parts for stall in part.attempt.stalls.values() for rank in stall.report.missing
    )
    world = min(
        MAX_WORLD, max(1 + max((*nodes, *awaited), default=-1), *(part.attempt.world_size for part in parts))
    )
    held: dict[str, list[int]] = defaultdict(list)
    for rank, node in nodes.items():
        held[node].append(rank)
    seats = {seat.ranks[0]: seat for part in parts for seat in part.attempt.seats.values()}
    for index, (node, ranks) in enumerate((held or {parts[0].name: []}).items()):
        if seat := seats.get(ranks[0] if ranks else -1):
            yield (
                ev.RoundStarted(
                    seat.group_rank, seat.nodes, world, tuple(ranks), 0, seat.restarts, seat.master
                ),
                node,
                seat.spot,
            )
        else:
            yield ev.RoundStarted(index, max(1, len(held)), world, tuple(ranks)), node, None
        yield from ((ev.WorkerStarted(rank, rank - ranks[0], 0), node, None) for rank in ranks)
    for part in parts:
        yield from _said(part, nodes)
    watches = {rank: watch for part in parts for rank, watch in part.attempt.watches.items()}
    groups, members = _groups(watches), _members(watches, world)
    for rank, watch in sorted(watches.items()):
        yield _snapshot(rank, watch, groups[rank], members.get(groups[rank], "")), nodes[rank], watch.spot
    for raised in (item for part in parts for item in part.attempt.raised.values()):
        if raised.rank is not None and raised.rank not in watches and raised.uncaught and raised.error.frames:
            stack = ev.Snapshot(raised.rank, "crash", "text", stacks=(ev.Stack(raised.error.frames),))
            yield stack, nodes[raised.rank], raised.spot
    for part in parts:
        yield from (
            (_exited(rank, item, part.attempt), nodes[rank], item.spot) for rank, item in part.exits.items()
        )
        spoke = {*watches, *(item.rank for item in part.attempt.raised.values())}
        yield from (
            (ev.WorkerExited(rank, 0, 0), nodes[rank], None) for rank in part.finished if rank not in spoke
        )
        yield from _ending(part)


def outcome(parts: Sequence[Part]) -> ev.Outcome | None:
    """Of the job, as far as its last round tells."""
    attempts = [part.attempt for part in parts]
    topics = {topic for attempt in attempts for topic in attempt.remarks}
    if any("fail" in attempt.ending or attempt.tasks for attempt in attempts):
        return "failed"
    if "signalled" in topics:
        return "stopped"
    if any("restart" in attempt.ending for attempt in attempts):
        return None
    if (
        "worker_failed" in topics
        or any(item.uncaught for attempt in attempts for item in attempt.raised.values())
        or any(attempt.noticed for attempt in attempts)
    ):
        return "failed"
    agents = [part.attempt for part in parts if part.writer.is_agent]
    done = agents and all("succeed" in attempt.ending for attempt in agents) and "exit_barrier" not in topics
    return "succeeded" if done else None
