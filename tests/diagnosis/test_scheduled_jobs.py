"""What is said and shown of nodes that a scheduler queues and ends."""

import json

import pytest
from msgspec.structs import replace

from elasticboard import events as ev
from elasticboard.cli import main
from elasticboard.state import incidents
from elasticboard.views.queue import queue
from elasticboard.views.scene import Focus, Scene
from tests.board.builder import NASTY, Story
from tests.diagnosis.test_launcher_jobs import at, offered


def scheduled(story=None):
    story = story or Story(2)
    story.records[0] = replace(story.records[0], scheduler="slurm")
    for index in range(2):
        story.add(0, "", ev.NodeAllocated(f"node-{index}", str(70 + index), f"gpu-{index}"))
    return story.meet(2).pulse(10, 50)


def told(moment):
    return [(item.kind, item.severity, item.active, item.blames) for item in moment.findings]


def test_a_queued_node_is_no_trouble_and_its_reason_is_shown_as_text(capsys):
    story = scheduled(Story.recent(11, nodes=2)).add(10, "", ev.NodeQueued("node-2", "72", NASTY))
    moment = at(story, 11)
    assert (moment.state, told(moment)) == ("running", [("node_queued", "info", True, "scheduler")])
    card = queue(Scene(moment, moment, Focus()))
    assert "onerror" in card and "<img" not in card
    story.write("elasticboard-logs")
    assert main(["status", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["scheduled"][2]["reason"] == NASTY


def test_a_node_that_dies_in_a_round_is_one_finding_with_the_schedulers_reason():
    story = scheduled().lose(11, "node-1")
    story.add(13, "", ev.NodeEnded("node-1", "71", "out_of_memory", "OOMKilled", "gpu-1"))
    moment = at(story, 14)
    assert told(moment) == [("node_lost", "error", True, "code")]
    assert moment.findings[0].summary == "node-1 was lost: it ran out of memory (OOMKilled)."
    assert offered(queue, moment) == ["restart"]


@pytest.mark.parametrize(("cause", "severity"), [("time_limit", "info"), ("preempted", "warning")])
def test_a_node_that_left_in_time_is_told_of_until_it_is_back(cause, severity):
    story = scheduled().add(11, "node-0", ev.RoundEnded("node_left", "restart", gone=("node-1",)))
    story.add(11, "node-1", ev.NodeExited("left")).meet(12, ["node-0"]).pulse(16, 60)
    story.add(16, "", ev.NodeEnded("node-1", "71", cause, requeued=True)).add(
        16, "", ev.NodeQueued("node-1", "72")
    )
    assert ("node_ended", severity, True, "scheduler") in told(at(story, 17))
    story.add(18, "", ev.NodeAllocated("node-1", "72", "gpu-5"))
    assert told(at(story, 19)) == [("node_ended", severity, False, "scheduler")]


def test_a_job_whose_nodes_are_all_back_in_the_queue_is_down_for_that_reason():
    story = scheduled()
    for node in story.members:
        story.add(11, node, ev.NodeExited("left")).add(
            12, "", ev.NodeEnded(node, "7", "time_limit", requeued=True)
        )
    moment = at(story, 13)
    [incident] = incidents(moment.job)
    assert (moment.state, incident.detail) == (
        "restarting",
        "no node was left after node-1 reached its time limit",
    )


def test_a_node_that_was_told_to_go_is_no_finding():
    story = scheduled().add(11, "", ev.NodeEnded("node-2", "72", "cancelled", asked=True))
    assert told(at(story, 12)) == []


def test_a_silent_supervisor_is_named_but_not_in_a_replay_of_one_that_went_on():
    story = scheduled().pulse(60, 500)
    [finding] = story.moment(60).findings
    assert (finding.kind, "SlurmCluster.from_job" in finding.advice) == ("supervisor_silent", True)
    assert at(story.pulse(100, 900), 100).at(story.start + 60).findings == []


def test_a_new_agent_with_the_pid_of_a_lost_one_is_alive():
    """As in containers."""
    story = scheduled().lose(11, "node-1")
    pid = story.records[-2].pid
    story.boot(15, "node-1")
    story.records[-1] = replace(story.records[-1], pid=pid)
    moment = at(story, 16)
    assert moment.job.node_states(moment.now)["node-1"] == "waiting"


@pytest.mark.parametrize(
    ("interrupted", "severity", "blames"), [(True, "warning", "scheduler"), (False, "error", "unknown")]
)
def test_a_lost_rendezvous_is_no_error_if_its_supervisor_was_evicted(interrupted, severity, blames):
    story = scheduled()
    if interrupted:
        story.add(10.5, "", ev.SupervisorInterrupted())
    story.add(11, "node-0", ev.RoundEnded("node_lost", "restart", detail="The rendezvous store was lost"))
    assert told(at(story, 12)) == [("node_lost", severity, True, blames)]
    assert told(at(story.meet(13).pulse(20, 90), 20)) == [("node_lost", severity, False, blames)]


def test_a_scheduler_that_does_not_answer_is_noted_until_it_does():
    story = scheduled().add(11, "", ev.SchedulerUnreachable("connection refused"))
    moment = at(story, 12)
    assert (moment.state, told(moment)) == ("running", [("scheduler_silent", "info", True, "scheduler")])
    assert told(at(story.add(13, "", ev.SchedulerRestored()), 14)) == []
