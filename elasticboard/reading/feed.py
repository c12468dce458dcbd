"""Follows one job: reads its log once for all viewers, gives them its state, and sends their commands."""

import gc
import secrets
import threading
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from msgspec import structs

from elasticboard.diagnosis import JobState, diagnose, job_state
from elasticboard.events import Command, CommandResult, Finding, Verb
from elasticboard.log import Detail, JobClock, JobEntry, Log, LogError
from elasticboard.reading.curves import Measured
from elasticboard.reading.following import Follower
from elasticboard.reading.output import OutputPages
from elasticboard.reading.sources import Sources, open_source
from elasticboard.state import (
    Curves,
    HealthReading,
    Job,
    health_history,
    profile_refusal,
    result_of,
    save_for,
    save_registration,
    scale_moves,
    unavailable,
)

COMMAND_LIFETIME = 20.0  # seconds; what nobody has picked up by then would come as a surprise
RESULT_GRACE = 15.0  # seconds more for carrying it out and logging the result
IN_STEP = 2.0  # seconds; a job whose newest record is older, or in the future, may be on another clock
POLL = 0.1  # seconds, while waiting for a result


class CommandError(Exception):
    """A command was refused, or nobody answered. The message says why."""


@dataclass(frozen=True)
class Moment:
    """A job at one time. It never changes, so any thread may use it."""

    job: Job
    now: float  # on the job's clock
    follower: Follower | None = field(default=None, compare=False, repr=False)  # has what `job` leaves out

    @cached_property
    def findings(self) -> list[Finding]:
        """What diagnosis concludes about the job at this time."""
        # A large job's verdict makes many lists and no cycles, and each collection would visit them all.
        collecting = gc.isenabled()
        gc.disable()
        try:
            return diagnose(self.job, self.now)
        finally:
            if collecting:
                gc.enable()

    @cached_property
    def state(self) -> JobState:
        return job_state(self.job, self.findings, self.now)

    @property
    def finished(self) -> bool:
        return self.job.outcome(self.now) is not None

    @property
    def output(self) -> OutputPages:
        """The workers' stored output. Unlike the rest of a moment, it is read when it is asked for."""
        return self.follower.output if self.follower else OutputPages(None)

    def require_readable(self) -> None:
        """Raises LogError if the job's log has nothing but damaged lines."""
        if self.job.damaged and not self.job.writers:
            raise LogError(f"No line of job {self.job.id} can be read: all {self.job.damaged} are damaged.")

    def at(self, past: float) -> "Moment":
        """Returns the same job as it was at an earlier time."""
        job = self.follower.at(self.job, past) if self.follower else self.job.until(past)
        return Moment(job.as_past_of(self.job), past, self.follower)

    def with_round(self, number: int) -> "Moment":
        """Returns this moment with all the evidence of an old round, which a large job leaves out."""
        job = self.follower.with_round(self.job, number) if self.follower else self.job
        return self if job is self.job else Moment(job, self.now, self.follower)

    def health_history(self, node: str) -> list[HealthReading]:
        """Returns a node's readings in order. Of a large job, the older ones are a sample."""
        return health_history(
            self.job, node, self.follower.health_pulses(self.job, node) if self.follower else ()
        )

    def curves(
        self, ranks: Collection[int] | None = None, between: tuple[float, float] | None = None
    ) -> Curves:
        """Returns the job's curves up to this moment, thinned for a chart, with spikes and NaNs kept.

        They are over these ranks, or else over all; of a large job, over the ranks of some nodes. Two times
        in `between` give that stretch in more detail. A later call reads only what is new.
        """
        return self.follower.curves.curves(self.job, ranks, between) if self.follower else Curves()

    def measured(self, ranks: Collection[int] | None = None, prefix: str = "") -> Iterator[Measured]:
        """Yields every value in the log whose name begins so, in no order. That is slow for a large job."""
        return self.follower.curves.values(self.job, ranks, prefix) if self.follower else iter(())


def pick_job(entries: list[JobEntry], job: str | None, source: str) -> str:
    """Returns the id of the first entry, or of the one with this id or unique start of an id."""
    ids = list(dict.fromkeys(entry.id for entry in entries))
    if not ids:
        raise LogError(
            f"There is no job in {source}. Start one with `elasticboard run` or `elasticboard demo`."
        )
    if job is None or job in ids:
        return job or ids[0]
    matches = [known for known in ids if known.startswith(job)]
    if len(matches) != 1:
        listed = ", ".join((matches or ids)[:5])
        raise LogError(f"{job!r} names {len(matches) or 'no'} jobs in {source}. Try one of: {listed}.")
    return matches[0]


class Feed:
    """Follows one job's log and sends commands to the job.

    It is safe to share between threads, and has none of its own: callers decide when to read.
    """

    def __init__(self, log: Log, job: str, detail: Detail = "overview", *, replays: bool = True) -> None:
        """Follows a job. Without `replays` it keeps no past pulses or snapshots, to save memory on a node."""
        self.log = log
        self.job_id = job
        self._follower = Follower(log, job, detail, replays)
        self._lock = threading.Lock()
        self._read_at = float("-inf")
        self.clock = JobClock(log, job)
        self._moment = Moment(Job(job), self.clock.now())

    @classmethod
    def open(
        cls, source: Sources | None = None, job: str | None = None, detail: Detail = "overview"
    ) -> "Feed":
        """Opens one job of a log: the newest, or the one with this id or unique start of an id."""
        log = open_source(source)
        return cls(log, pick_job(log.jobs(), job, log.source), detail)

    def refresh(self, max_age: float = 0.0) -> Moment:
        """Returns the present, reading what is new unless that was done within `max_age` seconds."""
        with self._lock:
            if time.monotonic() - self._read_at >= max_age:
                job = self._follower.advance()
                self._moment = Moment(job, self.clock.now(), self._follower)
                if abs(self._moment.now - job.heard) > IN_STEP and not self._moment.finished:
                    self.clock.follow()
                    self._moment = Moment(job, self.clock.now(), self._follower)
                self._read_at = time.monotonic()
            return self._moment

    def send(
        self,
        verb: Verb,
        node: str = "",
        count: int = 0,
        *,
        origin: str,
        round: int | None = None,
        issued: float | None = None,
        lifetime: float = COMMAND_LIFETIME,
        ranks: tuple[int, ...] = (),
        steps: int = 0,
    ) -> Command:
        """Sends a command without waiting for it. Its result appears in the log.

        A button passes the `round` that it showed and the time, on the job's clock, of the click.
        """
        moment = self.refresh()
        if reason := unavailable(moment.job, verb, node, moment.now):
            raise CommandError(reason)
        parking = verb == "scale" and not moment.job.launcher
        parks, wakes = scale_moves(moment.job, count, moment.now) if parking else ((), ())
        command = Command(
            id=secrets.token_hex(6),
            verb=verb,
            expires=(moment.now if issued is None else issued) + lifetime,
            round=moment.job.round_number if round is None else round,
            node=node,
            count=count,
            origin=origin,
            job=self.job_id,
            parks=parks,
            wakes=wakes,
            ranks=ranks,
            steps=steps,
        )
        if verb == "profile" and (reason := profile_refusal(moment.job, command)):
            raise CommandError(reason)
        self.log.send(self.job_id, command)
        return command

    def wait(self, command: Command) -> CommandResult:
        """Waits for a command's logged result, done or refused, and returns it."""
        deadline = max(command.expires, self.clock.now()) + RESULT_GRACE
        while True:
            moment = self.refresh()
            if result := result_of(moment.job, command):
                return result
            if moment.finished:
                deadline = min(deadline, moment.now + 2)
            if moment.now > deadline:
                why = "the job has ended" if moment.finished else "no node answered"
                raise CommandError(f"{command.describe()} was not carried out: {why}.")
            time.sleep(POLL)

    def run(self, verb: Verb, node: str = "", count: int = 0, *, origin: str) -> CommandResult:
        """Sends a command, waits for it, and raises CommandError if it is refused."""
        result = self.wait(self.send(verb, node, count, origin=origin))
        if not result.done and result.command.round < result.round:
            # The caller looked at no round: the job moved on while the command was under way.
            result = self.wait(self.send(verb, node, count, origin=origin))
        if not result.done:
            raise CommandError(f"{result.command.describe()} was refused. {result.detail}")
        return self._wait_for_save(result) if verb == "save" else result

    def _wait_for_save(self, accepted: CommandResult) -> CommandResult:
        """Waits until the save has been made, and raises CommandError if it is not."""
        command = accepted.command
        registration = save_registration(self.refresh().job, command.round)
        # The time-out holds once for the end of a step and once for the function.
        deadline = self.clock.now() + COMMAND_LIFETIME + 2 * (registration.timeout if registration else 0)
        while True:
            moment = self.refresh()
            if save := save_for(moment.job, command):
                if save.outcome != "saved":
                    raise CommandError(f"{save.describe()}.")
                return structs.replace(accepted, detail=f"{save.describe()}.")
            if moment.finished or moment.job.round_number > command.round or moment.now > deadline:
                why = "no node said how it went" if moment.now > deadline else "the workers ended first"
                raise CommandError(f"No save on request: {why}.")
            time.sleep(POLL)
