"""When fingerprints are taken, what a node makes of losses, and what goes into its pulse."""

from math import inf, nan

import pytest

from agent_plugin.monitor.measuring.samples import Sample
from agent_plugin.monitor.silent.fingerprints import LOSS_PATIENCE, Fingerprints, for_pulse
from agent_plugin.monitor.silent.losses import Losses
from agent_plugin.probe.fingerprints.schedule import TIME_SHARE, WIDE_JOB, Schedule
from agent_plugin.probe.fingerprints.streak import BadStreak
from agent_plugin.probe.fingerprints.weights import MOST_PARTS, part_names
from elasticboard.events import Fingerprint
from elasticboard.state import fingerprints as kept


def positions_taken(step_time, cost=0.0, steps=2_000):
    schedule, taken = Schedule(), []
    for step in range(1, steps + 1):
        foreseen = schedule.next_is_due
        assert schedule.advance(reduces=True) == foreseen
        if foreseen:
            taken.append(step)
            schedule.taken(step * step_time, cost, world_size=8)
    return taken


def test_ranks_that_measure_different_paces_still_meet():
    assert set(positions_taken(0.06)[5:]) < set(positions_taken(0.07))


def test_reductions_that_are_only_counted_miss_no_fingerprint():
    schedule, taken = Schedule(), []
    for step in range(1, 2_001):
        if schedule.reductions < schedule.calm_until:
            assert not schedule.next_is_due
            schedule.reductions += 1
        elif schedule.next_is_due & schedule.advance(reduces=True):
            taken.append(step)
            schedule.taken(step * 0.01, 0.0, world_size=8)
    assert taken == positions_taken(0.01)


def test_slow_steps_all_have_a_fingerprint_and_costly_ones_are_rare():
    assert positions_taken(3.0, steps=10) == list(range(1, 11))
    *_, before, last = positions_taken(0.1, cost=0.004)
    assert 0.004 / ((last - before) * 0.1) <= TIME_SHARE


@pytest.mark.parametrize(
    ("values", "since"),
    [
        ([(1, 1.0), (2, nan), (2, 1.0), (3, inf)], 2),
        ([(2, nan), (4, nan), (6, nan)], 2),  # Lightning counts a step for each optimizer
        ([(1, nan), (2, 1.0), (3, nan)], 3),
        ([(1, nan), (2, 1.0), (3, 1.0)], 0),
    ],
)
def test_a_streak_of_bad_steps(values, since):
    streak = BadStreak()
    for step, value in values:
        streak.add(step, value)
    assert streak.since == since


def losses_of(values, step_time=0.1):
    losses = Losses()
    for step, value in enumerate(values, 1):
        losses.add(Sample(step, step * step_time, value))
    return losses


def test_a_loss_that_overflows_after_growing_has_exploded():
    assert losses_of([1.0, 1.0, 1.0, 1e9, inf, nan]).exploded
    assert not losses_of([1.0, 1.0, 1.0, 2.0, inf, nan]).exploded


@pytest.mark.parametrize(("last_loss", "is_told"), [(0.5, True), (0.0, False)])
def test_gradients_of_zero_are_rightly_so_where_the_loss_is(last_loss, is_told):
    fingerprints = Fingerprints()
    fingerprints.add(Fingerprint(step=2, zero_gradients=True), now=0.0)
    [item] = fingerprints.ready(0, losses_of([1.0, last_loss]), now=0.0)
    assert item.zero_gradients == is_told


def test_the_levels_around_a_checkpoint_do_not_depend_on_when_its_news_comes():
    losses = losses_of([1.0] * 30 + [5.0] * 30)
    assert losses.level_at(30).median == 1.0
    losses.note_load(30)
    [event] = losses.after_load(rank=0, round=1)
    assert (event.step, event.loss.median) == (30, 5.0)
    assert losses.after_load(rank=0, round=1) == []


@pytest.mark.parametrize(("step_time", "events"), [(0.1, 0), (4.0, 1)])
def test_three_losses_after_a_load_are_enough_only_if_steps_are_slow(step_time, events):
    losses = losses_of([1.0] * 3, step_time)
    losses.note_load(0)
    assert len(losses.after_load(rank=0, round=1)) == events


def test_a_fingerprint_waits_for_the_losses_of_its_steps():
    fingerprints, losses = Fingerprints(), losses_of([1.0, nan])
    fingerprints.add(Fingerprint(step=3), now=0.0)
    assert fingerprints.ready(5, losses, now=0.1) == []
    assert fingerprints.ready(5, losses, LOSS_PATIENCE + 1) == [Fingerprint((5,), step=3, bad_loss_from=2)]


def test_ranks_that_agree_share_a_fingerprint_in_the_pulse():
    each = [
        Fingerprint((rank,), position, seconds=rank, weights=float(rank == 2), batches=(10 + rank,))
        for rank in range(3)
        for position in range(1, 6)
    ]
    assert [(item.reductions, item.ranks, item.batches) for item in for_pulse(each)] == [
        side for position in (3, 4, 5) for side in ((position, (0, 1), (10, 11)), (position, (2,), (12,)))
    ]


def test_neighbouring_parameters_of_a_large_model_share_a_name():
    names = part_names([f"p{index}" for index in range(3 * MOST_PARTS)])
    assert (len(names), names[1]) == (MOST_PARTS, "p3 to p5")


def test_the_probe_and_the_state_agree_on_which_jobs_are_wide():
    """The probe may not import the state, which keeps fewer fingerprints because they are further apart."""
    assert kept.WIDE_JOB == WIDE_JOB
