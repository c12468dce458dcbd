"""Leads a check: asks all nodes one thing after another, judges their answers and posts the result."""

import time
from collections.abc import Callable
from typing import TypeVar

import msgspec

from agent_plugin.doctor import checks
from agent_plugin.doctor.attendance import Attendance
from agent_plugin.doctor.meeting_store import MeetingStore
from agent_plugin.doctor.options import Options
from agent_plugin.doctor.pairing import next_groups
from agent_plugin.doctor.protocol import (
    SILENCE,
    Begin,
    Connect,
    Contacts,
    Finish,
    Posted,
    Prepare,
    Request,
    Time,
    poll_interval,
)
from agent_plugin.doctor.reports import Backend, Reports, Survey, Timing
from agent_plugin.doctor.result import Problem
from agent_plugin.membership.records import Records
from elasticboard.log import new_job_id
from elasticboard.system.stopwatch import Stopwatch

T = TypeVar("T")

ANSWER_WITHIN = 240.0  # seconds; every task has a shorter limit of its own, which says more


class Leader:
    """Runs the check for all nodes. The first node to join does this, besides taking part as a member."""

    def __init__(
        self, options: Options, meeting_store: MeetingStore, records: Records, known: Problem | None
    ) -> None:
        self._options, self._meeting_store, self._records, self._known = (
            options,
            meeting_store,
            records,
            known,
        )
        self._attendance = Attendance(records)
        self._names: dict[int, str] = {}  # by slot, of the nodes that still take part
        self._asked = 0
        self._reports = Reports(options.flags, options.endpoint, meeting_store.is_loopback)

    def lead(self, close_doors: Callable[[], object]) -> None:
        """Runs the check and posts its result. `close_doors` sends later nodes to the next check."""
        reports = self._reports
        self._names = self._attendance.gather(self._options)
        close_doors()
        slots = list(self._names)
        reports.came, reports.waited = sorted(self._names.values()), self._attendance.stopwatch.elapsed
        reports.foreign_store = (
            self._meeting_store.expects_doctor and not self._meeting_store.ends_with_check()
        )

        machines = {self._attendance.participants[slot].hello.machine for slot in slots}
        self._ask(Begin(dict(self._names), new_job_id("doctor"), len(machines) > 1))
        reports.surveys = self._answers(Survey)
        self._ask(Connect({node: survey.network for node, survey in reports.surveys.items()}))
        for node, contacts in self._answers(Contacts).items():
            reports.reaches[node], reports.logs[node] = contacts.reaches, contacts.log
        self._ask(Prepare({}))
        if not self._known:
            self._time_all_reduces()
        reports.clocks = {node: self._attendance.clock_offset(slot) for slot, node in self._names.items()}
        self._records.put("finish", Finish(checks.judge(reports, self._known), slots, len(self._names)))

    def _time_all_reduces(self) -> None:
        reports = self._reports
        nodes = checks.fit_to_time(reports)
        surveys = {node: reports.surveys[node] for node in nodes}
        backend: Backend = "nccl" if all(item.hardware.cuda.devices for item in surveys.values()) else "gloo"
        workers = {node: item.gpus_wanted if backend == "nccl" else 1 for node, item in surveys.items()}
        rounds = 0
        while groups := next_groups(nodes, rounds, reports):
            self._ask(Prepare(workers))
            self._ask(Time([group for group in groups if reports.dropped.keys().isdisjoint(group)], backend))
            answers = self._answers(Timing)
            for group in groups:
                # A timing with a node that has dropped out says nothing about its partner.
                both = [answers[node] for node in group if node in answers]
                if len(both) == len(group):
                    reports.timings.append(max(both, key=lambda timing: (timing.error, timing.seconds)))
            rounds += 1

    def _ask(self, request: Request) -> None:
        """Posts a request, and waits until every node has answered or is dropped."""
        self._records.put(f"request/{self._asked}", Posted(request))
        self._asked += 1
        waited, pending = Stopwatch(), set(self._names)
        while pending:
            time.sleep(poll_interval(len(self._names)))
            self._attendance.listen(list(self._names))
            for slot in sorted(pending):
                beat = self._attendance.participants[slot].beat
                if beat.answered >= self._asked:
                    pending.remove(slot)
                elif beat.error:
                    self._drop(slot, f"could not go on ({beat.error})")
                elif self._attendance.is_silent(slot):
                    self._drop(slot, f"fell silent for {SILENCE:g} s during the check")
                elif waited.elapsed > ANSWER_WITHIN:
                    self._drop(slot, f"did not finish a step of the check in {ANSWER_WITHIN:g} s")
            pending &= self._names.keys()

    def _answers(self, kind: type[T]) -> dict[str, T]:
        """Returns the answers to the latest request, in the order of the nodes' names."""
        answers = {}
        for slot, node in sorted(self._names.items(), key=lambda item: item[1]):
            try:
                data = self._records.store.get(f"answer/{self._asked - 1}/{slot}")
                answers[node] = msgspec.json.decode(data, type=kind)
            except msgspec.DecodeError:
                self._drop(slot, "gave an answer that cannot be read, as another elasticboard might")
        return answers

    def _drop(self, slot: int, reason: str) -> None:
        self._reports.dropped[self._names.pop(slot)] = reason
