"""Logs an observer's node and its rounds. Having no rendezvous, such nodes find each other in the log."""

import contextlib
import threading
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from concurrent.futures import Future
from typing import TypeVar

from agent_plugin.monitor.safety import harmless
from agent_plugin.observer.command import global_address
from agent_plugin.observer.placement import World
from agent_plugin.reporting.reporter import Reporter
from agent_plugin.startup.identity import launch_key
from elasticboard import events as ev
from elasticboard.log import LogError, Recorder, new_job_id
from elasticboard.log.inbox import Inbox
from elasticboard.reading.feed import Moment
from elasticboard.state import Round, refusal, result_of

T = TypeVar("T")

LOG_TIMEOUT = 3.0  # seconds for the log to answer; then this node goes by what it knows itself
LAST_WRITES = 2.0  # seconds by which a log that does not answer may hold up an exit
RENEW_EVERY = 1.0  # seconds
POLL = 0.2  # seconds between checks for commands
SUCCESSION_EVERY = 3.0  # seconds between a troubled node's checks that somebody leads


def round_to_join(latest: Round | None, own: int, world: World, pids: Mapping[int, int], host: str) -> int:
    """Returns the number of the round that these workers belong to.

    Launchers share no count of rounds. The newest is ours if we are new to it and fit in.

    `own` is this node's last round, and `pids` are its workers by rank.
    """
    if not latest or latest.number <= own:
        return own + 1
    known = {rank: (worker.host, worker.pid) for rank, worker in latest.workers.items()}
    taken = any(known.get(rank, (host, pid)) != (host, pid) for rank, pid in pids.items())
    fits = latest.world_size == world.size and not taken
    return latest.number if fits else latest.number + 1


def _call_with_timeout(seconds: float, ask: Callable[[], T]) -> T | None:
    """Returns what `ask` returns, or None if that takes longer than `seconds`."""
    answer: Future[T] = Future()
    threading.Thread(target=lambda: answer.set_result(ask()), name="elasticboard-log", daemon=True).start()
    with contextlib.suppress(futures.TimeoutError):
        return answer.result(seconds)
    return None


class ObserverNode:
    """Names the job and its rounds, decides who reports, and answers `stacks` and `profile`."""

    def __init__(
        self,
        recorder: Recorder,
        reporter: Reporter,
        name: str,
        mode: ev.Mode,
        troubled: Callable[[], bool],
        take_stacks: Callable[[], None],
        profile: Callable[[ev.Command], None] | None = None,
    ) -> None:
        self._recorder = recorder
        self._reporter = reporter
        self._name = name
        self._mode = mode
        self._troubled = troubled
        self._take_stacks = take_stacks
        self._profile = profile
        self._own = self._job = new_job_id(name)
        self._launch_keys: list[str] = []
        self._world_key: str | None = None
        self._settled = self._left = False
        self._claiming = threading.Lock()
        self._placement: ev.RoundStarted | None = None
        self._inbox = Inbox(recorder)

    def open(self, keys: list[str]) -> None:
        """Shows this node in the log before it has ranks, in one job with those that share a key."""
        self._launch_keys = keys
        if not keys:
            self._recorder.attach(self._own, final=False)
        for name, loop in (("claims", self._run_claims), ("commands", self._run_commands)):
            threading.Thread(target=loop, name=f"elasticboard-{name}", daemon=True).start()

    def moment(self) -> Moment | None:
        """Returns the job as the log has it now, or None if the log does not answer in time."""
        return _call_with_timeout(LOG_TIMEOUT, lambda: self._reporter.moment(patience=LOG_TIMEOUT))

    def join(self, world: World, alone: bool, key: str | None = None) -> Moment | None:
        """Settles the job's id for a new round, and returns the job as the log has it.

        `key` outlasts the round.
        """
        if key and key not in self._launch_keys:
            self._launch_keys = [key, *self._launch_keys]
        if alone and not key:
            if not self._settled:
                self._job, self._settled = self._own, True
            self._recorder.attach(self._job)
            return None
        place = global_address(world.master) or self._name
        stale, self._world_key = self._world_key, launch_key(self._mode, place, world.run_id, world.size)
        _call_with_timeout(
            LOG_TIMEOUT, lambda: self._claim(release=[stale] if stale and stale != self._world_key else [])
        )
        if not self._recorder.job:  # the log hangs, and this node is to be diagnosed from memory
            self._recorder.attach(self._job, final=False)
        return self.moment()

    def start_round(self, round: int, placement: ev.RoundStarted) -> None:
        """Logs this node's ranks in a round. The node with rank 0 reports for the job."""
        self._recorder.round, self._placement = round, placement
        self._recorder.emit(placement)
        self._lead(0 in placement.ranks)

    def close(self, exited: ev.NodeExited) -> bool:
        """Logs this node's exit, and returns whether everything has reached the log."""
        self._left = True
        self._recorder.attach(self._job)
        self._recorder.emit(exited)
        _call_with_timeout(1.0, lambda: self._claim(release=self._keys))
        return self._recorder.flush(LAST_WRITES)

    @property
    def _keys(self) -> list[str]:
        return [*self._launch_keys, *filter(None, [self._world_key])]

    def _lead(self, leads: bool) -> None:
        self._reporter.begin_round(self._recorder.round, (lambda cause: None) if leads else None)

    def _claim(self, release: list[str]) -> None:
        """Releases these keys, and claims or renews this node's own for the job's id.

        Each key's answer is the next one's proposal, and the world's key decides.
        """
        log, final = self._recorder.log, self._world_key is not None
        with self._claiming:
            with contextlib.suppress(OSError, LogError):  # the recorder says what is wrong with the log
                for key in release:
                    log.release(key)
                for key in () if self._left else self._keys:
                    job = log.claim(key, self._job)
                    if not self._settled:
                        self._job = job
                    elif job != self._job and self._world_key:  # so that a node which comes later finds us
                        log.release(key)
                        log.claim(key, self._job)
            self._settled = self._settled or final
            self._recorder.attach(self._job, self._settled)

    def _run_claims(self) -> None:
        while not self._left:
            with harmless(self._recorder, "find the other nodes"):
                if self._keys:
                    self._claim(release=[])
            time.sleep(RENEW_EVERY)

    def _run_commands(self) -> None:
        checked = time.monotonic()
        while not self._left:
            time.sleep(POLL)
            with harmless(self._recorder, "read commands"), contextlib.suppress(LogError):
                commands = self._inbox.poll()
                if commands or (self._troubled() and time.monotonic() - checked > SUCCESSION_EVERY):
                    checked = time.monotonic()
                    self._answer(commands)

    def _answer(self, commands: list[ev.Command]) -> None:
        if not (moment := self._reporter.moment()):
            return
        job, states = moment.job, moment.job.node_states(moment.now)
        placements = (
            sorted(job.round.placements.values(), key=lambda placement: placement.ranks) if job.round else []
        )
        present = [
            name
            for name in (*(placement.node for placement in placements), *states)
            if states[name] in ("active", "waiting")
        ]
        first = present[:1] == [self._recorder.node]
        if self._placement and self._recorder.round == job.round_number and not self._left:
            self._lead(first or 0 in self._placement.ranks)
        taken = False  # one snapshot answers all the requests that were read together
        for command in commands:
            reason = refusal(job, command, moment.now) or (None if job.round else "No workers are running.")
            if not reason and command.verb == "profile" and self._profile:
                self._profile(command)
            elif not reason and not taken:
                taken = True
                self._take_stacks()
            if first and not result_of(job, command):
                self._recorder.emit(ev.CommandResult(command, done=not reason, detail=reason or ""))
