"""The little of a dump that a verdict needs, so that thousands of them fit in memory."""

import contextlib
import re
from dataclasses import dataclass

import msgspec

from elasticboard.events import Collective, Frame, user_frame
from elasticboard.importers.dumps.trace import Count, Entry, Name, Status, Trace
from elasticboard.importers.files import File
from elasticboard.importers.frames import MAX_FRAMES, frame

RECENT = 16  # finished operations that are kept
OLDEST = 64  # unfinished ones; beyond these, the first of each group and peer
MOST = 512
_TRANSFER = re.compile(r"(send|recv)(?: \d+ ?(?:->|<-) ?(\d{1,9}))?")  # with ranks within the group


class _Place(msgspec.Struct):
    filename: str = ""
    line: Count = 0
    name: str = ""


@dataclass(frozen=True)
class Digest:
    file: File
    whole: bool
    calls: tuple[Collective, ...]
    frames: tuple[Frame, ...]  # of the oldest unfinished operation, else of the latest
    positions: dict[str, int]  # by "backend:group", where an entry tells
    groups: dict[str, tuple[int, ...]]
    status: dict[int, Status]
    names: dict[int, str]  # of the groups, by the process's own number, where an entry tells
    exchanging: frozenset[str]  # the groups with sends and receives
    latest: float  # seconds since the epoch; 0 without entries
    timeout: float


def _split(entry: Entry) -> tuple[str, str]:
    backend, _, op = entry.profiling_name.rpartition(":")
    return backend or "nccl", op


def _is_transfer(entry: Entry) -> bool:
    return entry.is_p2p or _split(entry)[1].startswith(("send", "recv"))


def _unfinished(trace: Trace) -> list[bool]:
    """The parts of a batch are never marked as finished, so it is worked out from what follows them."""
    # gloo's state never changes. NCCL may retire an operation that has failed.
    stateful = {_split(entry)[0] for entry in trace.entries if entry.state == "completed"}
    completed = {number: status.last_completed_collective for number, status in trace.status.items()}
    flags, passed, closed, untracked = [], set(), {}, set()
    for entry in reversed(trace.entries):
        (backend, op), transfer = _split(entry), _is_transfer(entry)
        key = backend, entry.group
        done = entry.state == "completed" or (entry.retired and backend not in stateful)
        if op == "coalesced":
            closed[key] = entry.p2p_seq_id, done
        elif transfer and not done:
            if entry.p2p_seq_id == completed.get(entry.pg_id):  # finished, says the group, yet not marked
                untracked.add(key)
            done = key in untracked or closed.get(key) == (entry.p2p_seq_id, True)
        if not transfer and backend != "gloo":  # a group's collectives run on one stream, in order
            done = done or key in passed
            passed.update([key] * done)
        flags.append(not done)
    return flags[::-1]


def _some(value: object, most: int) -> list[object]:
    return value[:most] if isinstance(value, list) else []


def _frames(entry: Entry) -> tuple[Frame, ...]:
    with contextlib.suppress(msgspec.ValidationError):
        places = msgspec.convert(_some(entry.frames, MAX_FRAMES), list[_Place], strict=False)
        return tuple(frame(place.filename, place.line, place.name) for place in places)
    return ()


def _call(entry: Entry, pending: bool, groups: dict[str, tuple[int, ...]]) -> Collective:
    (backend, op), frames, peer = _split(entry), _frames(entry), None
    if named := _TRANSFER.match(op):
        members, index = groups.get(entry.group, ()), int(named[2] or -1)
        op, peer = named[1], members[index] if 0 <= index < len(members) else -1
        peer = index if entry.group == "0" and not members else peer
    sizes: tuple[tuple[int, ...], ...] = ()
    dtypes: tuple[str, ...] = ()
    with contextlib.suppress(msgspec.ValidationError):
        shapes = [_some(shape, 16) for shape in _some(entry.input_sizes, 8)]
        sizes = msgspec.convert(shapes, tuple[tuple[Count, ...], ...], strict=False)
        dtypes = msgspec.convert(_some(entry.input_dtypes, 8), tuple[Name, ...])
    position = 0 if _is_transfer(entry) else entry.position
    return Collective(
        backend, entry.group, position, op, sizes, dtypes, pending, where=user_frame(frames), peer=peer
    )


def _shown(trace: Trace) -> list[tuple[Entry, bool]]:
    """A batch of collectives counts by its last entry; one of transfers by its parts, which name peers."""
    last = {
        index if _is_transfer(entry) else (_split(entry)[0], entry.group, entry.position): index
        for index, entry in enumerate(trace.entries)
        if not (entry.is_p2p and entry.profiling_name.endswith("coalesced"))
    }
    flags, listed = _unfinished(trace), sorted(last.values())
    pending = [index for index in listed if flags[index]]
    firsts = {}
    for index in reversed(pending):
        entry = trace.entries[index]
        firsts[entry.group, entry.profiling_name if _is_transfer(entry) else _split(entry)[0]] = index
    kept = sorted({*pending[:OLDEST], *firsts.values()})[:MOST]
    kept += [index for index in listed if not flags[index]][-RECENT:]
    return [(trace.entries[index], flags[index]) for index in sorted(kept)]


def digest(file: File, trace: Trace) -> Digest:
    shown, entries = _shown(trace), trace.entries
    current = next((entry for entry, pending in shown if pending), shown[-1][0] if shown else None)
    return Digest(
        file=file,
        whole=trace.whole,
        calls=tuple(_call(entry, pending, trace.groups) for entry, pending in shown),
        frames=_frames(current) if current else (),
        positions={
            f"{_split(item)[0]}:{item.group}": item.position for item in entries if not _is_transfer(item)
        },
        groups=trace.groups,
        status=trace.status,
        names={entry.pg_id: entry.group for entry in entries},
        exchanging=frozenset(entry.group for entry in entries if _is_transfer(entry)),
        latest=max((entry.time_created_ns for entry in entries), default=0) / 1e9,
        timeout=current.timeout_ms / 1000 if current else 0.0,
    )
