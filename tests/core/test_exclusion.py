"""Which nodes leave and when a job stops trying, from reports alone."""

import random

import pytest
from msgspec.structs import replace
from torch.distributed import HashStore

from agent_plugin.health.faults import ProvenFaults
from agent_plugin.membership import suspicion
from agent_plugin.membership.backends import Assignment
from agent_plugin.membership.decision import Budget, Cause, Report, decide
from agent_plugin.membership.judgement import Judgement, Policy, judge
from agent_plugin.membership.ledger import Agent, Failure, Fault, Ledger, Strike
from agent_plugin.membership.records import Records
from agent_plugin.membership.standing import Standing
from agent_plugin.supervision.failures import failure_by_error, failure_by_exit, placed_in
from elasticboard import events as ev
from elasticboard.launcher.rendezvous import read_exclusions
from tests.stories import Story

FAILED = Cause("worker_failed")
ECC = Failure("hardware", "ecc", "rank 1 raised an ECC error")
SEGFAULT = Failure("other", "SIGSEGV", "rank 1 was killed by SIGSEGV", suspicious=True)


def bug(step, signature="KeyError train.py:7"):
    return Failure("code", signature, "rank 1 raised KeyError", step=step)


def agent(name):
    return Agent(name, "host", id=name)


def report(name, failure=None, **more):
    text = failure.text if failure else ""
    return Report(name, failure=text, primary=bool(failure), agent=agent(name), own_failure=failure, **more)


class Rounds:
    """A job's rounds, dealt and decided as its agents would."""

    def __init__(self, nodes="abc", least=2, spares=0, max_restarts=100, **policy):
        self.nodes, self.spares = list(nodes), spares
        self.policy = Policy(least, **policy)
        self.budget = Budget(max_restarts, 0, least < len(nodes))
        self.ledger = Ledger()
        self.number = 0

    @property
    def order(self):
        swap = suspicion.swap_for(self.ledger.strikes, self.nodes) or (0, 0)
        return Assignment(0, self.nodes).swapped(*swap).ids

    @property
    def excluded(self):
        return [fault.agent.node for fault in self.ledger.excluded]

    def end(self, cause=FAILED, reports=None, **failures):
        reports = reports or [report(name, failures.get(name)) for name in self.order]
        last_chance = self.budget.spent >= self.budget.max_restarts
        found = judge(cause, reports, self.policy, self.ledger, self.spares, last_chance)
        decision = decide(cause, reports, self.budget, found)
        self.number += 1
        self.ledger = self.ledger.after_round(self.number, found.excluded, found.strikes, found.errors)
        self.budget = Budget(self.budget.max_restarts, decision.restarts, self.budget.elastic)
        self.nodes = [name for name in self.nodes if name not in self.excluded]
        return decision


@pytest.mark.parametrize(("least", "spares"), [(2, 0), (3, 1)])
def test_a_proven_fault_excludes_its_node_and_costs_nothing(least, spares):
    decision = Rounds(least=least, spares=spares, max_restarts=0).end(b=ECC)
    assert (decision.reason, decision.action, decision.spent) == ("node_excluded", "restart", False)
    assert (decision.gone, decision.detail) == ((1,), "b was excluded: rank 1 raised an ECC error")


@pytest.mark.parametrize("settings", [{"least": 3}, {"excludes": False}])
def test_a_node_that_may_not_leave_spends_the_budget(settings):
    decision = Rounds(**settings).end(b=ECC)
    assert (decision.reason, decision.spent, decision.gone) == ("worker_failed", True, ())
    assert [fault.agent.node for fault in decision.judgement.kept] == ["b"]


def test_no_more_nodes_leave_than_the_job_can_do_without():
    job = Rounds("abcd", least=3)
    assert len(job.end(b=ECC, c=ECC).judgement.kept) == 1
    assert job.excluded == ["b"]


def test_a_lost_node_takes_up_the_room():
    reports = [report("a"), report("b", ECC), Report("c", "lost")]
    assert Rounds().end(reports=reports).excluded == ()


@pytest.mark.parametrize(("spares", "action"), [(0, "fail"), (1, "fail"), (2, "restart")])
def test_a_job_of_fixed_size_loses_nodes_for_free_while_spares_replace_them(spares, action):
    reports = [report("a"), Report("b", "lost"), Report("c", "left")]
    assert Rounds(least=3, spares=spares, max_restarts=0).end(Cause("node_lost"), reports).action == action


def test_a_hardware_error_that_every_node_raises_is_the_scripts():
    assert Rounds(least=1).end(a=ECC, b=ECC, c=ECC).excluded == ()


def test_hardware_errors_on_every_node_exclude_nobody_whatever_their_lines():
    assert Rounds(least=1).end(a=replace(ECC, signature="elsewhere"), b=ECC, c=ECC).excluded == ()


@pytest.mark.parametrize(("steps", "out"), [((30, 30, 30, 30), 2), ((30, 31, 32, 33), 4), ((0, 0, 0, 0), 4)])
def test_a_hardware_error_that_comes_at_one_step_does_not_use_up_node_after_node(steps, out):
    job = Rounds("abcde", least=1)
    for step in steps:
        job.end(**{job.order[0]: replace(ECC, worker_step=step)})
    assert len(job.excluded) == out


def test_a_hang_that_a_fault_explains_does_not_end_the_job():
    reports = [report("a"), report("b", fault=Fault(agent("b"), "hardware", "Xid 79")), report("c")]
    assert Rounds().end(Cause("hang", demand="fail"), reports).action == "restart"
    assert Rounds().end(Cause("command", demand="stop"), reports).action == "stop"


def test_torchs_veto_ends_the_job_unless_the_node_can_leave():
    stuck = report("b", fault=Fault(agent("b"), "unreaped", "stuck"), veto=True)
    reports = [report("a"), stuck, report("c")]
    assert Rounds().end(reports=reports).action == "restart"
    assert Rounds(least=3).end(reports=reports).action == "fail"


@pytest.mark.parametrize("bad", "abc")
def test_a_crash_that_follows_a_node_to_another_rank_excludes_it(bad):
    job, places = Rounds(max_restarts=2), []
    for _ in range(3):
        places.append(job.order.index(bad))
        decision = job.end(**{bad: SEGFAULT})
    assert places[0] == places[1] != places[2]
    assert (job.excluded, decision.action, decision.restarts) == ([bad], "restart", 2)


@pytest.mark.parametrize(("nodes", "needed"), [("ab", 6), ("abc", 4), ("abcd", 4), ("abcde", 3)])
def test_few_nodes_need_more_failures_while_restarts_are_left(nodes, needed):
    job = Rounds(nodes, least=1)
    actions = [job.end(b=SEGFAULT).reason for _ in range(needed)]
    assert actions == ["worker_failed"] * (needed - 1) + ["node_excluded"]


def test_rank_0_stays_where_it_is_while_another_node_is_tried():
    for bad in "bc":
        job = Rounds()
        job.end(**{bad: SEGFAULT})
        job.end(**{bad: SEGFAULT})
        assert job.order == ["a", "c", "b"]


def test_hangs_that_follow_a_node_exclude_it():
    job = Rounds()
    for _ in range(4):
        job.end(Cause("hang", suspects=("b",)))
    assert job.excluded == ["b"]


@pytest.mark.parametrize("nodes", ["ab", "abc", "abcde"])
@pytest.mark.parametrize("rank", [0, 1, -1])
def test_a_crash_that_follows_a_rank_excludes_nobody(nodes, rank):
    job = Rounds(nodes, least=1)
    for _ in range(40):
        job.end(**{job.order[rank]: SEGFAULT})
    assert job.excluded == []


@pytest.mark.parametrize("nodes", ["ab", "abc", "abcde"])
def test_a_crash_that_follows_a_rank_excludes_nobody_after_an_older_one_at_another_rank(nodes):
    job = Rounds(nodes, least=1)
    job.end(a=SEGFAULT)
    job.nodes.reverse()
    for _ in range(40):
        job.end(**{job.order[-1]: Failure("other", "SIGBUS", "rank 1 was killed by SIGBUS", True)})
    assert job.excluded == []


def test_a_rank_that_changes_with_the_worlds_size_has_not_moved():
    job = Rounds(least=1)
    for nodes in ("abz", "az", "abcz"):
        job.end(reports=[report(name, SEGFAULT if name == "z" else None) for name in nodes])
    assert job.excluded == []


def test_a_crash_that_another_node_has_had_excludes_nobody():
    job = Rounds()
    job.end(a=SEGFAULT, b=SEGFAULT)
    for _ in range(5):
        job.end(b=SEGFAULT)
    assert job.excluded == []


def test_plain_bugs_exclude_nobody_wherever_they_fall():
    job, chance = Rounds("ab", least=1), random.Random(1)
    for step in range(60):
        job.end(**{chance.choice("abbb"): bug(step)})
    assert (job.excluded, job.order) == ([], ["a", "b"])


@pytest.mark.parametrize(
    ("second", "stops"), [(bug(25), True), (bug(45), False), (bug(25, "OSError"), False), (bug(None), False)]
)
def test_only_the_same_error_at_the_same_step_is_a_repeat(second, stops):
    job = Rounds(stops_on_repeat=True)
    job.end(b=bug(25))
    decision = job.end(c=second)
    assert (decision.action, decision.repeated) == ("fail" if stops else "restart", stops)


def test_a_repeat_is_retried_by_default_and_a_crash_always():
    for job, failure in ((Rounds(), bug(25)), (Rounds(stops_on_repeat=True), SEGFAULT)):
        assert [job.end(b=failure).action for _ in range(2)] == ["restart", "restart"]


@pytest.mark.parametrize(
    ("type", "message", "expected"),
    [
        ("RuntimeError", "CUDA error: uncorrectable ECC error encountered", ("hardware", False)),
        ("KeyError", "'label'", ("code", False)),
        ("OutOfMemoryError", "CUDA out of memory. Tried to allocate 2.00 GiB", ("code", False)),
        ("RuntimeError", "CUDA error: unspecified launch failure", ("other", True)),
        ("RuntimeError", "[gloo/transport/tcp/pair.cc:534] Connection closed by peer", None),
    ],
)
def test_whose_fault_an_exception_may_be(type, message, expected):
    failure = failure_by_error(ev.Error(type, message), "")
    assert (failure and (failure.kind, failure.suspicious)) == expected


@pytest.mark.parametrize(
    ("signal", "was_waiting", "suspicious"),
    [("SIGSEGV", False, True), ("SIGABRT", False, True), ("SIGABRT", True, False), ("SIGKILL", False, False)],
)
def test_which_deaths_count_against_a_node(signal, was_waiting, suspicious):
    failure = failure_by_exit(ev.WorkerExited(1, 99, signal=signal), "", was_waiting)
    assert bool(failure and failure.suspicious) == suspicious


def test_a_script_that_exits_by_itself_has_an_error_of_the_code():
    here = (ev.Frame("/home/me/train.py", 7, "main", user=True),)
    ends = [ev.WorkerExited(1, 99, code=2, frames=here, exact=exact) for exact in (True, False)]
    assert [failure_by_exit(end, "", False).kind for end in ends] == ["code", "other"]


def test_an_error_beside_a_crash_is_no_repeat():
    job = Rounds(stops_on_repeat=True)
    assert [job.end(a=bug(25), b=SEGFAULT).action for _ in range(2)] == ["restart", "restart"]


def test_without_a_step_the_collectives_tell_how_far_a_rank_got():
    def placed(step, collectives):
        story = Story(2).add(1, ev.WorkerRaised(1, ev.Error("KeyError"), step))
        story.add(1, ev.Snapshot(1, "crash", positions={"gloo:0": collectives}))
        return placed_in(story.job, bug(None), 1)

    assert placed(0, 3) == placed(0, 3) != placed(0, 90)
    assert (placed(0, 3).step, placed(7, 20)) == (0, bug(7))


class Told(list):
    emit = list.append


class NoSpares:
    def count(self, known, wanted, launcher=True):
        return 0


def connected(store, node, devices="", machine="host", standing=None):
    pid = 2**22 + 1  # above Linux's highest, so that every earlier agent has ended
    standing = standing or Standing(Agent(node, machine, devices, pid), Policy(2), ProvenFaults(), Told())
    standing.connect(Records(store, "elasticboard.job"), NoSpares(), node)
    return standing


def with_b_excluded(store, devices=""):
    standing = connected(store, "b", devices)
    standing.accuse("unreaped", "stuck")
    standing.review("abc")
    return standing


@pytest.mark.parametrize(("ids", "swap"), [("ab", None), ("abc", (1, 2))])
def test_a_suspect_keeps_its_rank_in_a_job_that_could_not_do_without_it(ids, swap):
    standing = connected(HashStore(), "a")
    standing.enter(1, Judgement(strikes=(Strike(agent("b"), "SIGSEGV", 1, len(ids)),) * 2))
    assert standing.swap_for(ids) == swap


def test_two_nodes_that_leave_by_themselves_keep_the_minimum():
    store = HashStore()
    first, second = with_b_excluded(store), connected(store, "c")
    second.accuse("unreaped", "stuck")
    second.review("abc")
    assert (bool(first.exclusion), bool(second.exclusion)) == (True, False)
    assert read_exclusions(store, "job") == {"b": "unreaped"}


@pytest.mark.parametrize(
    ("name", "devices", "machine", "excluded"),
    [
        ("b", "2,3", "host", True),
        ("x", "2,3", "host", True),
        ("b", "0,1", "host", False),
        ("b", "2,3", "new", False),
    ],
)
def test_an_exclusion_goes_with_the_hardware(name, devices, machine, excluded):
    store = HashStore()
    with_b_excluded(store, "2,3")
    assert bool(connected(store, name, devices, machine).exclusion) == excluded


@pytest.mark.parametrize("name", ["b", "x"])
def test_a_new_agent_that_hosts_the_store_takes_its_exclusion_over_when_a_peer_returns(name):
    old, new = HashStore(), HashStore()
    with_b_excluded(old, "2,3")
    host = connected(new, name, "2,3")
    connected(new, "a", standing=connected(old, "a"))
    host.refresh()
    assert host.exclusion.agent == host.agent


def test_an_exclusion_outlasts_the_store_and_a_readmission_does_too():
    old, new, newer = HashStore(), HashStore(), HashStore()
    with_b_excluded(old)
    peer = connected(new, "a", standing=connected(old, "a"))
    again = connected(new, "b")
    assert again.exclusion
    again.readmit("b")
    connected(newer, "a", standing=peer)
    assert not connected(newer, "b", standing=again).exclusion
