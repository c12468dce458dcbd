"""Watches this node's workers from threads of its own, also while the agent blocks."""

import contextlib
import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import psutil

from agent_plugin.health.faults import ProvenFaults
from agent_plugin.health.watch import HealthWatch
from agent_plugin.monitor import evidence, messages, sources
from agent_plugin.monitor.awake import AwakeClock
from agent_plugin.monitor.devices import RankGpus
from agent_plugin.monitor.measuring.collector import Collector
from agent_plugin.monitor.memory.watch import READ_EVERY, MemoryWatch
from agent_plugin.monitor.message_log import MessageLog
from agent_plugin.monitor.pace import STALL_AFTER, Pace
from agent_plugin.monitor.probe_server import ProbeServer
from agent_plugin.monitor.profiles import Profiles
from agent_plugin.monitor.pulses import PulseWriter
from agent_plugin.monitor.safety import harmless
from agent_plugin.monitor.scratch import Scratch
from agent_plugin.monitor.worker import Worker
from agent_plugin.output.client import OutputRelay
from agent_plugin.probe import contract
from agent_plugin.probe.patches import PATCHES
from agent_plugin.probe.requests import Request
from elasticboard import events as ev
from elasticboard.log import Recorder
from elasticboard.system.stderr import warn

LOOK_EVERY = 0.1  # seconds between looks for stalls and aborts
CALM_LOOK_EVERY = 0.4  # the same while all ranks train; waking up is most of what a look costs
MEMORY_EVERY = 0.25  # seconds; fine enough to show a trend before a kill
PULSE_EVERY = 1.0  # seconds
ANSWER_PATIENCE = 1.5  # seconds for a probe's snapshot; a full recorder takes 50 ms on an idle core
EVIDENCE_DEADLINE = 2.5  # seconds for all snapshots of a node; recovery waits no longer
MAX_TASKS = 20_000  # messages that wait to be turned into events
_BOOT = str(Path(contract.__file__).with_name("boot"))


def _waits_for_peers(worker: Worker) -> bool:
    """Whether a rank seems to be in a collective. On a GPU, its host may wait for that at any line."""
    tick = worker.pace.tick
    on_host = tick.host_call or worker.saving
    return tick.waiting or (tick.asynchronous and tick.in_flight and not on_host)


class NodeMonitor:
    """Runs the threads that receive the probes' messages, take snapshots, write pulses and track memory."""

    def __init__(self, recorder: Recorder, admit: Callable[[messages.Hello], Worker] | None = None) -> None:
        """Sets the monitor up.

        With `admit`, another launcher starts the workers, and any probe may connect; see `assign_rank`.
        """
        self._admit = admit
        self.clock = AwakeClock()
        self.faults = ProvenFaults()
        self._recorder = recorder
        self._workers: dict[str, Worker] = {}
        self._tasks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._measurements = Collector(recorder)
        self._pulses = PulseWriter(recorder, self.clock, self._measurements)
        self._stalled = self._unusual = self._trained = self._stopping = False
        self._paused = False  # the ranks are held for a save
        self._server = ProbeServer(recorder, self.clock, self._find, self._deliver)
        self._scratch = Scratch(self._server.listen)
        self.folder = self._scratch.path
        self.output = OutputRelay(recorder)
        self._gpus = RankGpus()
        self._health = HealthWatch(
            recorder.emit,
            self.clock.now,
            lambda: self._gpus.of(list(self._workers.values())),
            self.faults,
            partial(harmless, recorder),
        )
        self.profiles = Profiles(recorder, self._server.send, self._free_memory)
        self._messages = MessageLog(
            recorder,
            self.clock,
            self.folder,
            lambda: self.workers,
            self._measurements,
            self._health,
            self.profiles,
        )
        self._memory = MemoryWatch(
            recorder.emit, self._server.send, lambda: self._health.memory, self._health.gpu_size
        )
        if unknown := contract.switched_off() - {"all", *(patch.name for patch in PATCHES)}:
            names = ", ".join(patch.name for patch in PATCHES)
            warn(f"{contract.OFF_VARIABLE} names no patch {min(unknown)!r}. There are: {names}.")
        loops = {"events": self._run_events, "pulse": self._run_pulse}
        if contract.METRICS not in contract.switched_off():
            loops["memory"] = self._run_memory
        for name, loop in loops.items():
            threading.Thread(target=loop, name=f"elasticboard-{name}", daemon=True).start()

    def environment(self) -> dict[str, str]:
        """Returns the variables that bring the probe into every Python that is started with it."""
        path = os.pathsep.join(filter(None, (_BOOT, os.environ.get("PYTHONPATH"))))
        watched = {contract.WATCH_VARIABLE: self.folder} if self._admit else {}
        return {"PYTHONPATH": path, contract.FOLDER_VARIABLE: self.folder} | watched

    def keep_output(self, wanted: bool) -> None:
        """Starts the relay that keeps the workers' output, or sees to it that the log gets none at all."""
        self.output.is_wanted = wanted
        if wanted:
            self.output.start(self.folder)

    def will_run(self, workers: int) -> None:
        """Notes how many workers the node is to run, so that it knows its GPUs while it has none."""
        self._gpus.planned = workers

    def expect(self, round: int, ranks: list[int]) -> list[dict[str, str]]:
        """Begins a round, and returns each worker's own environment."""
        with harmless(self._recorder, "keep the temporary folder"):
            self._scratch.restore()
        now = self.clock.now()
        workers = [Worker(f"{round}-{rank}", round, rank, Pace(now), relay=self.output) for rank in ranks]
        self._workers = {worker.token: worker for worker in workers}
        self._pulses.round_began = now
        self._trained = self._stopping = False
        self._health.begin_round()
        self.will_run(len(ranks))
        sources.forget()
        return [{contract.WORKER_VARIABLE: worker.token} for worker in workers]

    def started(self, rank: int, pid: int, outputs: tuple[str, ...]) -> None:
        worker = self._worker(rank)
        worker.pid, worker.outputs = pid, outputs
        if not worker.process:
            worker.attach(pid)

    def assign_rank(self, worker: Worker, round: int, rank: int) -> None:
        """Makes an admitted process this rank, in place of any other, and logs what it has sent so far."""

        def release() -> None:
            worker.round = round
            while worker.held:
                self._messages.record(worker, worker.held.popleft())

        worker.rank, worker.relay = rank, self.output
        self._tasks.put(release)
        others = {token: other for token, other in self._workers.items() if other.rank != rank}
        self._workers = others | {worker.token: worker}

    def exited(
        self, rank: int, returncode: int | None, stopped: bool, deadline: float = 2.0
    ) -> ev.WorkerExited | None:
        """Logs the exit. Returns its event unless that takes past the deadline."""
        worker = self._worker(rank)
        # A probe opens its stack file as it connects, which shows even before its first message is read.
        if worker.probed or os.path.exists(contract.stack_file(self.folder, worker.token)):
            worker.hung_up.wait(0.3)  # its last messages may still be in the socket
        worker.exited = True
        self.output.catch_up(worker.token)
        if returncode != 0 and not stopped:
            self.faults.first(fresh=True)  # so that the log has a fault before the crash that it has caused
        events: list[ev.Event] = []

        def record() -> None:
            self._note_first_step([worker])
            for message in worker.last_words:
                if (returncode and not stopped) or isinstance(message, messages.Evidence):
                    self._messages.log(worker, message)
            events.extend(evidence.exit_events(worker, returncode, stopped, self.folder, self.clock.now()))
            with harmless(self._recorder, "read the measurements"):
                self._measurements.finish(worker, self.workers)
            self._pulse(keep=True)
            worker.recorded = True
            for event in events:
                self._recorder.emit(event)

        self._do(record, deadline)
        return next((event for event in events if isinstance(event, ev.WorkerExited)), None)

    def take_evidence(self, reason: evidence.Reason, deadline: float) -> None:
        """Takes snapshots of all live workers. Returns by the deadline, whatever happens."""
        self._do(lambda: self._take(self._live(), reason), deadline)

    def stopping(self) -> None:
        """Stops looking for stalls, so that snapshots of stopping workers cannot replace the evidence."""
        self._stopping = True

    @contextlib.contextmanager
    def expecting_pause(self) -> Iterator[None]:
        """Suspends the search for stalls within the block, since the agent itself holds the ranks up."""
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    @property
    def workers(self) -> list[Worker]:
        """The workers of this round."""
        return list(self._workers.values())

    def send(self, worker: Worker, request: Request) -> None:
        self._server.send(worker, request)

    def errors(self) -> dict[int, ev.Error]:
        """Returns the uncaught exceptions of this round, also of workers that have not exited yet."""
        return {worker.rank: worker.error for worker in self._workers.values() if worker.error}

    def error_step(self, rank: int) -> int:
        """Returns how many steps a rank in `errors` had made when it raised."""
        return self._worker(rank).error_step

    def saving(self, collective: bool) -> bool:
        """Whether a save is under way. `collective` includes those that all ranks make together."""
        saves = [
            began for worker in self._live() for began in list(worker.saving.values()) if began.op == "save"
        ]
        return any(collective or not began.api.startswith("dcp.") for began in saves)

    @property
    def training(self) -> bool:
        return self._trained

    @property
    def completed(self) -> int:
        """The sum of the live workers' counts of completed collectives. It serves only to detect progress."""
        return sum(worker.pace.tick.completed for worker in self._live())

    def has_waited(self, worker: Worker, seconds: float) -> bool:
        """Whether a rank has waited so long in one collective, with one stack."""
        now = time.monotonic()
        unchanged = now - max(worker.pace.moved, worker.pace.stack_changed) >= seconds
        return _waits_for_peers(worker) and not worker.silent(now) and unchanged

    def blocked_for(self, seconds: float) -> bool:
        """Whether every rank that still runs `has_waited` so long."""
        ended = (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
        running = [worker for worker in self._live() if worker.status() not in ended]
        return bool(running) and all(self.has_waited(worker, seconds) for worker in running)

    @property
    def troubled(self) -> bool:
        """Whether a rank here has stopped making progress."""
        return self._stalled

    def close(self) -> None:
        self.profiles.finish()
        self._closed.set()
        with harmless(self._recorder, "read the measurements"):
            self._measurements.flush()
        self.output.close()
        self._health.close()
        self._scratch.release()
        self._server.close()

    def _free_memory(self) -> int | None:
        memory = self._health.memory
        return memory.free if memory else None

    def _find(self, hello: messages.Hello) -> Worker | None:
        known = self._workers.get(hello.worker)
        return self._admit(hello) if self._admit and not (known and not known.exited) else known

    def _worker(self, rank: int) -> Worker:
        return next(worker for worker in self._workers.values() if worker.rank == rank)

    def _live(self) -> list[Worker]:
        return [worker for worker in self._workers.values() if worker.pid and not worker.exited]

    def _do(self, task: Callable[[], object], deadline: float) -> None:
        done = threading.Event()
        self._tasks.put(task)
        self._tasks.put(done.set)
        done.wait(deadline)

    def _deliver(self, worker: Worker, message: messages.Message) -> None:
        if self._tasks.qsize() > MAX_TASKS:
            self._recorder.dropped += 1
        else:
            self._tasks.put(partial(self._messages.record, worker, message))

    def _take(self, workers: list[Worker], reason: evidence.Reason) -> None:
        workers = [
            worker for worker in workers if worker.status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
        ]
        workers = [worker for worker in workers if reason == "stall" or not worker.is_leaving]
        if not workers:
            return
        began = self.clock.now()
        answers = self._server.ask(workers, ANSWER_PATIENCE)
        pairs = [
            (worker, answer)
            for worker, answer in zip(workers, answers, strict=True)
            if answer or reason == "stall" or not worker.is_leaving  # it may have left while it was asked
        ]
        # Together, equal evidence is stored once. A stack from outside can take seconds, so it goes alone.
        for batch in ([pair for pair in pairs if pair[1]], *([pair] for pair in pairs if not pair[1])):
            snapshots = []
            for worker, answer in batch:
                # It has moved on, or is only slow to answer: it will be asked again if need be.
                spoiled = worker.pace.moved > began or not (answer or worker.silent(self.clock.now()))
                if not (reason == "stall" and (spoiled or self._stopping)):
                    with harmless(self._recorder, "take evidence"):
                        snapshots.append(self._messages.snapshot(worker, reason, answer))
            self._recorder.emit(*snapshots)

    def _look(self) -> None:
        for worker in self._live():
            with contextlib.suppress(OSError):
                if not worker.aborting and os.path.getsize(contract.crash_file(self.folder, worker.rank_pid)):
                    self._see_abort_through(worker)
            if worker.throttle.is_due(self.clock.now()):
                self._recorder.emit(*worker.throttle.release(self.clock.now()))
            worker.measure_io(self.clock.now())
        now = self.clock.now()
        due = [
            worker
            for worker in self._live()
            if worker.probed and not worker.aborting and worker.needs_evidence(now)
        ]
        self._take([] if self._stopping or self._paused else due, "stall")
        self._take([] if self._stopping else self._new_droughts(), "request")
        self._note_first_step(self._live())
        stalled = any(worker.stalled_on() for worker in self._live())
        # The history is dense after news, and a pause that comes on schedule and ends in time is none.
        unusual = any(worker.stalled_on() and not worker.pace.in_routine(now) for worker in self._live())
        if unusual != self._unusual:
            self._unusual, self._pulses.stall_changed = unusual, now
        if stalled != self._stalled:
            self._stalled = stalled
            self._pulse(keep=unusual or not stalled)

    def _new_droughts(self) -> list[Worker]:
        """Returns, once for each drought, the workers that communicate but neither train nor evaluate."""
        found = []
        for worker in self._live():
            drought = worker.drought
            if drought and not drought.evaluating and drought.began != worker.drought_taken:
                worker.drought_taken = drought.began
                found.append(worker)
        return found

    def _note_first_step(self, workers: list[Worker]) -> None:
        if self._trained or not (ticks := [worker.pace.tick for worker in workers if worker.pace.tick.step]):
            return
        self._trained = True
        self._health.begin_training()
        first = min(tick.first_step for tick in ticks)
        self._recorder.emit(ev.TrainingBegan(round(time.monotonic() - first, 2) if first else 0.0))

    def _see_abort_through(self, worker: Worker) -> None:
        """Takes a snapshot of a worker that is delaying an abort, and then aborts it; see `probe.crashes`."""
        report = evidence.crash_report(worker, self.folder)
        if "\n" not in report:
            return
        worker.aborting = True
        if "Aborted" in report.partition("\n")[0] and worker.process:
            try:
                if answer := self._server.ask([worker], ANSWER_PATIENCE)[0]:
                    self._recorder.emit(self._messages.snapshot(worker, "crash", answer))
                if self._admit:  # a foreign launcher ends the others without asking them
                    self._take([other for other in self._live() if not other.aborting], "stop")
            finally:
                with contextlib.suppress(psutil.Error):
                    worker.process.send_signal(signal.SIGABRT)

    def _is_calm(self) -> bool:
        """Whether all ranks have made progress so recently that none can stall before the next check."""
        recently = self.clock.now() - (STALL_AFTER - CALM_LOOK_EVERY)
        return self._trained and all(worker.pace.moved > recently for worker in self._live())

    def _run_events(self) -> None:
        looked = 0.0
        while not self._closed.is_set():
            with harmless(self._recorder, "take evidence"):
                with contextlib.suppress(queue.Empty):
                    self._tasks.get(timeout=CALM_LOOK_EVERY if self._is_calm() else LOOK_EVERY)()
                if self.clock.now() - looked >= LOOK_EVERY:
                    looked = self.clock.now()
                    self._look()

    def _run_pulse(self) -> None:
        while not self._closed.wait(MEMORY_EVERY):
            with harmless(self._recorder, "keep the temporary folder"):
                self._scratch.restore()
            with harmless(self._recorder, "take the pulse"):
                now = self.clock.now()
                for worker in self._live():
                    worker.sample_memory(now)
                with harmless(self._recorder, "read the measurements"):
                    self._measurements.collect(self.workers)
                self._tell_suspensions()
                if now - self._pulses.written >= PULSE_EVERY - MEMORY_EVERY / 2:
                    self._pulse()

    def _run_memory(self) -> None:
        while not self._closed.wait(READ_EVERY):
            with harmless(self._recorder, "follow the ranks' memory"):
                self._memory.read(self._live(), self.clock.now())

    def _tell_suspensions(self) -> None:
        for pause in self.clock.take_suspensions():
            if any(worker.connection for worker in self._live()):
                lasted, ago = pause.ended - pause.began, time.monotonic() - pause.ended
                self._recorder.emit(ev.NodeResumed(round(lasted, 1), round(ago, 1), pause.workers_ran))

    def _pulse(self, keep: bool = False) -> None:
        self._pulses.write(list(self._workers.values()), keep, self._health.health)
