"""Takes one node through a check: it joins, sends heartbeats, answers the leader and reads the result."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import msgspec

from agent_plugin.doctor.background import in_background
from agent_plugin.doctor.leader import Leader
from agent_plugin.doctor.meeting_store import CutOff, MeetingStore
from agent_plugin.doctor.network import machine_id
from agent_plugin.doctor.options import Options
from agent_plugin.doctor.protocol import (
    LEADER,
    SILENCE,
    Beat,
    Begin,
    Connect,
    Finish,
    Hello,
    Posted,
    Prepare,
    Time,
    poll_interval,
)
from agent_plugin.doctor.result import Problem, Result
from agent_plugin.doctor.tasks import Tasks
from agent_plugin.membership.interruptible import call_interruptibly
from agent_plugin.membership.records import STORE_ERRORS, Records
from elasticboard.system.stopwatch import Stopwatch

LEAVE_TIMEOUT = 10.0  # seconds for which the store's host waits for the others to read the result
RUN_AGAIN = "Look at the other nodes' output, and run the doctor again."


class _Abandoned(Exception):
    """The leader has fallen silent before the check began. It may be left over from an earlier one."""


def _late() -> CutOff:
    advice = "Start all nodes within --wait of each other, and count spares in --nnodes."
    return CutOff("The check began without this node.", advice)


class Member:
    """This node's part in a check. `known` is a problem that it met in connecting, for the result."""

    def __init__(
        self, options: Options, meeting_store: MeetingStore, tasks: Tasks, known: Problem | None = None
    ) -> None:
        self._options, self._meeting_store, self._tasks, self._known = options, meeting_store, tasks, known
        self._poll = poll_interval(options.flags.max_nodes)
        self._store_silence = Stopwatch()
        self._records = meeting_store.records
        self._readers = 0
        self._store_will_close = False

    def attend(self) -> Result:
        """Takes part in the check, and returns the result that all nodes get. Raises CutOff."""

        def check_store() -> None:
            if self._store_silence.elapsed > SILENCE:
                raise TimeoutError

        try:
            return call_interruptibly(self._attend, check_store)
        except (TimeoutError, *STORE_ERRORS):
            raise CutOff("The rendezvous stopped answering before the check was over.", RUN_AGAIN) from None
        except msgspec.DecodeError:
            advice = "Install the same version of elasticboard on every node."
            raise CutOff("What the other nodes say cannot be read.", advice) from None

    def part(self) -> None:
        """Leaves the check, and waits for a store that a doctor hosts to close, since the job needs its port.

        A job that started on one node while the doctors' store was still open would join that store, and
        lose it. So its host ends first, and the others wait for that.
        """

        def wait_until(is_over: Callable[[], bool], seconds: float) -> None:
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline and not is_over():
                time.sleep(self._poll)

        def part() -> None:
            self._records.add("done", 1)
            if self._meeting_store.is_host:
                wait_until(lambda: self._records.add("done", 0) >= self._readers, LEAVE_TIMEOUT)
            elif self._store_will_close:  # the call fails once it has
                wait_until(lambda: not self._meeting_store.ends_with_check(), 2 * LEAVE_TIMEOUT)

        with contextlib.suppress(TimeoutError, *STORE_ERRORS):
            in_background(part).result(2 * LEAVE_TIMEOUT)

    def _attend(self) -> Result:
        everyone = self._meeting_store.records
        while True:
            session = everyone.propose("session", 0)
            self._records = everyone.under(str(session))
            close_doors = partial(everyone.store.compare_set, "session", str(session), str(session + 1))
            slot = self._records.add("seats", 1) - 1
            self._records.put(f"hello/{slot}", Hello(self._options.node, machine_id()))
            leading = None
            if slot == LEADER:
                leader = Leader(self._options, self._meeting_store, self._records, self._known)
                leading = in_background(partial(leader.lead, close_doors))
            try:
                return self._follow(self._records, slot, leading)
            except _Abandoned:
                close_doors()

    def _follow(self, records: Records, slot: int, leading: Future[None] | None) -> Result:
        answered, error = 0, ""
        work: Future[object] | None = None
        lead: float | None = None
        leader_beat, leader_silence = None, Stopwatch()
        while True:
            records.put(f"beat/{slot}", Beat(time.time(), answered, lead, error))
            self._store_silence = Stopwatch()
            if (beat := records.get(f"beat/{LEADER}", Beat)) and beat != leader_beat:
                ahead = time.time() - beat.time
                lead = ahead if lead is None else min(lead, ahead)
                leader_beat, leader_silence = beat, Stopwatch()
            if leading and leading.done():
                leading.result()  # raises what has gone wrong there
            if finish := records.get("finish", Finish):
                if slot not in finish.slots:
                    raise _late()
                self._readers, self._store_will_close = finish.readers, self._meeting_store.ends_with_check()
                return finish.result
            if work and work.done() and not error:
                if failure := work.exception():
                    error = f"{type(failure).__name__}: {failure}"
                else:
                    records.put(f"answer/{answered}/{slot}", work.result())
                    answered, work = answered + 1, None
                continue
            if not work and (posted := records.get(f"request/{answered}", Posted)):
                work = in_background(self._task(posted, answered, slot))
            if leader_silence.elapsed > SILENCE:
                if not answered and not work:
                    raise _Abandoned
                leader = records.get(f"hello/{LEADER}", Hello)
                raise CutOff(f"{leader and leader.name}, which led the check, fell silent.", RUN_AGAIN)
            time.sleep(self._poll)

    def _task(self, posted: Posted, number: int, slot: int) -> Callable[[], object]:
        match request := posted.request:
            case Begin() if slot not in request.names:
                raise _late()
            case Begin():
                return partial(self._tasks.begin, request, slot)
            case Connect():
                return partial(self._tasks.connect, request)
            case Prepare():
                return partial(self._tasks.prepare, request)
            case Time():
                return partial(self._tasks.time, request, number, self._records)
