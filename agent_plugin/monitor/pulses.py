"""Writes a node's pulse: the latest state of each of its ranks."""

import math
import threading
import time
from operator import attrgetter

from msgspec import convert

from agent_plugin.monitor.awake import AwakeClock
from agent_plugin.monitor.measuring.collector import Collector
from agent_plugin.monitor.measuring.node_curves import DETAILED_UP_TO, is_detailed
from agent_plugin.monitor.safety import harmless
from agent_plugin.monitor.silent.fingerprints import for_pulse
from agent_plugin.monitor.sources import annotate, source_line
from agent_plugin.monitor.timing.summary import is_told_briefly, timings_for_pulse
from agent_plugin.monitor.waiting_share import Share
from agent_plugin.monitor.worker import Worker
from agent_plugin.probe.frames import Place
from elasticboard.events import Frame, NodeHealth, Pulse, RankPulse, Table, TimeSpent
from elasticboard.events.pulses import KEPT_AT_LEAST_EVERY, StepDrought
from elasticboard.events.timing import StepTiming
from elasticboard.log import Recorder

# Only a rank that may be a straggler has its place logged. These are looser than the straggler rule's limits.
HARDLY_WAITS = 0.3  # the share of its time
BUSY_ON_HOST = 0.1  # the same
HEALTH_KEPT_EVERY = 120.0  # seconds between the readings in the history, at most; what goes wrong has events
HEALTH_KEPT_AT_FIRST = 2.0  # seconds between them at least


def _frame(worker: Worker, place: Place | None) -> Frame | None:
    return convert(annotate(worker.ownership.frame(place)), Frame) if place else None


def _drought(worker: Worker, now: float) -> StepDrought | None:
    drought = worker.drought = None if worker.exited else worker.pace.stepless.describe(now)
    if not drought:
        return None
    loop = drought.loop
    return StepDrought(
        seconds=round(now - drought.began, 1),
        usual=round(drought.usual, 1),
        collectives=drought.collectives,
        where=_frame(worker, drought.where),
        loop=_frame(worker, (loop.file, loop.line, loop.function)) if loop else None,
        loop_kind=loop.kind if loop else "training",
        evaluating=drought.evaluating,
    )


def _timings(workers: list[Worker]) -> dict[int, StepTiming]:
    summaries = {worker.rank: summary for worker in workers if (summary := worker.pace.timing.summary)}
    size = next((worker.joining.world_size for worker in workers if worker.joining), None) or 0
    briefly = len(summaries) == len(workers) and is_told_briefly(list(summaries), size)
    return timings_for_pulse(summaries, lambda place: annotate(workers[0].ownership.frame(place)), briefly)


def _tail(worker: Worker) -> str:
    """Returns a rank's last lines if its pulses are to have them. Its exit always has."""
    if worker.relay and worker.relay.stores:
        return ""
    # etcd keeps every pulse until it is compacted, and the tails of a large job would be most of that.
    size = worker.joining.world_size if worker.joining else None
    is_wanted = worker.outputs or (is_detailed([worker.rank], size) if size else worker.rank < DETAILED_UP_TO)
    return worker.output() if is_wanted else ""


def rank_pulse(worker: Worker, now: float, timing: StepTiming | None = None) -> RankPulse:
    pace, tick = worker.pace, worker.pace.tick
    share = pace.share_waiting(now) or Share(None, 0, tick.where)
    may_be_slow = share.waiting is None or share.waiting <= HARDLY_WAITS or share.host_busy >= BUSY_ON_HOST
    step, skipped = tick.step, tick.skipped
    if worker.exited or worker.silent(now):
        step, skipped = worker.final_counts()
    io_rate = worker.measure_io(now)
    if tick.where:  # reads the file now, since its storage may hang by the time that a stack needs it
        source_line(worker.ownership.frame(tick.where)["file"], 0)
    return RankPulse(
        rank=worker.rank,
        step=step,
        collectives=tick.enqueued,
        completed=tick.completed,
        issued=tick.issued,
        step_time=round(pace.step_time, 4),
        unsynced=pace.unsynced,
        idle=round(now - pace.moved, 1),
        still=round(max(0.0, worker.still(now)), 1),
        waiting=None if share.waiting is None else round(share.waiting, 2),
        samples=share.samples,
        busy_at=_frame(worker, share.busy_at) if may_be_slow else None,
        cpu=round(worker.cpu_share(now), 2),
        memory=worker.memory[-1][1] if worker.memory else 0,
        output=_tail(worker),
        skipped=skipped,
        skipped_in_a_row=tick.skipped_in_a_row,
        uncounted=round(pace.uncounted_for(now), 1),
        waiting_by=share.waiting_by,
        host_busy=round(share.host_busy, 2),
        io_rate=io_rate,
        drought=_drought(worker, now),
        timing=timing,
    )


def time_spent(workers: list[Worker]) -> TimeSpent | None:
    """Returns the times of the first of a node's workers that makes steps, with the longest time in saves."""
    ticks = [worker.pace.tick for worker in workers]
    saves = round(max((tick.saves for tick in ticks), default=0.0), 2)
    if not (tick := next((tick for tick in ticks if tick.step), None)):
        return TimeSpent(saves=saves) if saves else None
    return TimeSpent(tick.step, round(tick.training, 2), saves, round(time.monotonic() - tick.last_step, 2))


class PulseWriter:
    """Writes pulses, from any thread, and chooses those that the history keeps."""

    def __init__(self, recorder: Recorder, clock: AwakeClock, measurements: Collector) -> None:
        self._measurements = measurements
        self._recorder = recorder
        self._clock = clock
        self._lock = threading.Lock()
        now = clock.now()
        self.written = now  # when the latest one was
        self.round_began = now
        self.stall_changed = now  # when an unusual stall last began or ended
        self._kept = self._began = now
        self._health_kept = -math.inf

    def write(self, workers: list[Worker], keep: bool = False, health: NodeHealth | None = None) -> None:
        with self._lock:
            now = self.written = self._clock.now()
            # The gaps grow slowly from a round's start, and double from a stall's start or end.
            gap = min(KEPT_AT_LEAST_EVERY, (now - self.round_began) / 10, (now - self.stall_changed) / 2)
            keep = keep or now - self._kept >= gap
            if keep:
                self._kept = now
            health_gap = min(HEALTH_KEPT_EVERY, max(HEALTH_KEPT_AT_FIRST, (now - self._began) / 8))
            keep_health = keep and health is not None and now - self._health_kept >= health_gap
            if keep_health:
                self._health_kept = now
            workers = sorted((worker for worker in workers if worker.pid), key=attrgetter("rank"))
            if all(worker.recorded for worker in workers):
                workers = []
            ranks = []
            timings: dict[int, StepTiming] = {}
            with harmless(self._recorder, "sum up the timed steps"):
                timings = _timings(workers)
            for worker in workers:
                with harmless(self._recorder, "take the pulse"):  # the pulse also carries the count of losses
                    ranks.append(rank_pulse(worker, now, timings.get(worker.rank)))
            failures = [time.monotonic() - worker.failed_at for worker in workers if worker.failed_at]
            measured: tuple[Table, ...] = ()
            with harmless(self._recorder, "read the measurements"):
                measured = self._measurements.recent(workers[0].round) if workers else ()
            is_last = keep and all(worker.exited for worker in workers)
            self._recorder.pulse(
                Pulse(
                    tuple(ranks),
                    kept=keep,
                    spent=time_spent(workers),
                    failed_ago=round(max(failures), 2) if failures else None,
                    health=health,
                    health_kept=keep_health,
                    measured=measured,
                    measured_kept=bool(measured) and is_last and self._measurements.is_detailed,
                    fingerprints=for_pulse(
                        item
                        for worker in workers
                        for item in worker.fingerprints.ready(worker.rank, worker.losses, now)
                    ),
                    round=workers[0].round if workers else 0,
                )
            )
