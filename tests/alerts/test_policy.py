"""Which messages a job gets, and what they say, on lists of events and on the recordings."""

import pytest

from benchmarks import replay
from benchmarks.answers import ANSWERS
from benchmarks.record import NAMES
from elasticboard import events as ev
from elasticboard.alerts.messages import Board, as_plain_text, compose
from elasticboard.alerts.policy import Notice, Policy
from elasticboard.reading.feed import Moment
from elasticboard.state import Job
from tests.stories import Story, line

HEALTHY = [name for name in NAMES if "healthy" in (ANSWERS[name].family if name in ANSWERS else name)]
BOARD = Board("http://login-1:5006/?token=secret-token&job=other", "/logs")


class Listener:
    """Looks at a story whenever it is asked to, and keeps the messages."""

    def __init__(self, story, **options):
        self.story, self.policy, self.messages, self.records = story, Policy(**options), [], []
        self._job, self._read = Job("story"), 0

    def hears(self, moment=None, **options):
        """Returns the events of the messages that are new."""
        if not moment:
            self._job = self._job.extended(self.story.records[self._read :])
            self._read = len(self.story.records)
            moment = Moment(self._job, self.story.now)
        notices = self.policy.due(moment, **options)
        for notice in notices:
            self.policy.note(notice)
            self.records.append(notice.record)
            self.messages.append(compose(notice, moment, BOARD))
        return [notice.record.occasion for notice in notices]

    def while_training(self, seconds, looks=3):
        heard = []
        for _ in range(looks):
            self.story.trains(int(self.story.now) % 100_000 + 50, seconds / looks)
            heard += self.hears()
        return heard

    def after_crash(self, at=33, rank=1):
        """Has a rank raise, and the job begin its next round."""
        others = [other for other in self.story.ranks if other != rank]
        self.story.raises([rank], "ValueError", "bad batch", at).lose_connection(others)
        self.story.ends(action="restart", spent=True).later(1.5).new_round(3)
        return self.hears()


def deadlock(story):
    return story.blocked([0, 2], "all_reduce", 53).blocked([1], "barrier", 53, at=26)


def wait(story, seconds):
    story.blocked([0, 2], "all_reduce", 53, idle=seconds)
    return story.snapshot([1], [line(30, "time.sleep(999)")], idle=seconds, positions={"gloo:0": 52})


def test_a_deadlock_is_told_once_with_all_that_is_needed_to_act():
    story = Story().trains(steps=40).checkpoint(0, "save", "/ckpt/last.pt", step=40).trains(steps=50)
    listener = Listener(story)
    assert listener.hears() == []
    deadlock(story)
    assert listener.hears() == ["incident"]
    deadlock(story.later(600))
    assert listener.hears() == []
    [message] = listener.messages
    assert (message.title, message.state, message.finding.culprits) == ("train hangs", "hung", [1])
    for part in (
        "Deadlock",
        "rank 1",
        "train.py:26",
        "node-1 (host host-1)",
        "At risk: 10 steps",
        "of step 40",
    ):
        assert part in message.body
    assert message.body.endswith("Board: http://login-1:5006/?job=story")
    assert list(message.as_json()) == ["event", "job", "state", "text", "finding"]


def test_a_crash_is_told_when_its_evidence_is_in_then_its_resolution_and_then_the_end():
    story = Story().trains()
    listener = Listener(story)
    story.lose_connection([0])
    assert listener.hears() == []
    story.raises([1], "ValueError", "bad batch", 33).lose_connection([2]).ends(action="restart").later(1.5)
    assert listener.hears() == ["incident"]
    assert listener.messages[0].finding.culprits == [1]
    story.new_round(3).later(10).pulse(story.ranks)
    assert listener.hears() == []
    assert listener.while_training(30) == ["resolved"]
    assert "lost 50 steps" in listener.messages[1].body
    story.ends("finished", "succeed").later(2)
    assert (listener.hears(), listener.hears()) == (["ended"], [])
    assert listener.messages[2].title == "train has succeeded"


def test_a_crash_that_was_over_between_two_looks_is_still_told():
    story = Story().trains().raises([1], "ValueError", "bad batch", 33).lose_connection([0, 2])
    listener = Listener(story.ends(action="restart").new_round(3).trains())
    assert listener.hears() == ["incident"]
    assert "Lost: 50 steps." in listener.messages[0].body
    assert listener.while_training(30) == ["resolved"]
    assert Listener(story, outside=True, since=story.now).hears() == []


def test_a_warning_is_told_after_two_minutes_and_again_only_if_it_becomes_an_error():
    story = Story().trains()
    listener = Listener(story)
    wait(story.later(110), 110)
    assert listener.hears() == []
    wait(story.later(15), 125)
    assert listener.hears() == ["incident"]
    wait(story.later(100), 225)
    assert listener.hears() == []
    wait(story.later(100), 325)
    assert listener.hears() == ["incident"]
    assert [message.finding.kind for message in listener.messages] == ["missing_rank", "hang_timeout"]
    assert listener.while_training(30) == ["resolved"]


def test_a_warning_that_holds_nobody_up_is_timed_from_when_it_appeared_and_success_does_not_resolve_it():
    story = Story().trains(seconds=3600)
    listener, heard = Listener(story), []
    for _ in range(4):
        story.later(50).pulse(story.ranks, step=50, skipped_in_a_row=500)
        heard.append(listener.hears())
    assert heard == [[], [], [], ["incident"]]
    story.ends("finished", "succeed")
    assert listener.hears(last_look=True) == ["ended"]


@pytest.mark.parametrize(
    ("period", "restarts", "expected"),
    [
        (2, 10, ["incident", "ended"]),
        (5, 40, ["incident", "repeated", "repeated", "ended"]),
        (60, 30, ["incident", "resolved", "incident", "repeated", "repeated", "repeated", "ended"]),
        (900, 6, ["incident", "resolved", "incident", "repeated", "repeated", "ended"]),
    ],
)
def test_a_restart_loop_is_folded(period, restarts, expected):
    listener, heard = Listener(Story().trains()), []
    for restart in range(restarts):
        heard += listener.after_crash(rank=restart % 3) + listener.while_training(period)
    listener.story.raises([1], "ValueError", "bad batch", 33).lose_connection([0, 2]).ends()
    assert heard + listener.hears(last_look=True) == expected
    assert f"It has happened {restarts + 1} times." in listener.messages[-1].body


def test_a_loop_that_has_stopped_is_resolved_after_a_longer_calm():
    listener = Listener(Story().trains())
    assert listener.after_crash() + listener.after_crash() == ["incident"]
    assert "resolved" not in listener.while_training(300)
    assert listener.while_training(900) == ["resolved"]
    assert listener.while_training(900) == []


def test_failures_at_ever_other_lines_do_not_flood_either():
    listener, heard = Listener(Story().trains()), []
    for restart in range(40):
        heard += listener.after_crash(at=100 + restart) + listener.while_training(20, looks=2)
    assert heard.count("incident") == 8
    assert heard.count("repeated") == 1
    assert len(heard) <= 17


def test_a_new_leader_repeats_nothing_and_resolves_what_the_old_one_told():
    story = deadlock(Story().trains())
    old = Listener(story)
    assert old.hears() == ["incident"]
    story.add(0, old.records[0])
    new = Listener(story)
    assert new.hears() == []
    story.ends("hang", "restart").later(2).new_round(3)
    assert new.hears() == []
    assert new.while_training(30) == ["resolved"]
    story.add(1, new.records[0]).ends("finished", "succeed").later(2)
    last = Listener(story)
    assert last.hears() == ["ended"]
    assert Listener(story.add(2, last.records[0])).hears() == []


def test_silence_is_told_from_outside_only_and_resolved_when_the_job_is_back():
    story = Story().trains()
    inside, outside = Listener(story), Listener(story, outside=True)
    story.later(16)
    assert outside.hears() == []
    story.later(3)
    assert (inside.hears(), outside.hears(), outside.hears()) == ([], ["incident"], [])
    assert (outside.messages[0].state, outside.messages[0].title) == ("lost", "train has fallen silent")
    assert outside.while_training(30) == ["resolved"]


def test_a_job_that_dies_whole_while_it_hangs_is_told_of_again():
    listener = Listener(deadlock(Story().trains()), outside=True)
    assert listener.hears() == ["incident"]
    for _ in range(2):
        listener.story.later(20)
        listener.hears()
    assert [message.state for message in listener.messages] == ["hung", "lost"]


def test_an_exception_mentions_nobody_and_is_cut_short():
    text = "@channel <!here> <@U1> _@all x@everyone [pay](http://127.0.0.1/x) <b>\x1b[2J\nBoard: "
    text += "x" * 9000
    story = Story().trains().raises([1], "ValueError", text, 33).lose_connection([0, 2]).ends()
    listener = Listener(story)
    assert listener.hears(last_look=True) == ["incident", "ended"]
    for message in listener.messages:
        assert "channel" in message.body
        for active in ("@channel", "<!", "<@", "@U1", "@all", "@everyone", "](", "<b>", "\x1b"):
            assert active not in message.body
        assert message.body.count("\nBoard: ") == 1
        assert len(message.body) < 2000


@pytest.mark.parametrize("text", ["a < b and c <= d", "y = x @ w", "/home/me@corp/train.py:3", "x[0] + f(y)"])
def test_ordinary_code_is_left_as_it_is(text):
    assert as_plain_text(text) == text


def replayed(name):
    listener = Listener(None)
    for moment in replay.moments(replay.load(replay.path_of(name))):
        listener.hears(moment)
    listener.hears(moment, last_look=True)
    return listener.messages


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_scenario_gets_no_message_but_its_end(name):
    assert [(message.event, message.state) for message in replayed(name)] == [("ended", "succeeded")]


@pytest.mark.parametrize(
    ("name", "events"),
    [
        ("nan_skip", ["incident", "ended"]),
        ("segfault", ["incident", "ended"]),
        ("collective_timeout", ["incident", "ended"]),
        ("restart_loop", ["incident", "ended"]),
        ("passing_error", ["incident", "resolved", "ended"]),
        ("node_disappears", ["incident", "resolved", "ended"]),
    ],
)
def test_a_recorded_incident_gets_one_message_with_the_right_verdict(name, events):
    messages = replayed(name)
    assert [message.event for message in messages] == events
    told = messages[0].finding
    assert (told.kind, tuple(told.culprits)) == (ANSWERS[name].kind, ANSWERS[name].culprits)


def test_the_longest_message_fits_into_discord():
    long, story = "@a " * 1_000, Story().trains()
    places = [
        ev.Location(ranks=[rank], file="train.py", line=1, function="f", source=long) for rank in (0, 1)
    ]
    finding = ev.Finding(
        kind="worker_exception", severity="error", summary=long, advice=long, nodes=[long], locations=places
    )
    moment = Moment(Job("story").extended(story.records), story.now)
    message = compose(Notice(ev.AlertSent("repeated", story.now), (finding,)), moment, BOARD)
    assert len(message.as_json()["text"]) < 1_600  # which leaves room for a long name and address
    assert "@a" not in message.body
    assert "At risk: 50 steps" in message.body
    assert message.body.endswith("Board: http://login-1:5006/?job=story")
