"""Doctors as threads around one store, with tasks that answer at once."""

import socket
import threading
from dataclasses import replace

import pytest

from agent_plugin.doctor import attendance, leader, meeting_store, member, options
from agent_plugin.doctor.background import in_background
from agent_plugin.doctor.meeting_store import CutOff, MeetingStore, open_store
from agent_plugin.doctor.protocol import Beat, Contacts, Hello
from agent_plugin.doctor.reports import Timing
from benchmarks.nodes import free_port
from tests.doctor.reports import healthy
from tests.waiting import wait_for

REPORTS = healthy()
FLAGS = ["--nnodes=3", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:1"]


class Answers:
    def __init__(self, node):
        self.node = node

    def begin(self, request, slot):
        return REPORTS.surveys[self.node]

    def connect(self, request):
        reaches = tuple(item for item in REPORTS.reaches[self.node] if item.peer in request.networks)
        return Contacts(reaches, REPORTS.logs[self.node])

    def prepare(self, request):
        pass

    def time(self, request, number, records):
        return Timing(
            next((group for group in request.groups if self.node in group), ()), "nccl", 2**28, 0.01
        )


@pytest.fixture
def place(monkeypatch):
    monkeypatch.setattr(attendance, "SPARES_WAIT", 0.0)
    return meeting_store.private_store()


def come(place, node, tasks=None, flags=FLAGS):
    chosen = replace(options.parse(flags), node=node)
    return in_background(member.Member(chosen, place, tasks or Answers(node)).attend)


def result_of(*doctors):
    first, *others = (doctor.result(90) for doctor in doctors)
    assert others == [first] * len(others)
    return first


def problem_of(result):
    (problem,) = (problem for check in result.checks for problem in check.problems)
    return problem


def test_a_store_that_outlives_a_check_serves_the_next(place):
    for _ in range(2):
        result = result_of(*(come(place, node) for node in REPORTS.came))
        assert (result.verdict, result.nodes, len(result.timings)) == ("fit", REPORTS.came, 3)


def test_a_node_that_does_not_come_is_reported(place):
    result = result_of(come(place, "ann", flags=[*FLAGS, "--wait=0.1"]))
    assert (result.verdict, problem_of(result).summary[:22]) == ("incomplete", "Only 1 of 3 nodes came")


def leave_a_slot(place, name):
    records = place.records.under("0")
    slot = records.add("seats", 1) - 1
    records.put(f"hello/{slot}", Hello(name, "machine"))
    records.put(f"beat/{slot}", Beat(1.0))


def test_the_slot_of_a_doctor_that_was_stopped_does_not_count(place):
    first = come(place, "ann")
    wait_for(lambda: place.records.under("0").add("seats", 0), "the leader")
    leave_a_slot(place, "bob")
    assert result_of(first, come(place, "bob"), come(place, "cat")).nodes == REPORTS.came


def test_a_leader_that_was_stopped_is_replaced(place, monkeypatch):
    monkeypatch.setattr(member, "SILENCE", 3.0)
    leave_a_slot(place, "ann")
    assert result_of(*(come(place, node) for node in REPORTS.came)).verdict == "fit"


def test_a_task_that_blocks_or_raises_drops_only_its_node(place, monkeypatch):
    released = threading.Event()

    class Blocks(Answers):
        def connect(self, request):
            monkeypatch.setattr(leader, "ANSWER_WITHIN", 3.0)
            released.wait()

    class Raises(Answers):
        def begin(self, request, slot):
            raise OSError("too many open files")

    result = result_of(
        come(place, "ann"), come(place, "bob", Blocks("bob")), come(place, "cat", Raises("cat"))
    )
    released.set()
    assert result.verdict == "incomplete"
    assert [problem.summary for problem in result.checks[0].problems] == [
        "cat could not go on (OSError: too many open files).",
        "bob did not finish a step of the check in 3 s.",
    ]


def test_a_store_that_hangs_cuts_the_node_off(monkeypatch):
    monkeypatch.setattr(member, "SILENCE", 0.1)
    released = threading.Event()

    class Frozen:
        def propose(self, key, value):
            released.wait()
            raise ConnectionError

    with pytest.raises(CutOff) as raised:
        come(MeetingStore(None, Frozen()), "ann").result(90)
    released.set()
    assert "stopped answering" in raised.value.summary


def test_a_port_that_is_closed_or_taken():
    def trouble(port, node_rank):
        params = options.parse(["--nnodes=2", f"--master-port={port}"]).rendezvous
        with pytest.raises(CutOff) as raised:
            open_store(params, node_rank, wait=0.1)
        return raised.value.severity, raised.value.summary

    severity, summary = trouble(free_port(), node_rank=1)
    assert (severity, summary.endswith("nothing is listening there yet.")) == ("incomplete", True)
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        assert trouble(port, node_rank=0) == ("failed", f"Another program has the rendezvous's port {port}.")


def test_in_etcd_the_doctors_keep_clear_of_the_jobs_keys(shared_etcd):
    from elasticboard.etcd import Client, parse_address

    flags = ["--nnodes=3", "--rdzv-backend=etcd3", f"--rdzv-endpoint={shared_etcd.endpoints}"]
    flags += ["--rdzv-id=long", "--rdzv-conf=key_prefix=checked"]
    places = [meeting_store.open_store(options.parse(flags).rendezvous, None, 60) for _ in REPORTS.came]
    doctors = [come(place, node, flags=flags) for place, node in zip(places, REPORTS.came, strict=True)]
    assert result_of(*doctors).verdict == "fit"
    client = Client(parse_address(shared_etcd.endpoints, {}), 10)
    found, _ = client.scan(b"/checked/")
    assert {tuple(item.key.split(b"/")[2:4]) for item in found} == {(b"long", b"doctor")}
    assert all(item.lease for item in found)
    client.close()
    for place in places:
        place.store.leave()
