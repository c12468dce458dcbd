"""Turns Flight Recorder dumps into the events of one round, with one snapshot for each rank."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from elasticboard import events as ev
from elasticboard.events.backends import is_asynchronous
from elasticboard.events.imports import UNKNOWN_NODE
from elasticboard.events.text import format_ranks, pack_ranks
from elasticboard.importers.dumps import trace
from elasticboard.importers.dumps.digest import Digest, digest
from elasticboard.importers.dumps.numbering import by_rank
from elasticboard.importers.dumps.positions import positions
from elasticboard.importers.files import File, Progress
from elasticboard.importers.limits import Unreadable
from elasticboard.importers.stream import Stream

NCCL_TIMEOUT = 600.0  # seconds; torch's default, for dumps that do not record their own


def _members(dumps: Mapping[int, Digest]) -> tuple[dict[str, Sequence[int]], int, bool]:
    """Returns each group's members, the world size, and whether the dumps state it."""
    stated = {name: ranks for dump in dumps.values() for name, ranks in dump.groups.items() if ranks}
    world = 1 + max(*dumps, 0, *map(max, stated.values()))
    seen: dict[str, list[int]] = defaultdict(list)  # gloo does not record members
    for rank, dump in dumps.items():
        for name in set(dump.names.values()):
            seen[name].append(rank)
    return {**seen, "0": range(world), **stated}, world, "0" in stated


def _events(dumps: Mapping[int, Digest], notes: list[str]) -> list[ev.Event]:
    members, world, sized = _members(dumps)
    packed = functools.cache(lambda name: pack_ranks(members.get(name, ())))
    reached, stream = positions(dumps), Stream()
    time = max(dump.latest for dump in dumps.values()) or max(dump.file.modified for dump in dumps.values())
    stream.add(ev.RoundStarted(0, 1, world, tuple(dumps)), UNKNOWN_NODE, 1, time)
    for rank, dump in dumps.items():
        stream.add(ev.WorkerStarted(rank, rank, 0), UNKNOWN_NODE, 1, time)
        if not dump.whole and not any(call.pending for call in dump.calls):
            continue  # what is lost may have been unfinished
        snapshot = ev.Snapshot(
            rank,
            "stall",
            "dump" if dump.whole else "cut-dump",
            idle=dump.timeout or NCCL_TIMEOUT,
            repeats=1,  # a dump is taken to be the rank's last state
            stacks=(ev.Stack(dump.frames),) if dump.frames else (),
            collectives=dump.calls,
            call_paths=dump.call_paths,
            transfers=dump.transfers,
            asynchronous=any(is_asynchronous(call.backend) for call in dump.calls),
            gpu_timed=dump.gpu_timed,
            positions=reached[rank],
            groups={call.group: packed(call.group) for call in dump.calls},
        )
        stream.add(snapshot, UNKNOWN_NODE, 1, time, dump.file.name)
    if absent := set(range(world)) - dumps.keys():
        notes.insert(0, f"There is no dump of {format_ranks(absent)}.")
    return stream.finished(ev.FilesRead("dumps", len(dumps), sized, tuple(notes)))


def read(files: Sequence[File], notes: list[str], progress: Progress | None) -> list[ev.Event]:
    """Returns the events of one round, or nothing if none of the files is a usable dump."""
    dumps, done, total = [], 0, sum(file.size for file in files)
    for file in files:
        try:
            dumps.append(digest(file, trace.load(file)))
            if not dumps[-1].whole:
                notes.append(f"{file.name} is cut short; it is read as far as it goes.")
        except Unreadable as error:
            notes.append(f"{file.name} {error}")
        if progress:
            progress(done := done + file.size, total)
    if not dumps:
        return []
    if not any(dump.calls or dump.status for dump in dumps):
        cut = not any(dump.whole for dump in dumps)
        cause = (
            "they are cut short"
            if cut
            else "set TORCH_FR_BUFFER_SIZE=2000 (TORCH_NCCL_TRACE_BUFFER_SIZE before torch 2.8)"
        )
        notes.insert(0, f"The dumps record no operation: {cause}.")
        return []
    return _events(by_rank(dumps, notes), notes)
