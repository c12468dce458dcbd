"""Steps, incidents, and the parts of a job's wall time."""

from dataclasses import asdict

import pytest

from elasticboard import events as ev
from elasticboard import state
from elasticboard.reading.feed import Moment
from elasticboard.state.timeline import lanes
from elasticboard.views.rank_status import rank_statuses
from elasticboard.views.scene import Focus, Scene
from tests.stories import Story, line

STEP = 0.1  # seconds


class Timed(Story):
    """Its workers keep their own account of their time, as a probe does."""

    def new_round(self, ranks, restarts=0):
        self.steps, self.saves = 0, 0.0
        return super().new_round(ranks, restarts)

    def step(self, count):
        if not self.steps:
            for rank in self.ranks:
                self.add(rank, ev.TrainingBegan(ago=-STEP))
        self.steps += count
        return self.later(count * STEP).tell()

    def tell(self, since_step=0.0):
        spent = ev.TimeSpent(self.steps, self.steps * STEP, self.saves, since_step)
        for rank in self.ranks:
            own = ev.RankPulse(rank, self.steps, step_time=STEP, idle=since_step)
            self.add(rank, ev.Pulse((own,), kept=True, spent=spent))
        return self

    def save(self, seconds):
        self.saves += seconds
        return self.later(seconds).checkpoint(0, "save", "/last.pt", step=self.steps).tell(seconds)

    def stall(self, seconds, expected=False):
        self.later(1).add(0, ev.StallBegan("0", "barrier", 9, waited=1, expected=expected))
        return self.later(seconds - 1).add(0, ev.StallEnded("0", "barrier", 9, seconds))

    def crash(self, exit_takes=0.0):
        self.add(0, ev.WorkerRaised(0, ev.Error("ValueError", "", (line(5),)), self.steps))
        return self.later(exit_takes).add(0, ev.WorkerExited(0, 1, 1, step=self.steps)).ends(action="restart")

    @property
    def parts(self):
        return {
            name: round(part, 1) for name, part in asdict(state.time_split(self.job)).items() if part > 0.05
        }


def test_the_parts_of_the_wall_time_add_up():
    story = Timed(2).later(8).step(100).save(3).step(20).stall(5).step(10).stall(4, expected=True).step(10)
    story.crash(exit_takes=2).later(1).new_round(2).checkpoint(0, "load", "/last.pt").later(6).step(60)
    parts = {"training": 16, "other": 4, "saves": 3, "startup": 8, "stalls": 5, "down": 9, "redone": 4}
    assert story.ends("finished", "succeed").parts == parts
    assert state.goodput(story.job) == pytest.approx(16 / 49, abs=0.001)


def test_a_rank_that_starts_late_costs_start_up_and_nothing_else():
    assert Timed(2).stall(10).step(100).parts == {"training": 10, "startup": 10}
    assert state.goodput(Story(2).add(0, ev.StallBegan("0", "init", 0)).job) is None


def test_a_log_without_the_workers_account_still_leaves_out_late_ranks_and_saves():
    story = Story(1).add(0, ev.StallBegan("0", "init", 0)).later(10).add(0, ev.StallEnded("0", "init", 0, 10))
    story.trains(seconds=4).add(0, ev.CheckpointBegan(0, 1, "save", "torch.save", "/a.pt", 50)).later(2)
    story.add(0, ev.CheckpointEnded(0, 1, "save", "/a.pt", "ok", 2.0)).later(4).pulse([0], step=90)
    assert state.goodput(story.job) == pytest.approx(8 / 20, abs=0.001)


def test_downtime_runs_from_the_raise():
    story = Timed(1).step(50).later(30).tell(30).crash(exit_takes=7).later(1).new_round(1).later(2).step(5)
    [incident] = state.incidents(story.job)
    assert (incident.to_detect, incident.downtime) == pytest.approx((7, 10 + STEP), abs=0.01)


def test_overlapping_incidents_count_an_outage_and_its_lost_steps_once():
    story = Timed(1).step(50).crash().later(1).new_round(1).later(2).crash(1).later(1).new_round(1).later(3)
    found = state.incidents(story.step(5).job)
    assert [item.steps_lost for item in found] == [50, 0]
    assert sum(item.downtime for item in found) == pytest.approx(8 + STEP, abs=0.01)
    assert story.parts == {"training": 0.5, "down": 8, "redone": 5}


@pytest.mark.parametrize(("workers_ran", "downtimes"), [(False, [12]), (True, [])])
def test_a_freeze_of_the_only_node_is_an_incident(workers_ran, downtimes):
    story = Timed(1).step(50).later(13).add(0, ev.NodeResumed(12, 1, workers_ran)).step(10)
    assert [item.downtime for item in state.incidents(story.job)] == pytest.approx(downtimes)
    assert story.parts.get("down", 0) == sum(downtimes)
    [lane] = lanes(story.job, story.now, ["node-0"])
    assert [item.end - item.start for item in lane.overlays] == pytest.approx(downtimes)


def test_a_whole_job_that_was_suspended_has_one_incident():
    story = Timed(3).step(50).later(60)
    for rank in story.ranks:
        story.add(rank, ev.NodeResumed(59))
    [incident] = state.incidents(story.job)
    assert incident.detail == "3 nodes were frozen for 59 s"


def test_work_at_risk_ends_at_the_last_step():
    story = Timed(1).step(40).save(1).step(20).later(300).add(0, ev.StallBegan("0", "barrier", 9))
    assert state.work_at_risk(story.tell(300).job) == pytest.approx((20, 2), abs=0.01)


def test_a_second_trainer_numbers_its_steps_anew_and_leaves_earlier_saves_theirs():
    story = Timed(1).step(3).save(1).later(1).add(0, ev.StepNumbered(0, 3, 0, "transformers")).step(2)
    assert (state.current_step(story.job), state.last_good_checkpoint(story.job)[1]) == (2, 3)


@pytest.mark.parametrize(
    "event",
    [
        ev.CheckpointBegan(0, 1, "save", "torch.save", "/last.pt", 260),
        ev.WorkerRaised(0, ev.Error("ValueError"), 260),
    ],
)
def test_a_replay_between_two_pulses_shows_the_step_of_an_event_on_every_rank(event):
    story = Timed(3).step(60).later(20).add(0, event)
    past = story.now + 0.01
    job = Moment(story.later(10).step(300).job, story.now).at(past).job
    assert (state.current_step(job), state.rank_steps(job, job.round)) == (260, {0: 260, 1: 260, 2: 260})


def test_a_rank_that_stands_still_is_shown_behind():
    story = Timed(2).step(60).pulse([1], step=60, idle=5, step_time=STEP).later(1).pulse([0], step=70)
    assert state.rank_steps(story.job, story.job.round) == {0: 70, 1: 60}


def test_the_ranks_agree_with_the_header_throughout_a_restart():
    def shown():
        moment = Moment(story.job, story.now)
        states = {item.state for item in rank_statuses(Scene(moment, moment, Focus()), story.job.round)}
        assert set(state.rank_steps(story.job, story.job.round).values()) == {state.current_step(story.job)}
        return moment.state, states, state.current_step(story.job)

    story = Timed(2).step(40).save(1).step(10)
    assert shown() == ("running", {"running"}, 50)
    story.ends("command", "restart")
    assert shown() == ("restarting", {"stopped"}, 50)
    story.new_round(2).tell()
    assert shown() == ("restarting", {"starting"}, 50)
    story.checkpoint(0, "load", "/last.pt").add(0, ev.TrainingBegan())
    assert shown() == ("running", {"running"}, 41)


def test_a_script_whose_steps_cannot_be_counted_is_running():
    story = Timed(1).later(14).pulse([0], uncounted=11)
    assert (story.state, story.parts, state.goodput(story.job)) == (
        "running",
        {"other": 11, "startup": 3},
        None,
    )


def test_steps_that_are_skipped_for_good_get_a_warning():
    assert Story(2).trains().pulse([0, 1], step=60, skipped=15, skipped_in_a_row=15).is_quiet
    story = Story(2).trains().pulse([0, 1], step=400, skipped=380, skipped_in_a_row=380)
    assert story.verdict.summary == (
        "GradScaler has skipped the last 380 steps, so the weights have not changed since step 20."
    )
    assert state.skipped_steps(story.job) == 380
