"""Makes a `Snapshot` of a probe's answer."""

import functools
from collections.abc import Hashable, Sequence

from msgspec.structs import replace

from agent_plugin.monitor import sources
from agent_plugin.monitor.messages import Answer, GroupCounters, RecordedCall, Ring
from elasticboard import events as ev
from elasticboard.events import recorder
from elasticboard.events.backends import is_asynchronous
from elasticboard.events.text import pack_ranks


def _still_inside(issued: Sequence[ev.Frame], stack: Sequence[ev.Frame]) -> bool:
    """Whether a stack is in the very call that has issued an entry, at whichever of its lines."""
    if not issued or not stack or not recorder.in_torch(issued[0]):
        return False
    deeper = stack[: max(0, len(stack) - len(issued))]
    if issued[0].file.endswith("/distributed_c10d.py") and all(map(recorder.in_torch, deeper)):
        stack = stack[len(deeper) :]  # the call may wait in a helper, or in a process group written in Python
    return issued[0].function == stack[0].function and issued[1:] == stack[1:]


class _Details:
    """Looks up what `recorder.Recording` asks about an entry."""

    def __init__(self, ring: Ring, answer: Answer) -> None:
        self._ring = ring
        self._step = answer.step
        self._stack = answer.stacks[0].frames if answer.stacks else ()
        self._with_source = functools.cache(lambda index: sources.with_source(ring.frames[index]))

    def _call(self, index: int) -> RecordedCall:
        return self._ring.calls[self._ring.entries[index].call]

    def _thread(self, call: RecordedCall, frames: Sequence[ev.Frame]) -> str:
        """Returns the name of the thread that issued a call, or an empty string for the training thread."""
        if recorder.is_autograd(call.thread_name) or call.thread_id == self._ring.training_thread:
            return ""
        if call.thread_id:
            return self._ring.thread_names.get(call.thread_id, recorder.OTHER_THREAD)
        is_helper = recorder.started_by_threading(frames) and not recorder.started_by_threading(self._stack)
        return recorder.OTHER_THREAD if is_helper else ""

    def signature(self, index: int) -> Hashable:
        call = self._call(index)
        return call.stack, call.backward_stack, call.dtypes

    def of(self, index: int) -> recorder.Details:
        ring, call, step = self._ring, self._call(index), self._ring.entries[index].step
        path = ring.stacks[call.stack]
        if call.backward_stack is not None:
            path = path + ring.stacks[call.backward_stack]
        frames = tuple(ring.frames[number] for number in path)
        # A host that runs ahead of its GPU comes to the same line again in a later step.
        awaited = step in (None, self._step) and _still_inside(frames, self._stack)
        if call.backward_stack is not None and not ring.stacks[call.stack]:
            awaited = False  # autograd has only queued it
        return recorder.Details(
            sizes=call.sizes,
            dtypes=call.dtypes,
            frames=tuple(
                frame if recorder.in_torch(frame) else self._with_source(number)
                for number, frame in zip(path, frames, strict=True)
            ),
            timeout=call.timeout_ms / 1000,
            by_autograd=recorder.is_autograd(call.thread_name),
            thread=self._thread(call, frames),
            step=step,
            awaited=awaited,
            root=ring.root,
        )


def _named_counters(ring: Ring) -> dict[recorder.Stream, GroupCounters]:
    """Returns the counters of the groups whose names are certain."""
    listed = [own for own in ring.counters if is_asynchronous(own.backend)]  # gloo lists no groups
    seen = {own.number: own.name for own in listed if own.name}
    in_order = recorder.names_in_order([own.number for own in listed], ring.groups, seen)
    named = {(own.backend, in_order[own.number]): own for own in listed if own.number in in_order}
    return named | {(own.backend, own.name): own for own in ring.counters if own.name}


def _recording(
    ring: Ring, answer: Answer, counters: dict[recorder.Stream, GroupCounters]
) -> recorder.Recording:
    details = _Details(ring, answer)
    kinds = [(*recorder.split_name(call.name), call.group, call.p2p) for call in ring.calls]
    entries = []
    for own in ring.entries:
        backend, op, group, p2p = kinds[own.call]
        entries.append(
            recorder.Entry(
                backend, op, group, own.position, own.batch, p2p, own.state, own.retired, own.captured
            )
        )
    completed = {stream: own.completed for stream, own in counters.items()}
    return recorder.Recording(entries, details.of, details.signature, ring.groups, completed, ring.from_start)


def _with_operations(snapshot: ev.Snapshot, ring: Ring, answer: Answer) -> ev.Snapshot:
    counters = _named_counters(ring)
    reading = recorder.interpret(_recording(ring, answer, counters))
    transfers = answer.transfers or reading.transfers
    exchanging = reading.exchanging | {own.group for own in transfers}
    counted = {
        f"{backend}:{group}": own.enqueued
        for (backend, group), own in counters.items()
        if group not in exchanging
    }
    used = {call.group for call in reading.collectives} | {own.group for own in transfers}
    # A script with no backward pass has its loop around its collectives.
    jumps = snapshot.jumps
    if not answer.backward_frames and reading.collectives:
        jumps = sources.jumps(
            ring.frames[index] for index in ring.stacks[ring.calls[ring.entries[-1].call].stack]
        )
    return replace(
        snapshot,
        collectives=reading.collectives,
        call_paths=reading.call_paths,
        positions=counted | reading.positions,
        transfers=transfers,
        groups={name: pack_ranks(ring.groups[name]) for name in sorted(used) if name in ring.groups},
        jumps=jumps,
        asynchronous=any(is_asynchronous(own.backend) for own in ring.counters)
        or any(is_asynchronous(call.backend) for call in reading.collectives),
        gpu_timed=any(call.state == "started" for call in reading.collectives),
    )


def _annotated(frame: ev.Frame | None) -> ev.Frame | None:
    return sources.with_source(frame) if frame else None


def _stacks(stacks: Sequence[ev.Stack]) -> tuple[ev.Stack, ...]:
    return tuple(replace(stack, frames=sources.stack(stack.frames)) for stack in stacks)


def to_snapshot(answer: Answer, base: ev.Snapshot) -> ev.Snapshot:
    """Returns `base` with what the answer says, the recorder's entries interpreted and source text added."""
    init, transfer = answer.init, answer.transfer
    snapshot = replace(
        base,
        via=answer.via,
        stacks=_stacks(answer.stacks),
        children=_stacks(answer.children),
        error=sources.error(answer.error) if answer.error else None,
        printed=sources.error(answer.printed) if answer.printed else None,
        evaluating=answer.evaluating,
        forwards=answer.forwards,
        backwards=answer.backwards,
        jumps=sources.jumps(answer.backward_frames),
        init=replace(init, where=_annotated(init.where)) if init else None,
        left_at=_annotated(answer.left_at),
        group_calls=tuple(
            ev.GroupCall(call.name, pack_ranks(call.members), call.member, call.done, _annotated(call.where))
            for call in answer.group_calls
        ),
        group_call_count=answer.group_call_count,
        transfers=answer.transfers,
        transfer=replace(transfer, where=_annotated(transfer.where)) if transfer else None,
        withheld=answer.withheld,
        inside=answer.inside,
        failed_threads=tuple(
            replace(failure, error=sources.error(failure.error)) for failure in answer.failed_threads
        ),
    )
    return _with_operations(snapshot, answer.ring, answer) if answer.ring else snapshot
