"""When a node with a silent agent is lost, and when workers are killed."""

import os
import signal
import subprocess
from types import SimpleNamespace

import pytest

from agent_plugin.membership import responder
from agent_plugin.membership.decision import Budget, Cause, Report, decide
from agent_plugin.membership.timing import Timing
from agent_plugin.membership.vitals import ASK_AFTER, PeerWorkers, ResponderClient, Vitals
from agent_plugin.supervision.stopping import Grace
from elasticboard.launcher import Plan
from elasticboard.system import stopwatch
from tests.waiting import wait_for

TIMING = Timing(poll=0.025, silence=10.0, join=600.0)


def lost_at(answer, completed):
    """The second of its silence at which a node is lost. The arguments are functions of that second."""
    workers = PeerWorkers(TIMING)
    for second in range(round(ASK_AFTER * TIMING.silence), 1000):
        workers.update(second, answer(second), completed(second))
        if second >= TIMING.silence and not workers.alive:
            return second
    return None


@pytest.mark.parametrize(
    ("answer", "completed", "expected"),
    [
        pytest.param(lambda _: None, lambda _: 7, 10, id="frozen"),
        pytest.param(lambda _: None, lambda second: min(second, 3), 10, id="a last collective completes"),
        pytest.param(lambda _: "stopped", lambda second: second, 10, id="its workers are stopped"),
        pytest.param(lambda _: "failed", lambda _: 7, 10, id="its worker has failed"),
        pytest.param(lambda _: None, lambda second: second // 5, None, id="behind a firewall"),
        pytest.param(lambda _: "running", lambda second: second // 300, None, id="slow steps"),
        pytest.param(lambda _: "running", lambda _: 7, 600, id="nothing ever completes"),
        pytest.param(lambda second: "running" if second <= 50 else None, lambda _: 7, 57, id="freezes later"),
        pytest.param(lambda _: None, lambda second: 100 - second, 10, id="this node's workers exit"),
    ],
)
def test_when_a_silent_node_is_lost(answer, completed, expected):
    assert lost_at(answer, completed) == expected


@pytest.mark.parametrize(
    ("cause", "own", "expected"),
    [
        ("worker_failed", Report("a", failure="raised", primary=True), ("worker_failed", True)),
        ("worker_failed", Report("a", failure="connection closed"), ("node_lost", True)),
        ("node_lost", Report("a"), ("node_lost", True)),
        ("command", Report("a"), ("command", False)),
    ],
)
def test_a_silent_agent_is_left_behind_but_blamed_only_for_lack_of_another_cause(cause, own, expected):
    silent = Report("b", "lost", "no heartbeat", trained_on=True)
    decision = decide(Cause(cause), [own, silent], Budget(1, 0, elastic=False))
    assert ((decision.reason, decision.spent), decision.gone) == (expected, (1,))


@pytest.mark.skipif(not os.path.exists("/proc/self/stat"), reason="the responder reads /proc")
@pytest.mark.parametrize(("code", "at_last"), [(0, responder.SUCCEEDED), (3, responder.FAILED)])
def test_the_responder_tells_how_the_workers_are(code, at_last):
    vitals = Vitals(lambda: 0)
    vitals.start_responder("127.0.0.1")

    def answers(expected, round=4):
        client, clock = ResponderClient(vitals.address, round, TIMING), iter(range(10**6))
        wait_for(lambda: client.poll(next(clock)) == expected, f"the answer {expected}")
        client.close()

    with subprocess.Popen(["sh", "-c", f"read line; exit {code}"], stdin=subprocess.PIPE) as worker:
        vitals.set_workers(4, [worker.pid])
        answers(responder.RUNNING)
        answers(responder.FAILED, round=3)
        worker.send_signal(signal.SIGSTOP)
        answers(responder.STOPPED)
        worker.send_signal(signal.SIGCONT)
        worker.stdin.close()
        answers(at_last)
    vitals.close()


def test_a_suspension_does_not_use_up_a_time_out(monkeypatch):
    readings = iter([0.0, 1.0, 3601.0, 3602.0])
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(monotonic=lambda: next(readings)))
    watch = stopwatch.Stopwatch()
    assert [watch.elapsed for _ in range(3)] == [1, 1 + stopwatch.LONGEST_GAP, 2 + stopwatch.LONGEST_GAP]


@pytest.mark.parametrize(
    ("grace", "planned", "blocked", "expected"),
    [
        (Grace(30, may_shorten=True), False, False, 30),
        (Grace(30, may_shorten=True), False, True, 5),
        (Grace(30, may_shorten=True), True, True, 30),
        (Grace(60, may_shorten=False), False, True, 60),
    ],
)
def test_only_blocked_workers_are_killed_sooner_than_by_torchrun(grace, planned, blocked, expected):
    assert next(waited for waited in range(100) if grace.is_over(waited, planned, blocked)) == expected


def test_the_launcher_outwaits_its_workers_grace(monkeypatch):
    monkeypatch.delenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", raising=False)
    chosen = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "100"}
    assert (Plan(script="a.py").stop_grace, Plan(script="a.py", env=chosen).stop_grace) == (45, 115)
