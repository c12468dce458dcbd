"""Turns what probes say, and what is seen from outside, into events."""

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import psutil
from msgspec.structs import replace

from agent_plugin.monitor import answers, known_lines, native_errors, outside, sources
from agent_plugin.monitor.file_waits import file_wait, relayed_wait, with_mount
from agent_plugin.monitor.folders import inspect_resume
from agent_plugin.monitor.messages import Answer, Report
from agent_plugin.monitor.polls import Polling, find_poll
from agent_plugin.monitor.slow_files import without_hanging
from agent_plugin.monitor.worker import Taken, Worker
from agent_plugin.probe.contract import crash_file, stack_file
from agent_plugin.probe.frames import Place
from agent_plugin.probe.shared_counts import BACKWARDS, FORWARDS, REPLAYS, STEPS, Counts
from elasticboard import events as ev
from elasticboard.diagnosis import is_effect

Reason = Literal["stall", "request", "crash", "exit", "stop"]

MAX_CHILDREN = 8  # whose stacks are taken
MEMORY_POINTS = 12
ROUTINE_RECENT = 2  # finished collectives in the evidence of a pause that keeps its schedule
_STATES: dict[str, Literal["running", "sleeping", "stopped", "disk-sleep"]] = {
    psutil.STATUS_RUNNING: "running",
    psutil.STATUS_STOPPED: "stopped",
    psutil.STATUS_TRACING_STOP: "stopped",
    psutil.STATUS_DISK_SLEEP: "disk-sleep",
}


def _frames(worker: Worker, places: list[Place]) -> tuple[ev.Frame, ...]:
    return tuple(ev.Frame(**frame) for frame in worker.ownership.frames(places))


def reported(worker: Worker, report: Report, now: float) -> list[ev.Event]:
    """Returns the events that are to be logged now for what a probe has reported."""
    event = replace(report.event, rank=worker.rank, round=worker.round)
    match event:
        case ev.CheckpointBegan():
            event = replace(event, where=sources.with_source(event.where) if event.where else None)
            if event.op == "save" and not worker.rank:
                event = replace(event, loss=worker.losses.level_at(event.step))
            worker.saving[event.id] = event
        case ev.CheckpointEnded():
            began = worker.saving.pop(event.id, None)
            if event.op == "load":
                worker.failed_load = event.path if event.outcome == "failed" else ""
            if began and not worker.rank and _may_resume(began, event):
                worker.losses.note_load(began.step)
                return [*worker.throttle.admit(event, now), *worker.losses.after_load(0, worker.round)]
        case ev.StepNumbered() if worker.rank:
            return []
        case ev.WorkerRaised():
            event = replace(event, error=sources.error(event.error))
            if not worker.error:
                worker.error, worker.error_step = event.error, event.step
            worker.failed_at = worker.failed_at or time.monotonic()
            return [*worker.throttle.release(now), *_inspection(worker, event), event]
    return worker.throttle.admit(event, now)


def _may_resume(began: ev.CheckpointBegan, ended: ev.CheckpointEnded) -> bool:
    """Whether a load may have restored training. After the first step, a load of weights alone has not."""
    whole = ended.content in ("state", "optimizer") or began.api.startswith("dcp.")
    return (ended.op, ended.outcome) == ("load", "ok") and (whole or not began.step)


def described(worker: Worker, model: ev.ModelSeen) -> ev.ModelSeen:
    """Returns a model's description with its rank, its round and the source text of its lines."""
    lines = {"forward": model.forward, "backward": model.backward, "plateau": model.plateau}
    sourced = {name: sources.with_source(frame) for name, frame in lines.items() if frame}
    return replace(model, rank=worker.rank, round=worker.round, **sourced)


def _inspection(worker: Worker, raised: ev.WorkerRaised) -> list[ev.Event]:
    if raised.step or is_effect(raised.error):
        return []
    cwd = ""
    with contextlib.suppress(psutil.Error):
        cwd = worker.process.cwd() if worker.process else ""
    inspect = partial(inspect_resume, worker.rank, raised.error, worker.failed_load, cwd)
    found = without_hanging(worker.failed_load or cwd, inspect, None)
    return [replace(found, round=worker.round)] if found else []


def _shared_counts(worker: Worker) -> Sequence[int]:
    """Returns the counts that the rank keeps exact even while its probe cannot run. Zeros if it has none."""
    if not worker.shared_counts:
        return Counts()[:]
    return Counts.from_buffer_copy(os.pread(worker.shared_counts.fileno(), ctypes.sizeof(Counts), 0))[:]


def _from_outside(worker: Worker, folder: str, state: str) -> Answer:
    """Returns what can be told of a rank whose probe does not answer."""
    pid = worker.rank_pid
    via: Literal["signal", "py-spy", "sample"] = "signal"
    places = []
    # A stopped process would answer only when it wakes, and one that is exiting is about to drop its handler.
    if worker.connection and state not in ("stopped", "disk-sleep"):
        places = outside.stack_by_signal(pid, stack_file(folder, worker.token))
    if not places:
        via, places = "py-spy", outside.stack_by_spy(pid)
    if not places:
        via, places = "sample", [worker.pace.tick.where] if worker.pace.tick.where else []
    tick, shared = worker.pace.tick, _shared_counts(worker)
    return Answer(
        via=via,
        stacks=(ev.Stack(_frames(worker, places)),),
        step=max(tick.step, shared[STEPS]),
        forwards=max(tick.forwards, shared[FORWARDS]),
        backwards=None if tick.backwards is None else max(tick.backwards, shared[BACKWARDS]),
    )


def _children(worker: Worker, folder: str) -> tuple[ev.Stack, ...]:
    stacks = []
    for child in outside.children(worker.process)[:MAX_CHILDREN] if worker.process else ():
        places = outside.stack_by_signal(child.pid, stack_file(folder, worker.token))
        if places and not places[0][0].endswith("resource_tracker.py"):
            stacks.append(ev.Stack(sources.stack(_frames(worker, places)), pid=child.pid))
    return tuple(stacks)


def _lasting_file_wait(worker: Worker, with_children: bool) -> ev.FileWait | None:
    """Returns the wait for a file that this stall's last snapshot showed too: the rank's, else a child's."""
    pid = worker.rank_pid
    thread_id, relay = worker.pace.tick.thread_id or pid, worker.relay.pid if worker.relay else None
    waits = {0: file_wait(pid, thread_id) or (relayed_wait(pid, thread_id, relay) if relay else None)}
    if with_children and worker.process:
        waits |= {child.pid: file_wait(child.pid, child.pid) for child in outside.children(worker.process)}
    before = worker.file_waits if worker.stalled_on() else {}
    worker.file_waits = {child: wait for child, wait in waits.items() if wait}
    lasting = (item for item in worker.file_waits.items() if item in before.items())
    return next((with_mount(wait, child) for child, wait in lasting), None)


def _brief(taken: ev.Snapshot) -> ev.Snapshot:
    """Returns a snapshot cut down to what a verdict needs.

    A full one is taken if the pause outlasts its usual length.
    """
    older = [call for call in taken.collectives if not call.pending][:-ROUTINE_RECENT]
    helpers = (stack for stack in taken.stacks[1:] if ev.user_frame(stack.frames))
    calls = [call for call in taken.collectives if call not in older]
    paths = sorted({call.path for call in calls if call.path is not None})
    return replace(
        taken,
        collectives=tuple(
            call if call.path is None else replace(call, path=paths.index(call.path)) for call in calls
        ),
        call_paths=tuple(taken.call_paths[path] for path in paths),
        stacks=(*taken.stacks[:1], *helpers),
    )


def _with_latest_tick(taken: ev.Snapshot, worker: Worker, answer: Answer) -> ev.Snapshot:
    """Adds the latest tick's counts to a snapshot, and the groups' counters if it has no recorder entries."""
    tick = worker.pace.tick
    taken = replace(
        taken,
        step=answer.step or tick.step,
        replays=max(tick.replays, _shared_counts(worker)[REPLAYS]),
        asynchronous=taken.asynchronous or tick.asynchronous,
        gpu_timed=taken.gpu_timed or tick.gpu_timed,
    )
    if answer.ring:
        return taken
    used = tick.counters.keys() | {transfers.group for transfers in taken.transfers}
    groups = {name: worker.groups[name] for name in sorted(used) if name in worker.groups}
    return replace(taken, last_counters=tick.counters, groups=groups)


def _poll(worker: Worker, taken: ev.Snapshot, answer: Answer, now: float) -> ev.Poll | None:
    """Returns the loop in which the rank polls, and notes it: the next request asks for its variables."""
    polling = worker.polling
    loop = find_poll(
        [(frame.file, frame.line, frame.function) for frame in taken.frames], worker.ownership.stdlib
    )
    if loop and not (polling and polling.loop.where == loop.where):
        polling = Polling(loop, now, worker.pace.tick.user_frames, loop.file({}))
    elif polling and (loop or not taken.repeats):  # without `loop`, it was seen between two sleeps
        polling = polling._replace(file=polling.loop.file(answer.variables) or polling.file)
    else:
        polling = None
    worker.polling = polling
    if not polling:
        return None
    where = sources.annotate(worker.ownership.frame(polling.loop.where))
    return ev.Poll(polling.loop.condition, where, polling.file)


def snapshot(worker: Worker, reason: Reason, answer: Answer | None, folder: str, now: float) -> ev.Snapshot:
    """Returns a rank's evidence. `answer` is the probe's, or None where it gave none."""
    tick, cpu_time = worker.pace.tick, worker.cpu_time()
    state = _STATES.get(worker.status(), "sleeping")
    if answer and reason == "exit" and worker.ending:  # by then the script's own frames are gone
        answer = replace(answer, stacks=(ev.Stack(worker.ending.frames),))
    base = ev.Snapshot(
        worker.rank,
        reason,
        round=worker.round,
        issued=tick.issued,
        completed=tick.completed,
        idle=round(now - worker.pace.moved, 1),
        silent=0.0 if answer else round(now - worker.pace.heard, 1),
        process=state,
        io_rate=worker.measure_io(now, at_once=True),
    )
    answer = answer or _from_outside(worker, folder, state)
    taken = _with_latest_tick(answers.to_snapshot(answer, base), worker, answer)
    if worker.probed and (reason == "request" or (reason == "stall" and not tick.waiting)):
        taken = replace(taken, children=_children(worker, folder))
    if reason in ("stall", "request", "stop"):
        taken = replace(taken, file_wait=_lasting_file_wait(worker, with_children=not tick.waiting))
    if taken.init and not taken.init.done and taken.init.address and reason == "stall":
        taken = replace(taken, init=replace(taken.init, served=outside.is_served(taken.init.address)))
    if (before := worker.stalled_on()) and now > before.when:
        repeats = before.snapshot.repeats + 1 if before.snapshot.frames == taken.frames else 0
        taken = replace(
            taken, repeats=repeats, cpu=round((cpu_time - before.cpu_time) / (now - before.when), 2)
        )
    if reason in ("stall", "request", "stop"):
        taken = replace(taken, poll=_poll(worker, taken, answer, now))
    if reason == "stall":
        if worker.pace.in_routine(now):
            taken = _brief(taken)
        else:
            taken = replace(taken, known_line=known_lines.latest(worker, now))
        worker.taken = Taken(taken, now, tick.stack, cpu_time, before.count + 1 if before else 1)
    return taken


def crash_report(worker: Worker, folder: str) -> str:
    try:
        return Path(crash_file(folder, worker.rank_pid)).read_text(errors="replace")
    except OSError:
        return ""


def _size(path: str) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        return os.path.getsize(path) if os.path.isfile(path) else None
    return None


def _unfinished_checkpoints(worker: Worker) -> list[ev.Event]:
    ended: list[ev.Event] = []
    for began in worker.saving.values():
        size = without_hanging(began.path, partial(_size, began.path), None)
        # A buffer that the script wrote out may have been whole a moment before the probe looked.
        whole = began.op == "save" and began.size is not None and (size or 0) >= began.size
        outcome: Literal["ok", "interrupted"] = "ok" if whole else "interrupted"
        ended.append(
            ev.CheckpointEnded(
                worker.rank, began.id, began.op, began.path, outcome, size=size, round=worker.round
            )
        )
    return ended


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _repeat_crash(worker: Worker, crash: str, asked: str) -> None:
    """Writes the stacks of a fatal signal to where the script has asked for them, or else to our stderr."""
    with contextlib.suppress(OSError):
        if asked and os.path.isfile(asked) and not os.path.samefile(asked, "/proc/self/fd/2"):
            with open(asked, "a", encoding="utf-8") as file:
                file.write(crash)
        else:
            print(crash if asked else f"[rank {worker.rank}] {crash}", end="", file=sys.stderr, flush=True)


def _memory_trend(worker: Worker, now: float) -> tuple[tuple[float, int], ...]:
    """Returns some memory samples from the first step on, or else from the end of the imports."""
    pace = worker.pace
    if not pace.first_step and worker.probed and pace.tick.importing:
        return ()
    samples = [sample for sample in worker.memory if sample[0] >= (pace.first_step or pace.set_up)]
    thinned = samples[:: len(samples) // MEMORY_POINTS + 1][:-1] + samples[-1:]
    return tuple((round(now - when, 1), size) for when, size in thinned)


def exit_events(
    worker: Worker, returncode: int | None, stopped: bool, folder: str, now: float
) -> list[ev.Event]:
    """Returns a worker's last events, ending with WorkerExited. `returncode` is None if it is not known."""
    ending = worker.ending
    if crash := crash_report(worker, folder):
        stacks = outside.without_probe(crash)
        destinations = worker.relay.note(worker.token, stacks) if worker.relay else {}
        asked = destinations.get(worker.fault_output, worker.fault_output)
        repeat = partial(_repeat_crash, worker, stacks, asked)
        if asked:
            without_hanging(asked, repeat, None)
        else:
            repeat()
    own_signal = ending is not None and ending.signal != 0 and -ending.signal == returncode
    frames, exact = sources.stack(_frames(worker, outside.parse_dump(crash))), True
    if not frames and ending and (own_signal or not ending.signal):
        frames = sources.stack(ending.frames)
    if not frames and worker.error:
        frames = worker.error.frames
    if not frames and worker.pace.tick.where:
        frames, exact = sources.stack(_frames(worker, [worker.pace.tick.where])), False
    killed = returncode in (-signal.SIGKILL, None) and not stopped
    oom_kills = outside.oom_kills() if killed else None
    exited = ev.WorkerExited(
        rank=worker.rank,
        pid=worker.pid,
        code=returncode if returncode is not None and returncode >= 0 else None,
        signal="an unknown signal" if returncode is None else signal_name(-returncode) * (returncode < 0),
        stopped=stopped and not crash and not own_signal,
        own_signal=own_signal,
        step=worker.final_counts()[0],
        frames=frames,
        exact=exact,
        memory=_memory_trend(worker, now) if killed else (),
        oom_kills=None if oom_kills is None or worker.oom_kills is None else oom_kills - worker.oom_kills,
        output=worker.output(),
        printed=native_errors.printed_by(worker) if returncode != 0 else None,
        known_line=known_lines.latest(worker, now) if returncode != 0 else None,
        round=worker.round,
    )
    for path in (crash_file(folder, worker.rank_pid), stack_file(folder, worker.token)):
        Path(path).unlink(missing_ok=True)
    if exited.failed:
        worker.failed_at = worker.failed_at or time.monotonic()
    return [*worker.throttle.release(now), *_unfinished_checkpoints(worker), exited]
