import pytest
from torch.distributed.elastic.rendezvous import RendezvousParameters

from agent_plugin.membership.decision import Budget, Cause, Report, decide
from agent_plugin.membership.timing import tune

FAILED = Cause("worker_failed", "first seen")
EFFECT = Report("a", failure="connection closed")
CAUSE = Report("b", failure="rank 1 raised OSError", primary=True)
LOST = Report("b", "lost", "no heartbeat")
ELASTIC, FIXED, EMPTY = Budget(2, 1, True), Budget(2, 1, False), Budget(2, 2, True)


@pytest.mark.parametrize(
    ("cause", "reports", "budget", "expected"),
    [
        (FAILED, [EFFECT, CAUSE], ELASTIC, ("worker_failed", "restart", 2)),
        (FAILED, [EFFECT, CAUSE], EMPTY, ("worker_failed", "fail", 2)),
        (FAILED, [EFFECT, LOST], EMPTY, ("node_lost", "restart", 2)),
        (FAILED, [EFFECT, LOST], FIXED, ("node_lost", "restart", 2)),
        (FAILED, [EFFECT, LOST], Budget(0, 0, False), ("node_lost", "fail", 0)),
        (FAILED, [EFFECT, Report("b", "left")], ELASTIC, ("node_left", "restart", 1)),
        (Cause("node_joined"), [EFFECT, Report("b")], EMPTY, ("node_joined", "restart", 2)),
        (Cause("command"), [Report("a")], FIXED, ("command", "restart", 1)),
        (Cause("hang"), [Report("a")], ELASTIC, ("hang", "restart", 2)),
        (Cause("hang", demand="fail"), [Report("a")], ELASTIC, ("hang", "fail", 1)),
        (Cause("node_lost"), [Report("a"), LOST], None, ("node_lost", "restart", 0)),
    ],
)
def test_what_a_round_ends_in_and_what_it_costs(cause, reports, budget, expected):
    decision = decide(cause, reports, budget)
    assert (decision.reason, decision.action, decision.restarts) == expected


def test_the_cause_is_told_and_not_the_effect_that_was_seen_first():
    assert decide(FAILED, [EFFECT, CAUSE], ELASTIC).detail == "rank 1 raised OSError"


def parameters(nodes, **conf):
    return RendezvousParameters("c10d", "localhost:0", "job", 1, nodes, **conf)


def test_the_users_rendezvous_settings_win():
    params = parameters(4, keep_alive_interval="7", last_call_timeout="99", join_timeout="5")
    timing = tune(params)
    assert (timing.silence, timing.join, params.get("last_call_timeout")) == (21, 5, "99")


def test_the_load_on_the_store_stays_level_in_a_large_job():
    params = parameters(2048)
    timing = tune(params)
    assert 2048 / timing.poll + 3 * 2048 / timing.beat < 3_000
    assert 2048 / params.get("keep_alive_interval") < 11
