"""Turns a Flight Recorder's entries into `Collective`s, for a live rank and for a dump alike.

An entry is not always an operation. NCCL records each part of a batch and then one entry that closes it.
Only that closing entry ever changes its state, and it looks like a collective even if the parts are sends.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import replace

from elasticboard.events.backends import is_asynchronous
from elasticboard.events.evidence import MAX_PRECEDENT, Collective, Transfers
from elasticboard.events.stacks import Frame, user_frame

RECENT = 16  # finished operations that are kept
OLDEST = 64  # pending operations that are kept; beyond these, the first of each group and peer
MAX_PENDING = 512  # in all, however many groups and peers there are
HISTORY = 4_096  # of a group's latest collectives, in which a precedent is looked for
OTHER_THREAD = "another thread"  # for one whose name is not known

_TRANSFER = re.compile(r"(send|recv)(?: \d+ ?(?:->|<-) ?(\d{1,9}))?")  # with ranks within the group
_TORCH = re.compile(r"(site|dist)-packages/torch/|^(?!.*(site|dist)-packages/)(.*/)?torch/")
# A collective on tensors of unequal sizes is a batch with one part for each rank.
_UNEVEN = {
    "_broadcast_oop": "all_gather_coalesced",
    "ALLGATHER_coalesced": "all_gather_coalesced",
    "_reduce_oop": "reduce_scatter_coalesced",
    "REDUCE_SCATTER_coalesced": "reduce_scatter_coalesced",
}

Stream = tuple[str, str]  # backend and group


class Entry(Struct, frozen=True, gc=False):
    """What is read of every entry."""

    backend: str
    op: str  # as recorded, such as `send 0->1`
    group: str
    position: int  # for a send or receive, that of the group's latest collective
    batch: int  # the number of the group's latest send or receive
    p2p: bool
    state: str
    retired: bool
    captured: bool = False  # recorded while a CUDA graph was captured, so it never ran as such


@dataclass(frozen=True)
class Details:
    """What is read only of the entries that are kept."""

    sizes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str, ...]
    frames: tuple[Frame, ...]  # innermost first
    timeout: float
    by_autograd: bool
    thread: str  # as in `Collective`, like the next three
    step: int | None = None
    awaited: bool = False
    root: int | None = None


@dataclass(frozen=True)
class Recording:
    """One rank's entries. The functions take an entry's index."""

    entries: Sequence[Entry]  # oldest first
    details: Callable[[int], Details]
    signature: Callable[[int], Hashable]  # equal for entries with the same call path and dtypes
    groups: Mapping[str, Sequence[int]]  # name -> global ranks
    completed: Mapping[Stream, int]  # the recorder's `last_completed_collective`
    from_start: bool  # no entry has been dropped


@dataclass(frozen=True)
class Reading:
    """What the entries say. The first four fields are those of `Snapshot`."""

    collectives: tuple[Collective, ...]
    call_paths: tuple[tuple[Frame, ...], ...]
    positions: dict[str, int]
    transfers: tuple[Transfers, ...]  # empty unless the entries are complete
    exchanging: frozenset[str]  # the groups with sends or receives
    current: Details | None  # of the oldest pending operation, else of the latest


class _Operation(Struct, gc=False):
    index: int  # of the entry that describes it
    entry: Entry
    op: str
    is_transfer: bool
    closer: Entry | None = None  # of its batch
    pending: bool = True

    @property
    def stream(self) -> Stream:
        return self.entry.backend, self.entry.group

    @property
    def status(self) -> Entry:
        """The entry whose state tells how far the operation has come."""
        return self.closer or self.entry


def split_name(profiling_name: str) -> tuple[str, str]:
    """Returns the backend and the operation. Early versions of torch, with only NCCL, name no backend."""
    backend, _, op = profiling_name.rpartition(":")
    return backend or "nccl", op


def is_autograd(thread_name: str) -> bool:
    """Whether this is a thread on which autograd runs the backward pass of an accelerator."""
    return thread_name.startswith("pt_autograd")


def in_torch(frame: Frame) -> bool:
    """Whether a frame is in torch itself, and neither the user's nor another library's."""
    return not frame.user and bool(_TORCH.search(frame.file))


def started_by_threading(frames: Sequence[Frame]) -> bool:
    """Whether this is the stack of a `threading.Thread`, and so not of the main thread."""
    return bool(frames) and frames[-1].function == "_bootstrap" and frames[-1].file.endswith("threading.py")


def names_in_order(
    numbers: Collection[int], names: Collection[str], seen: Mapping[int, str]
) -> dict[int, str]:
    """Pairs the recorder's numbers for its groups with their names, since both count calls of new_group.

    Returns nothing where they do not pair up, or where that contradicts the pairs `seen` in entries.
    """
    named = [name for name in names if name]
    if len(named) != len(numbers) or not all(name.isdecimal() for name in named):
        return {}
    paired = dict(zip(sorted(numbers), sorted(named, key=int), strict=True))
    return paired if seen.items() <= paired.items() else {}


def global_rank(groups: Mapping[str, Sequence[int]], group: str, peer: int) -> int:
    """Returns the global rank of a group's member, or -1."""
    members = groups.get(group, ())
    if group == "0" and not members:
        return peer
    return members[peer] if 0 <= peer < len(members) else -1


def _closes_transfers(entry: Entry, previous: _Operation | None) -> bool:
    """Whether an entry closes a batch of sends and receives. `previous` is its group's latest operation."""
    if not entry.op.endswith("coalesced"):
        return False
    if entry.p2p:
        return True
    if previous is None:  # the ring may have dropped the parts
        return entry.op == "coalesced" and entry.batch > 0
    # A collective such as `allreduce_coalesced` moves the position on.
    return previous.is_transfer and previous.entry.position == entry.position


def _close_batch(operations: list[_Operation], closer: Entry) -> None:
    for part in reversed(operations):
        if not part.is_transfer or part.closer or part.entry.batch != closer.batch:
            break
        part.closer = closer


def _operations(entries: Sequence[Entry]) -> dict[Stream, list[_Operation]]:
    """Returns each group's operations: one for each position, and one for each send and receive."""
    streams: dict[Stream, list[_Operation]] = defaultdict(list)
    for index, entry in enumerate(entries):
        operations = streams[entry.backend, entry.group]
        previous = operations[-1] if operations else None
        if _closes_transfers(entry, previous):
            _close_batch(operations, entry)
        elif entry.p2p or entry.op.startswith(("send", "recv")):
            operations.append(_Operation(index, entry, entry.op, is_transfer=True))
        elif previous and not previous.is_transfer and previous.entry.position == entry.position:
            op = previous.op if previous.op in _UNEVEN.values() else _UNEVEN.get(entry.op, entry.op)
            operations[-1] = _Operation(index, entry, op, is_transfer=False)
        else:
            operations.append(_Operation(index, entry, _UNEVEN.get(entry.op, entry.op), is_transfer=False))
    return streams


def _settle_by_state(operations: list[_Operation], has_states: bool) -> None:
    """Marks what the recorder calls finished. gloo's states never change; NCCL also retires what failed."""
    for operation in operations:
        status = operation.status
        finished = status.state == "completed" or (status.retired and not has_states)
        operation.pending = not finished


def _settle_by_order(operations: list[_Operation]) -> None:
    """Marks the collectives before a finished one, since a device runs a group's collectives in order."""
    passed = False
    for operation in reversed(operations):
        if not operation.is_transfer:
            passed = passed or not operation.pending
            operation.pending = not passed


def _settle_by_counter(operations: list[_Operation], completed: int | None) -> None:
    """Marks sends and receives as finished where the recorder does not follow them, but its counter does."""
    waiting = [item.entry.position - 1 for item in operations if item.pending and not item.is_transfer]
    if completed == min(waiting, default=operations[-1].entry.position):
        return  # collectives write to the same counter, and this is the latest finished one
    passed = False
    for operation in reversed(operations):
        if operation.is_transfer and operation.pending:
            passed = passed or (operation.entry.batch == completed and not operation.closer)
            operation.pending = not passed


def _settled(streams: Mapping[Stream, list[_Operation]], recording: Recording) -> list[_Operation]:
    """Returns the operations that were really issued, oldest first, with `pending` worked out."""
    with_states = {entry.backend for entry in recording.entries if entry.state == "completed"}
    settled = []
    for (backend, group), recorded in streams.items():
        operations = [operation for operation in recorded if not operation.entry.captured]
        _settle_by_state(operations, backend in with_states)
        if operations and is_asynchronous(backend):
            _settle_by_order(operations)
            _settle_by_counter(operations, recording.completed.get((backend, group)))
        settled += operations
    return sorted(settled, key=lambda operation: operation.index)


def _kept(operations: list[_Operation]) -> list[_Operation]:
    """Returns the oldest pending operations and the latest finished ones."""
    pending = [operation for operation in operations if operation.pending]
    firsts = {(item.stream, item.op if item.is_transfer else ""): item.index for item in reversed(pending)}
    indexes = sorted({*(item.index for item in pending[:OLDEST]), *firsts.values()})[:MAX_PENDING]
    indexes += [operation.index for operation in operations if not operation.pending][-RECENT:]
    chosen = set(indexes)
    return [operation for operation in operations if operation.index in chosen]


def _longest_repeat(symbols: str, last: int) -> int:
    """Returns the length of the longest run that ends at `last` and also ends somewhere before it."""
    low, high = 0, min(last, MAX_PRECEDENT)
    while low < high:
        length = (low + high + 1) // 2
        if symbols.rfind(symbols[last - length + 1 : last + 1], 0, last) >= 0:
            low = length
        else:
            high = length - 1
    return low


def _precedents(operations: list[_Operation], kept: list[_Operation], recording: Recording) -> dict[int, int]:
    """Returns `Collective.precedent` for the kept collectives, by their index."""
    wanted = {operation.index for operation in kept}
    histories: dict[Stream, list[_Operation]] = {item.stream: [] for item in kept if not item.is_transfer}
    for operation in operations:
        if not operation.is_transfer and operation.stream in histories:
            histories[operation.stream].append(operation)
    found = {}
    for history in histories.values():
        latest = history[-HISTORY:]
        codes: dict[Hashable, int] = {}
        calls = ((operation.op, recording.signature(operation.index)) for operation in latest)
        symbols = "".join(chr(codes.setdefault(call, len(codes))) for call in calls)
        for place, operation in enumerate(latest):
            if operation.index in wanted:
                found[operation.index] = _longest_repeat(symbols, place)
    return found


def _caller(details: Details) -> str:
    """Returns the public torch function through which the user's code has issued an operation."""
    if details.by_autograd:
        return "backward"
    caller = ""
    for frame in details.frames:
        if frame.user:
            break
        if in_torch(frame) and frame.function not in ("wrapper", "inner") and frame.function[:1] != "_":
            caller = frame.function
    return caller


def _op_and_peer(operation: _Operation, groups: Mapping[str, Sequence[int]]) -> tuple[str, int | None]:
    named = _TRANSFER.match(operation.op)
    if not named:
        return operation.op, None
    return named[1], global_rank(groups, operation.entry.group, int(named[2] or -1))


def _path(details: Details, paths: dict[tuple[Frame, ...], int]) -> int | None:
    """Returns the number of a call's path, which is added to `paths` if it is new."""
    outside = tuple(frame for frame in details.frames if not in_torch(frame))
    return paths.setdefault(outside, len(paths)) if len(outside) > 1 else None


def _collective(
    operation: _Operation, details: Details, recording: Recording, path: int | None, precedent: int | None
) -> Collective:
    entry, status, pending = operation.entry, operation.status, operation.pending
    op, peer = _op_and_peer(operation, recording.groups)
    uneven = op in _UNEVEN.values() and op != entry.op  # a part's size is not the collective's
    quoted = pending or not (status.retired or status.state == "completed")
    call = Collective(
        backend=entry.backend,
        group=entry.group,
        position=0 if operation.is_transfer else entry.position,
        op=op,
        sizes=() if uneven else details.sizes,
        dtypes=() if uneven else details.dtypes,
        pending=pending,
        caller=_caller(details),
        where=user_frame(details.frames),
        peer=peer,
        state=status.state if quoted else "",
        retired=quoted and status.retired,
        batch=entry.batch if operation.is_transfer else 0,
        thread=details.thread,
        path=path,
        precedent=precedent,
    )
    if not pending:
        return call
    # The root is read from the blocked call, and on a GPU older entries of that line may have had others.
    root = details.root if details.awaited and not is_asynchronous(call.backend) else None
    return replace(call, awaited=details.awaited, root=root, step=details.step, timeout=details.timeout)


def _positions(streams: Mapping[Stream, list[_Operation]]) -> dict[str, int]:
    positions = {}
    for (backend, group), operations in streams.items():
        if latest := next((item for item in reversed(operations) if not item.is_transfer), None):
            positions[f"{backend}:{group}"] = latest.entry.position
    return positions


def _count_transfers(
    transfers: list[_Operation], groups: Mapping[str, Sequence[int]]
) -> tuple[Transfers, ...]:
    counts: dict[tuple[str, int], Counter[str]] = defaultdict(Counter)
    for transfer in transfers:
        op, peer = _op_and_peer(transfer, groups)
        if peer is not None and peer >= 0:
            counts[transfer.entry.group, peer][op] += 1
    return tuple(Transfers(group, peer, ops["send"], ops["recv"]) for (group, peer), ops in counts.items())


def interpret(recording: Recording) -> Reading:
    """Returns the operations that a verdict needs, and how far the rank has come in each group."""
    streams = _operations(recording.entries)
    operations = _settled(streams, recording)
    kept = _kept(operations)
    precedents = _precedents(operations, kept, recording)
    paths: dict[tuple[Frame, ...], int] = {}
    collectives = []
    for operation in kept:
        details = recording.details(operation.index)
        path, precedent = _path(details, paths), precedents.get(operation.index)
        collectives.append(_collective(operation, details, recording, path, precedent))
    transfers = [operation for operation in operations if operation.is_transfer]
    current = next((operation for operation in kept if operation.pending), kept[-1] if kept else None)
    return Reading(
        collectives=tuple(collectives),
        call_paths=tuple(paths),
        positions=_positions(streams),
        transfers=_count_transfers(transfers, recording.groups) if recording.from_start else (),
        exchanging=frozenset(transfer.entry.group for transfer in transfers),
        current=recording.details(current.index) if current else None,
    )
