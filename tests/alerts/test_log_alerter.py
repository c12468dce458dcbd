"""`elasticboard alerts` and `serve --alert` on logs of written events, and the turns that nodes take."""

import shutil
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from agent_plugin.reporting import alerting
from agent_plugin.reporting.alerting import NodeAlerts
from agent_plugin.reporting.reporter import Reporter
from benchmarks.nodes import Node
from elasticboard import events as ev
from elasticboard.alerts import policy
from elasticboard.alerts.log_alerter import LogAlerter
from elasticboard.alerts.receivers import receivers_of
from elasticboard.listing import Listing
from elasticboard.log import Recorder, open_log
from elasticboard.reading.feed import Feed
from tests.alerts.inbox import SECRET
from tests.stories import Story, write
from tests.waiting import wait_for


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """Lifts the time limits that a busy machine could reach."""
    monkeypatch.setattr("elasticboard.state.nodes.SILENT_AFTER", 200.0)
    monkeypatch.setattr("elasticboard.alerts.announcer.LAST_LOOK", 60.0)
    for limit in ("LAST_LOOK", "WRITE_WITHIN", "READ_WITHIN"):
        monkeypatch.setattr(alerting, limit, 60.0)


def hung():
    return Story().trains().blocked([0, 2], "all_reduce", 53).blocked([1], "barrier", 53)


def alerter_for(inbox):
    listing = Listing(open_log("log"))
    listing.entries = lambda max_age=0: Listing.entries(listing, 0)
    return LogAlerter(listing, receivers_of(inbox.url))


def told(inbox, alerter):
    alerter.look()
    alerter.look()
    alerter._courier.close(60)
    return sorted((message["job"], message["event"], message["state"]) for message in inbox.messages)


def test_live_trouble_silence_and_later_ends_are_told_and_history_is_not(inbox, monkeypatch):
    monkeypatch.setattr(policy, "LOST_AFTER", 0.0)
    monkeypatch.setattr(policy, "EVIDENCE_IN", 0.0)
    write(Story().trains().ends(), "log", "failed-earlier", ago=60)
    write(hung(), "log", "lost-yesterday", ago=86_400)
    write(Story().trains(), "log", "killed", ago=300)
    write(hung(), "log", "hung")
    alerter = alerter_for(inbox)
    alerter.look()
    write(Story().trains().ends("finished", "succeed"), "log", "short")
    assert told(inbox, alerter) == [
        ("hung", "incident", "hung"),
        ("killed", "incident", "lost"),
        ("short", "ended", "succeeded"),
    ]


@pytest.mark.parametrize("nodes_fail", [False, True])
def test_what_a_job_sends_itself_is_sent_only_if_the_job_could_not(inbox, nodes_fail):
    [receiver] = receivers_of(inbox.url)
    write(hung().add(0, ev.AlertsEnabled((receiver.fingerprint,))), "log", "hung")
    alerter = alerter_for(inbox)
    alerter.look()
    if nodes_fail:
        failure = ev.AlertFailed(receiver.fingerprint, "", time=time.time(), writer="node-0.a", seq=99)
        open_log("log").writer("hung", "node-0.a").append([failure])
    assert told(inbox, alerter) == [("hung", "incident", "hung")] * nodes_fail


@pytest.mark.parametrize(("teller", "steps_in"), [(None, True), (0, False), (1, True)])
def test_what_a_job_with_the_same_receiver_leaves_untold_is_sent(inbox, monkeypatch, teller, steps_in):
    """Node 0 has the receiver. Node 1 has another, so what it tells does not count."""
    monkeypatch.setattr("elasticboard.alerts.log_alerter.OWN_WORD_WITHIN", 0.0)
    [receiver] = receivers_of(inbox.url)
    story = hung().add(0, ev.AlertsEnabled((receiver.fingerprint,))).add(1, ev.AlertsEnabled(("other",)))
    if teller is not None:
        story.add(teller, ev.AlertSent("incident", story.now, (ev.Trouble("a deadlock", 1, "error", ""),)))
    write(story, "log", "hung")
    assert told(inbox, alerter_for(inbox)) == [("hung", "incident", "hung")] * steps_in


def test_the_end_of_a_job_that_was_killed_before_it_could_tell_is_sent(inbox, monkeypatch):
    monkeypatch.setattr("elasticboard.alerts.log_alerter.OWN_WORD_WITHIN", 0.0)
    monkeypatch.setattr(policy, "EVIDENCE_IN", 0.0)
    [receiver] = receivers_of(inbox.url)
    alerter = alerter_for(inbox)
    story = Story().trains().add(0, ev.AlertsEnabled((receiver.fingerprint,)))
    write(story.ends("finished", "succeed"), "log", "short")
    assert told(inbox, alerter) == [("short", "ended", "succeeded")]


def test_a_job_that_is_removed_is_let_go(inbox):
    write(Story().trains(), "log", "gone")
    alerter = alerter_for(inbox)
    alerter.look()
    assert list(alerter._listing._feeds) == ["gone"]
    shutil.rmtree("log/gone")
    assert told(inbox, alerter) == []
    assert list(alerter._listing._feeds) == []


@pytest.mark.parametrize("command", ["alerts", "serve"])
def test_the_commands_watch_several_logs_and_link_to_the_board(command, inbox, no_leaks, tmp_path):
    write(Story().trains(), "second", "killed", ago=20)
    words = [sys.executable, "-m", "elasticboard", command, "first", "second", "--alert", inbox.url]
    process = Node(words + ["--port=0"] * (command == "serve"), tmp_path / "output")
    try:
        text = inbox.wait("incident")["text"]
    finally:
        process.agent.terminate()
    assert process.agent.wait(60) == 0
    assert SECRET not in process.output
    if command == "serve":
        assert text.endswith(f"Board: {process.output.split()[-1].partition('?')[0]}?job=killed")
    else:
        assert text.endswith(f"Board: elasticboard serve {tmp_path}/second --job killed")


def start_nodes(inbox, count):
    """Returns the recorders and alerts of agents that have no round yet."""
    nodes = []
    for index in range(count):
        recorder = Recorder(open_log("log"), f"node-{index}")
        recorder.attach("job")
        recorder.emit(ev.NodeStarted("train", "host", index))
        assert recorder.flush(60)
        reporter = Reporter(recorder, SimpleNamespace(troubled=False), "report")
        nodes.append((recorder, NodeAlerts(recorder, reporter, receivers_of(inbox.url), "", lambda: False)))
    return nodes


def leave_together(nodes):
    for recorder, _ in nodes:
        recorder.emit(ev.NodeExited("left", "SIGTERM"))
        assert recorder.flush(60)
    threads = [threading.Thread(target=alerts.close, kwargs={"end_is_agreed": False}) for _, alerts in nodes]
    for thread in threads:
        thread.start()
    for thread, (recorder, _) in zip(threads, nodes, strict=True):
        thread.join()
        recorder.close()


def test_of_nodes_that_are_all_signalled_one_tells_of_the_end(inbox):
    leave_together(start_nodes(inbox, 4))
    assert "Reason: SIGTERM" in inbox.wait("ended")["text"]
    assert inbox.events == ["ended"]


def test_of_nodes_that_wait_for_their_first_round_one_stands_in(inbox, monkeypatch):
    monkeypatch.setattr(alerting, "STAND_IN_AFTER", 0.0)
    monkeypatch.setattr(alerting, "STAND_IN_EVERY", 0.0)
    monkeypatch.setattr(policy, "WARNING_AFTER", 0.0)
    monkeypatch.setattr("elasticboard.diagnosis.thresholds.RENDEZVOUS_AFTER", 0.0)
    nodes = start_nodes(inbox, 3)
    for recorder, _ in nodes:
        recorder.emit(ev.RendezvousWaiting("nodes", present=3, needed=4))
    assert inbox.wait("incident")["finding"]["kind"] == "too_few_nodes"
    wait_for(lambda: Feed.open("log").refresh().job.all(ev.AlertSent), "the record of the alert")
    leave_together(nodes)
    inbox.wait("ended")
    assert inbox.events == ["incident", "ended"]
