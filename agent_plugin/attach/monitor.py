"""Samples a job's ranks on this host, and writes the log as a node monitor does."""

import contextlib
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from agent_plugin.attach.choice import family, placed
from agent_plugin.attach.discovery import LocalJob, survey
from agent_plugin.attach.sampling import SampledRank
from agent_plugin.monitor import evidence
from agent_plugin.monitor.outside import is_alive
from agent_plugin.monitor.pulses import rank_pulse
from agent_plugin.observer.command import int_or
from agent_plugin.observer.errors import CannotObserve
from agent_plugin.observer.node import ObserverNode, round_to_join
from agent_plugin.observer.placement import World, round_started
from agent_plugin.reporting.reporter import Reporter
from elasticboard import events as ev
from elasticboard.events.pulses import KEPT_AT_LEAST_EVERY
from elasticboard.log import Recorder

EAGER = 10.0  # seconds of frequent samples after attaching; py-spy costs 0.1 s of a core a rank
EAGER_PAUSE = 0.2  # seconds between samples
DUTY = 0.1  # the share of the time spent sampling after that
PAUSE_MOST = 4.0  # seconds; a node that is silent for longer shows as stale
CALM_IDLE = 5.0  # seconds out of communication before a stack is logged, once the first samples are over
FIRST_STACK_WITHIN = 20.0  # seconds; the stack of a rank that is importing often cannot be read
SEARCH_EVERY = 2.0  # seconds between searches for ranks that are missing


class AttachMonitor:
    """Does the node monitor's work for ranks that have no probe."""

    def __init__(self, recorder: Recorder, job: LocalJob, name: str) -> None:
        self._recorder = recorder
        self._job = job
        self._ranks: dict[int, SampledRank] = {}
        self._launcher: psutil.Process | None = None
        with contextlib.suppress(psutil.Error):
            self._launcher = psutil.Process(job.launcher)
        self._sampling = threading.Lock()
        self._pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "elasticboard-spy")
        self._began = self._searched = time.monotonic()
        self._kept = self._cost = 0.0
        # Every host prints the verdict for itself, so the reporter only logs it.
        self.reporter = Reporter(recorder, self, "report", say=lambda text: None)
        self.node = ObserverNode(
            recorder, self.reporter, name, "attach", lambda: self.troubled, lambda: self.sample("request")
        )

    @property
    def troubled(self) -> bool:
        """Whether some rank has waited in a communication for long."""
        return any(rank.pace.tick.waiting and rank.stalled_on() for rank in list(self._ranks.values()))

    @property
    def over(self) -> bool:
        """Whether no rank is left, and no launcher that could start others."""
        restarting = self._launcher and is_alive(self._launcher) and "LOCAL_RANK" in self._job.placement
        return not restarting and not self._live()

    @property
    def pause(self) -> float:
        """The seconds to wait before the next sample."""
        eager = time.monotonic() - self._began < EAGER
        return EAGER_PAUSE if eager else min(max(1.0, self._cost / DUTY), PAUSE_MOST)

    def begin(self) -> None:
        """Takes the first samples and logs the round. Raises, with nothing logged, if no rank can be read."""
        ranks, deadline = self._sampled(self._job, 0), time.monotonic() + FIRST_STACK_WITHIN
        while not any(rank.seen for rank in ranks.values()):
            if time.monotonic() > deadline or not any(rank.alive for rank in ranks.values()):
                first = ranks[min(ranks)]
                raise CannotObserve(f"py-spy cannot read process {first.pid}: {first.unreadable}.")
            time.sleep(EAGER_PAUSE)
            ranks = self._sampled(self._job, 0)
        self._begin_round(self._job, ranks)
        self.node.open([])

    def sample(self, reason: evidence.Reason = "stall") -> None:
        """Samples every live rank, logs what is due, and searches for missing ranks."""
        with self._sampling:
            began, live = time.monotonic(), self._live()
            list(self._pool.map(SampledRank.sample, live))
            self._recorder.emit(
                *filter(None, self._pool.map(lambda rank: self._snapshot(rank, reason), live))
            )
            self._pulse(live)
            self._cost = time.monotonic() - began
            if len(live) < self._job.local_count and began - self._searched > SEARCH_EVERY:
                self._search()

    def _live(self) -> list[SampledRank]:
        return [rank for rank in list(self._ranks.values()) if rank.alive]

    def _sampled(self, job: LocalJob, round: int) -> dict[int, SampledRank]:
        ranks = {rank: SampledRank(python, round, rank, job.script) for rank, python in job.ranks.items()}
        list(self._pool.map(SampledRank.sample, ranks.values()))
        return ranks

    def _snapshot(self, rank: SampledRank, reason: evidence.Reason) -> ev.Snapshot | None:
        now, waiting = time.monotonic(), rank.pace.tick.waiting
        calm = not waiting and now - self._began > EAGER and now - rank.pace.moved < CALM_IDLE
        if not rank.seen or (reason == "stall" and (calm or not rank.needs_evidence(now))):
            return None
        resting = not waiting and now - rank.pace.stack_changed >= 1
        return evidence.snapshot(rank, reason, rank.answer(resting or reason == "request"), "", now)

    def _pulse(self, live: list[SampledRank]) -> None:
        now = time.monotonic()
        keep = now - self._kept >= min(KEPT_AT_LEAST_EVERY, max(1.0, (now - self._began) / 60))
        if keep:
            self._kept = now
        for rank in live:
            rank.sample_memory(now)
        self._recorder.pulse(ev.Pulse(tuple(rank_pulse(rank, now) for rank in live), kept=keep))

    def _search(self) -> None:
        """Looks for ranks that were still starting, or for those of a restart."""
        jobs = survey(family(self._launcher)).jobs if self._launcher else []
        self._searched = time.monotonic()
        if not (job := next((job for job in jobs if job.script == self._job.script), None)):
            return
        with contextlib.suppress(CannotObserve):
            job = placed(job, self._job.offset, None if job.numbered else self._job.size)
            new = [
                rank
                for rank, one in job.ranks.items()
                if rank not in self._ranks or self._ranks[rank].pid != one.pid
            ]
            if new and not self._live():
                self._begin_round(job, self._sampled(job, 0))
            elif added := set(new) - self._ranks.keys():
                ranks = self._sampled(job, self._recorder.round)
                self._add_ranks(job, self._recorder.round, {rank: ranks[rank] for rank in added})

    def _begin_round(self, job: LocalJob, ranks: dict[int, SampledRank]) -> None:
        world = World.of(job.size or 0, job.placement)
        moment = self.node.join(world, alone=job.local_count >= world.size)
        pids = {rank: worker.pid for rank, worker in ranks.items()}
        latest = moment.job.round if moment else None
        self._ranks, self._began = {}, time.monotonic()
        self._add_ranks(
            job, round_to_join(latest, self._recorder.round, world, pids, socket.gethostname()), ranks
        )

    def _add_ranks(self, job: LocalJob, round: int, ranks: dict[int, SampledRank]) -> None:
        self._job, self._ranks = job, self._ranks | ranks
        restarts = int_or(job.placement.get("TORCHELASTIC_RESTART_COUNT"), 0)
        places = sorted({*job.expected, *self._ranks})
        self.node.start_round(
            round, round_started(World.of(job.size or 0, job.placement), places, job.placement, restarts)
        )
        for rank, worker in sorted(ranks.items()):
            worker.round = round
            local = int_or(job.ranks[rank].placement.get("LOCAL_RANK"), places.index(rank))
            self._recorder.emit(ev.WorkerStarted(rank, local, worker.pid, socket.gethostname()))
