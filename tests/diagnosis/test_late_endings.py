"""Workers that end late: after their exception, or after the job has gone on without their node."""

import pytest

from elasticboard import events as ev
from tests.stories import PEER_GONE, Story, library, line, lines_of

SHUTDOWN = [library("/usr/lib/python3.11/threading.py", "_shutdown")]


def raises_and_lingers(story, kind="KeyError", message="'label'", seconds=3):
    story.add(0, ev.WorkerRaised(0, ev.Error(kind, message, (line(9),))))
    return story.later(seconds).snapshot([0], SHUTDOWN, idle=10)


def others_wait():
    return Story(3).trains().blocked([1, 2], "all_reduce", 53)


def test_a_rank_that_has_raised_and_does_not_exit_is_named_with_the_line():
    verdict = raises_and_lingers(others_wait()).verdict
    assert (verdict.kind, verdict.culprits, lines_of(verdict, 0)) == ("worker_exception", [0], [9])
    assert "has not exited" in verdict.summary


def test_a_rank_is_given_a_moment_to_exit():
    findings = raises_and_lingers(others_wait(), seconds=0.5).findings
    assert not any("has not exited" in finding.summary for finding in findings)


def test_a_slow_exit_is_an_ordinary_crash_once_it_is_over():
    story = raises_and_lingers(others_wait()).add(0, ev.WorkerExited(0, 1, code=1)).ends()
    assert story.verdict.summary == "Rank 0 raised KeyError (train.py:9): 'label'."


def test_a_lost_connection_is_not_blamed_on_the_rank_that_reports_it():
    findings = raises_and_lingers(others_wait(), "RuntimeError", PEER_GONE).findings
    assert "worker_exception" not in [finding.kind for finding in findings]


def exits_quietly(story):
    return story.snapshot([0], [line(60)], reason="exit").add(0, ev.WorkerExited(0, 1, code=0))


ONCE_THE_NETWORK_IS_BACK = {
    "is reset": lambda story: raises_and_lingers(story, "RuntimeError", PEER_GONE),
    "raises its own error": raises_and_lingers,
    "catches the error and exits": exits_quietly,
    "cleans up in a barrier": lambda story: story.blocked([0], "barrier", 53, at=70),
}


@pytest.mark.parametrize("worker", ONCE_THE_NETWORK_IS_BACK)
def test_what_a_lost_nodes_worker_does_afterwards_changes_no_verdict(worker):
    story = others_wait().later(7).ends("node_lost", "restart", gone=("node-0",)).later(20)
    before = story.verdict
    assert (before.kind, before.nodes) == ("node_lost", ["node-0"])
    assert ONCE_THE_NETWORK_IS_BACK[worker](story).verdict == before


def test_a_deadlock_from_before_the_loss_of_a_node_still_counts():
    story = others_wait().blocked([0], "barrier", 53).later(7).ends("node_lost", "restart", gone=("node-0",))
    assert story.later(20).blocked([0], "barrier", 53, idle=30).verdict.kind == "collective_mismatch"
