"""Writes to a log from a background thread, so that callers never wait for it."""

import secrets
import shlex
import tempfile
import threading
from collections import deque
from typing import TypeVar

from msgspec.structs import replace

from elasticboard.events import (
    ClockSkewed,
    Event,
    Measurements,
    NodeStarted,
    Pulse,
    Record,
    RoundStarted,
    TrainingBegan,
    WorkerStarted,
)
from elasticboard.log.clock import TICK, JobClock
from elasticboard.log.directory import DirectoryLog
from elasticboard.log.failure import CallTracker
from elasticboard.log.mounts import INSTEAD, object_store_problem
from elasticboard.log.names import safe_name
from elasticboard.log.protocol import Log, StreamDeleted, Writer
from elasticboard.log.recent import RecentRecords
from elasticboard.system.stderr import warn

R = TypeVar("R", bound=Record)

QUEUE_LIMIT = 5_000  # records; hours of an ordinary node's output, a few megabytes
MEASUREMENTS_LIMIT = 1_000  # records in the queue, past which measurements leave the room to events
RETRY_AFTER = 1.0  # seconds


class Recorder:
    """Stamps records and hands them to a thread of its own.

    A log that is full, gone or blocking costs observations, which are counted, and nothing else.
    Records wait in memory until `attach` names the job. The latest ones stay there, for diagnosis.
    """

    def __init__(self, log: Log, node: str) -> None:
        self.log = log
        self.node = node
        self.writer = f"{safe_name(node or 'launcher')}.{secrets.token_hex(3)}"
        self.job: str | None = None
        self.round = 0
        self.dropped = 0
        self.clock = JobClock(log)
        self.calls = CallTracker("unwritable")
        self.told_outage = False
        self._recent = RecentRecords()
        self._first_refused: int | None = None  # the sequence number at which the queue overflowed
        self._logged_offset = 0.0
        self._seq = 0
        self._queue: deque[Record] = deque()
        self._latest: Pulse | None = None
        self._early: list[Record] | None = []  # written again if the job turns out to be another
        self._written = 0
        # Of those written: what a reader needs to follow the current round.
        self._essential: list[Record] = []
        self._busy = False
        self._closed = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="elasticboard-recorder", daemon=True)
        self._thread.start()

    def attach(self, job: str, final: bool = True) -> None:
        """Names the job. Until a `final` call, another id moves this stream there."""
        with self._changed:
            if self._early is None:
                return
            if job != self.job:
                self.job, self._queue = job, deque(self._early)
            if final:
                self._early = None
            self._changed.notify_all()

    def emit(self, *events: Event) -> None:
        """Queues events.

        Snapshots that come together are stored together, and what they have in common once.
        """
        with self._changed:
            for event in events:
                stamped = self._stamp(event)
                self._recent.add(stamped)
                self._enqueue(stamped)

    def pulse(self, pulse: Pulse) -> None:
        """Publishes the latest pulse, and queues it for the history too if it is `kept`."""
        with self._changed:
            self._latest = pulse = self._stamp(replace(pulse, dropped=self.dropped))
            self._recent.add(replace(pulse, kept=False))
            if pulse.kept:
                self._enqueue(pulse.for_history())
            self._changed.notify_all()

    def measure(self, record: Measurements) -> None:
        """Queues a piece of the node's curves."""
        with self._changed:
            if len(self._queue) < MEASUREMENTS_LIMIT:
                self._enqueue(self._stamp(record))
            else:
                self.dropped += 1

    def recent(self, after: int = 0) -> list[Record]:
        """Returns the latest records past a sequence number, whether or not they have been written."""
        with self._changed:
            return [self._on_job_clock(record) for record in self._recent.after(after)]

    def tell_outage(self, why: str) -> None:
        """Tells the user that the log cannot be written. Only the first call does, as storage may flap."""
        if not self.told_outage:
            self.told_outage = True
            warn(
                f"Cannot write to {self.log.source}: {why}. Training and diagnosis go on; "
                f"up to {QUEUE_LIMIT} records are kept until the log is back."
            )

    def flush(self, timeout: float) -> bool:
        """Waits until all is written, but no longer than `timeout` seconds. Returns whether it is."""
        with self._changed:
            return self._changed.wait_for(lambda: not (self._busy or self._has_work()), timeout)

    def close(self, timeout: float = 2.0) -> None:
        """Flushes and stops the thread. Records that cannot be written go to a temporary folder."""
        flushed = self.flush(timeout)
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            self._requeue_latest()
            unwritten = [self._on_job_clock(record) for record in self._queue]
        if flushed:
            self._thread.join(timeout)
        elif unwritten and self.job:
            self._set_aside(self.job, unwritten)

    def _set_aside(self, job: str, records: list[Record]) -> None:
        try:
            folder = tempfile.mkdtemp(prefix="elasticboard-unwritten-")
            # Under a name of their own, so that copying them replaces nothing.
            DirectoryLog(folder).writer(job, f"{self.writer}.late").append(records)
            where = f"They are in {folder}."
            if isinstance(self.log, DirectoryLog):
                source, target = shlex.quote(f"{folder}/{job}"), shlex.quote(self.log.source)
                where += f" When it is back, add them on this host: cp -rn {source} {target}/"
        except OSError:
            where = "They are lost."
        warn(f"{len(records):,} records never reached the log. {where}")

    def _stamp(self, record: R) -> R:
        self._seq += 1
        return replace(
            record,
            time=round(self.clock.local(), 3),
            node=self.node,
            writer=self.writer,
            seq=self._seq,
            round=record.round or self.round,
        )

    def _enqueue(self, record: Record) -> None:
        if self._first_refused or len(self._queue) >= QUEUE_LIMIT:
            self._first_refused = self._first_refused or record.seq
            self.dropped += 1
            return
        self._queue.append(record)
        if self._early is not None and len(self._early) < QUEUE_LIMIT:
            self._early.append(record)
        self._changed.notify_all()

    def _requeue_latest(self) -> None:
        """Queues the latest of the events that a full queue refused: they tell how the trouble ended."""
        if self._first_refused:
            refused = [
                item for item in self._recent.after(self._first_refused - 1) if isinstance(item, Event)
            ]
            self._queue.extend(refused)
            self.dropped -= len(refused)
            self._first_refused = None

    def _has_work(self) -> bool:
        return self.job is not None and bool(self._queue or self._latest)

    def _on_job_clock(self, record: R) -> R:
        offset = self.clock.offset
        return replace(record, time=round(record.time + offset, 3)) if offset else record

    def _note_written(self, record: Record) -> None:
        self._written += 1
        if isinstance(record, RoundStarted):
            self._essential = [item for item in self._essential if isinstance(item, NodeStarted)]
        if isinstance(record, NodeStarted | RoundStarted | WorkerStarted | TrainingBegan):
            self._essential.append(record)

    def _begin_again(self, queue: deque[Record]) -> None:
        """Queues again what a reader needs to follow the current round, after the log was deleted."""
        with self._changed:
            lost = self._written - len(self._essential)
            queue.extendleft(reversed(self._essential))
            self.dropped += lost
            self._written, self._essential = 0, []
        warn(f"The log in {self.log.source} was deleted, with {lost:,} records. It begins again.")

    def _check_mount(self) -> None:
        if isinstance(self.log, DirectoryLog) and (problem := object_store_problem(self.log.source)):
            warn(f"{problem} {INSTEAD}")

    def _run(self) -> None:
        stream: Writer | None = None
        stream_job, mount_checked = None, False
        while True:
            with self._changed:
                self._busy = False
                self._changed.notify_all()
                self._changed.wait_for(
                    lambda: self._closed or self._has_work(), TICK if self.clock.keeps else None
                )
                if self._closed or self.job is None:
                    return
                job, queue, records, latest = self.job, self._queue, list(self._queue), self._latest
                self._busy, self._latest = True, None
            self.calls.begin()
            try:
                if not mount_checked:
                    mount_checked = True
                    self._check_mount()
                if stream is None or job != stream_job:
                    if stream is not None:
                        stream.discard()
                    stream, stream_job = self.log.writer(job, self.writer), job
                    self._written, self._essential = 0, []
                self.clock.tend(job)
                if self.clock.offset != self._logged_offset:
                    self._logged_offset = self.clock.offset
                    self.emit(ClockSkewed(-self.clock.offset))
                stream.append([self._on_job_clock(record) for record in records])
                with self._changed:
                    for _ in records:
                        self._note_written(queue.popleft())
                    if len(self._queue) < QUEUE_LIMIT:
                        self._requeue_latest()
                if latest:
                    stream.publish(self._on_job_clock(latest))
                self.calls.succeed()
            except StreamDeleted:
                self._begin_again(queue)
            except Exception as error:  # watching must not harm training
                self.calls.fail(error)
                self.tell_outage(str(error).rstrip("."))
                with self._changed:
                    self._latest = self._latest or latest
                    self._changed.wait_for(lambda: self._closed, RETRY_AFTER)
