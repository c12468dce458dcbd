"""Finds the checkpoint that a resubmitted job resumes from among the saves of the log's earlier jobs.

The result goes into this job's own log, so that its verdict outlasts the earlier job's.
"""

import contextlib
import os
import threading
from collections import deque
from typing import NamedTuple

from msgspec.structs import replace

from agent_plugin.monitor.safety import harmless
from agent_plugin.probe import contract
from elasticboard import events as ev
from elasticboard.log import Log, LogError, Recorder
from elasticboard.reading.feed import Feed
from elasticboard.state import Job, job_step

MOST_JOBS = 8  # the newest; reading a large one takes about a second
MOST_WAITING = 64  # loads; a script may read thousands of data files before its first step
CLOCK_SLACK = 60.0  # seconds by which a file server's clock may be ahead of the job's


class Saved(NamedTuple):
    event: ev.EarlierSave
    ended: float


def _saves_of(job: Job) -> dict[str, Saved]:
    """Returns the latest save of each path that rank 0 has completed and knows the loss of."""
    found = {}
    for round in job.rounds:
        for save in round.saves():
            began = save.began
            if not save.rank and save.ended and save.outcome == "ok" and began.loss:
                step = job_step(job, round, began.step, began.time)
                event = ev.EarlierSave(save.path, job.id, step, round.world_size, began.loss)
                found[save.path] = Saved(event, save.ended.time)
    return found


def saves_before(log: Log, job_id: str, script: str) -> dict[str, Saved]:
    """Returns, by real path, what the latest other jobs of this script have saved."""
    found: dict[str, Saved] = {}
    for entry in reversed([entry for entry in log.jobs() if entry.id != job_id][:MOST_JOBS]):
        with contextlib.suppress(LogError):  # such as another user's
            job = Feed(log, entry.id, replays=False).refresh().job
            if job.config and job.config.script == script:
                # A link such as `latest.pt` may by now lead to a later file than it did.
                saves = sorted(_saves_of(job).items(), key=lambda item: item[1].ended)
                found |= {os.path.realpath(path): saved for path, saved in saves}
    return found


def save_of(path: str, saves: dict[str, Saved]) -> ev.EarlierSave | None:
    """Returns the save that has written this file, unless something has changed it since."""
    with contextlib.suppress(OSError):
        saved = saves.get(os.path.realpath(path))
        if saved and os.stat(path).st_mtime <= saved.ended + CLOCK_SLACK:
            return replace(saved.event, path=path)
    return None


class EarlierSaves:
    """Looks rank 0's loads up on a thread of its own, since a log or a checkpoint's mount may hang."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._saves: dict[str, Saved] | None = None
        self._waiting: deque[ev.CheckpointEnded] = deque(maxlen=MOST_WAITING)
        self._lock = threading.Lock()
        self._is_working = False
        self._is_on = contract.METRICS not in contract.switched_off()

    def note(self, event: ev.Event) -> None:
        """Takes any event of a worker's, and begins the search if rank 0 has loaded training state."""
        if not isinstance(event, ev.CheckpointEnded) or event.rank or event.content == "other":
            return
        if (event.op, event.outcome) != ("load", "ok") or not event.path or not self._is_on:
            return
        with self._lock:
            self._waiting.append(event)
            if not self._is_working:
                threading.Thread(target=self._work, name="elasticboard-earlier-saves", daemon=True).start()
                self._is_working = True

    def _next(self) -> ev.CheckpointEnded | None:
        with self._lock:
            self._is_working = bool(self._waiting)
            return self._waiting.popleft() if self._waiting else None

    def _work(self) -> None:
        recorder = self._recorder
        while load := self._next():
            with harmless(recorder, "read the earlier jobs' checkpoints"):
                if self._saves is None:
                    self._saves = {}  # so that a log which cannot be read is tried only once
                    starts = (item for item in recorder.recent() if isinstance(item, ev.NodeStarted))
                    script = next((item.script for item in starts), "")
                    with contextlib.suppress(LogError):
                        self._saves = saves_before(recorder.log, recorder.job or "", script)
                if event := save_of(load.path, self._saves):
                    recorder.emit(replace(event, round=load.round))
