"""The supervisor's account of its nodes, against a scheduler that is a dictionary."""

from dataclasses import replace

import pytest

from elasticboard import events as ev
from elasticboard.launcher import Plan, nodes, polling
from elasticboard.launcher.replacing import Replacements
from elasticboard.launcher.scheduler import NodeStatus, Scheduler, Unreachable
from elasticboard.log import Recorder, open_log
from tests.waiting import wait_for


class Queue(Scheduler):
    name = "slurm"
    poll_every = (0.005, 0.005)

    def __init__(self):
        self.listed, self.killed, self.answers = {}, [], True

    def start(self, node, avoid):
        id = str(len(self.listed) + len(self.killed))
        self.listed[id] = NodeStatus(node, id, "queued")
        if not self.answers:
            raise Unreachable("timed out")
        return id

    def kill(self, ids):
        for id in ids:
            self.killed.append(self.listed.pop(id))

    stop = kill

    def poll(self):
        return list(self.listed.values())

    def close(self):
        self.listed.clear()


@pytest.fixture
def account():
    recorder = Recorder(open_log("log"), node="")
    account = nodes.Nodes(Queue(), recorder)
    yield account
    account.poller.close()
    recorder.close()


def test_a_submission_that_arrived_without_an_answer_is_adopted_and_a_double_is_ended(account):
    queue = account.scheduler
    queue.answers = False
    account.to_start.append("node-0")
    account.catch_up()
    wait_for(lambda: account.collect() or account.running, "the adoption")
    assert (account.running["node-0"].id, account.to_start) == ("0", [])

    queue.listed["9"] = NodeStatus("node-0", "9", "queued")
    wait_for(lambda: account.collect() or account.owes_signals, "the double to be seen")
    account.drain([account.running["node-0"]])
    assert [status.id for status in queue.killed] == ["9", "0"]


def test_a_node_that_is_no_longer_listed_has_vanished(account):
    account.start()
    account.scheduler.listed.clear()
    [node] = wait_for(account.collect, "the node's end")
    assert (node.name, node.status.cause) == ("node-0", "vanished")


def test_requeues_are_limited_and_depend_on_the_cause(account):
    replacements = Replacements(account, Plan(script="s", max_restarts=1, max_requeues=2), most=2)
    node = account.running[account.start()]

    def granted(cause: ev.EndCause):
        node.status = replace(node.status, phase="ended", cause=cause)
        return [replacements.grants_requeue(node) for _ in range(3)].count(True)

    causes = ("cancelled", "exited", "cannot_start", "out_of_memory", "preempted", "time_limit")
    assert list(map(granted, causes)) == [0, 0, 0, 1, 2, 0]


def test_polls_slow_down_while_nothing_changes():
    queue = Queue()
    queue.poll_every = (2.0, 30.0)
    pauses, pause = [], 2.0
    for _ in range(9):
        pauses.append(pause := polling.next_pause(pause, queue.poll_every, eventful=False))
    assert (pauses[0], pauses[-2:]) == (3.0, [30.0, 30.0])
    assert polling.next_pause(30.0, queue.poll_every, eventful=True) == 2.0
