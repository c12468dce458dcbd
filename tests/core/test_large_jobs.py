"""A job that is read from its outline must look like the same job read whole."""

import random
from pathlib import Path

import pytest

import elasticboard as eb
from benchmarks.simulated import Simulation
from elasticboard import events as ev
from elasticboard import state
from elasticboard.cli import main
from elasticboard.log import folder_reader, open_log
from elasticboard.reading import following
from elasticboard.reading.feed import Feed, Moment
from elasticboard.state.timeline import lanes, step_rates
from elasticboard.views.catalog import Catalog
from elasticboard.views.scene import Focus
from elasticboard.views.viewer import Viewer

START = 1_700_000_000.0


@pytest.fixture
def job(monkeypatch):
    monkeypatch.setattr(folder_reader, "EVENTS_LIMIT", 1000)
    monkeypatch.setattr(following, "CLOSING", 3000.0)  # less than a round
    job = Simulation("log", 4, START)
    job.weeks(0.5, restarts=5)
    return job


def whole():
    return Feed(open_log("log"), "simulated", "all").refresh()


def shown(moment):
    """What the first screen has."""
    job, round = moment.job, moment.job.round
    return {
        "findings": [(item.severity, item.culprits, item.round, item.active) for item in moment.findings],
        "figures": (moment.state, job.restarts, state.current_step(job), state.goodput(job)),
        "incidents": state.incidents(job),
        "checkpoint": (good := state.last_good_checkpoint(job)) and (good[0].path, good[1]),
        "nodes": job.node_states(moment.now),
        "round": (round.workers, round.exits, round.stalled, round.pulses, round.loads()),
    }


def test_an_outline_gives_the_same_overview_and_follows_on(job):
    feed = Feed.open("log")
    outlined = feed.refresh().job
    assert (outlined.outlined, len(outlined.events) < len(whole().job.events) / 2) == ({1, 2, 3, 4}, True)
    for change in (lambda: None, lambda: job.hang(13), lambda: job.crash(13), job.begin_round):
        change()
        job.publish_all(idle=8)
        assert shown(Moment(feed.refresh().job, job.now)) == shown(Moment(whole().job, job.now))


def test_a_replay_fetches_what_the_outline_leaves_out(job):
    outlined, complete, chance = Feed.open("log").refresh(), whole(), random.Random(0)
    crashes = [event.time + 0.5 for event in complete.job.all(ev.RoundEnded)[::4]]
    for time in (*crashes, *(chance.uniform(START + 30, job.now) for _ in range(10))):
        assert shown(outlined.at(time)) == shown(complete.at(time))


def test_an_old_round_has_its_evidence_when_somebody_looks(job):
    viewer = Viewer(Catalog(open_log("log")), Focus(view="hang", round=2), "page")
    assert "batch = next(loader)" in viewer.draw().html
    viewer.handle({"type": "look", "changes": {"view": "events"}})
    assert "This job is large" in viewer.draw().html


def test_tables_and_the_list_of_events_are_complete(job, capsys):
    opened, complete = eb.open("log"), whole().job
    assert len(opened.events()) == len(complete.events)
    assert len(opened.pulses()) == 8 * sum(map(len, complete.history.values()))
    assert opened.ranks(round=1).pid.notna().sum() == 32
    assert main(["events", "log"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == len(complete.events)


def test_a_job_with_a_writer_that_kept_no_outline_is_read_whole(job):
    next(Path("log/simulated").glob("*.outline.jsonl")).unlink()
    assert Feed.open("log").refresh().job.events == whole().job.events


def test_following_for_long_takes_bounded_memory(job, monkeypatch):
    monkeypatch.setattr(following, "EVENTS_MORE", 500)
    feed = Feed.open("log")
    for _ in range(12):
        job.crash(0)
        job.begin_round()
        job.train(60)
        followed = feed.refresh().job
    assert len(followed.all(ev.Snapshot)) <= 5 * 32
    assert (followed.round_number, list(followed.history)) == (18, ["node-0"])


@pytest.mark.parametrize("replays", [True, False])
def test_replaced_evidence_leaves_the_memory_and_a_replay_fetches_it(monkeypatch, replays):
    monkeypatch.setattr(following, "OLD_EVIDENCE_MOST", 100)
    job, pauses = Simulation("log", 2, START), []
    job.begin_round()
    job.train(60)
    feed = Feed(open_log("log"), "simulated", replays=replays)
    for number in range(30):
        job.pause(number % 16)
        pauses.append(job.now - 5)
        job.train(60)
        assert len(feed.refresh().job.all(ev.Snapshot)) <= 16 + 100
    job.hang(3)
    followed, complete = feed.refresh(), whole()
    assert len(complete.job.all(ev.Snapshot)) == 61 * 16
    assert Moment(followed.job, job.now).findings == Moment(complete.job, job.now).findings
    for time in (*pauses, job.now):
        assert shown(followed.at(time)) == shown(complete.at(time))


def test_a_thinned_history_keeps_few_of_its_old_pulses():
    job = Simulation("log", 2, START)
    job.begin_round()
    job.train(5 * 3600)
    ages = [job.now - pulse.time for pulse in whole().job.thin().history["node-0"]]
    assert (sum(age < 3600 for age in ages), sum(age >= 3600 for age in ages)) == (
        121,
        pytest.approx(50, abs=2),
    )


def test_old_stalls_are_passed_over_until_a_replay_goes_there(monkeypatch):
    monkeypatch.setattr(folder_reader, "EVENTS_LIMIT", 1000)
    job, pauses = Simulation("log", 2, START), []
    job.begin_round()
    for number in range(16):
        job.train(900)
        job.pause(number)
        pauses.append(job.now - 5)
    job.flush()
    opened, complete = Feed.open("log").refresh(), whole()
    assert len(opened.job.all(ev.Snapshot)) <= 3 * 32
    assert len(opened.job.round.saves()) == len(complete.job.round.saves()) > 16
    for time in pauses:
        assert shown(opened.at(time)) == shown(complete.at(time))


@pytest.mark.parametrize("detail", ["overview", "all"])
def test_a_replay_between_two_kept_pulses_shows_a_running_job_and_a_real_silence_does_not(job, detail):
    job.train(900)
    job.publish_all()
    present = Feed(open_log("log"), "simulated", detail).refresh()
    past = [present.at(job.now - 700 + seconds) for seconds in range(0, 40, 3)]
    assert {(at.state, *set(at.job.node_states(at.now).values())) for at in past} == {("running", "active")}
    assert present.at(job.now + 16).state == "lost"


def test_the_exported_events_are_complete(job):
    viewer = Viewer(Catalog(open_log("log")), Focus(view="events"), "page")
    viewer.draw()
    assert len(viewer.handle({"type": "export"}).text.splitlines()) == 1 + len(whole().job.events)


def test_thinning_keeps_when_a_script_with_no_optimizer_began_to_train():
    job = Simulation("log", 2, START)
    job.begin_round()
    job.train(2 * 3600)
    records = open_log("log").reader("simulated").poll().records
    plain = state.Job("").extended(item for item in records if not isinstance(item, ev.TrainingBegan))
    [before], [after] = (lanes(one, job.now, ["node-1"]) for one in (plain, plain.thin()))
    assert before.segments == after.segments
    assert after.segments[-1].phase == "training"


def test_what_a_nodes_ranks_have_in_common_is_stored_once():
    job = Simulation("log", 4, START)
    job.begin_round()
    job.hang(0)
    assert Path("log/simulated/node-3.000000.events.jsonl").read_text().count("MainThread") == 1
    snapshots = whole().job.round.snapshots
    assert [snapshots[rank].where.line for rank in (0, 1, 8, 31)] == [55, 61, 61, 58]
    assert Path("log/simulated/node-3.000000.events.jsonl").read_text().count("init_process_group") == 1
    assert [snapshots[rank].init.rank for rank in range(32)] == list(range(32))
    assert snapshots[25].frames == snapshots[24].frames
    assert snapshots[25].collectives != snapshots[24].collectives


def test_viewers_with_one_focus_share_a_picture(job):
    catalog = Catalog(open_log("log"))
    cache = catalog.cache("simulated")
    cache.moment = lambda moment=cache.moment(): moment  # noqa: B008
    first, second, guest = (Viewer(catalog, Focus(), "page", locked) for locked in ("", "", "No token."))
    assert first.draw() is second.draw()
    assert ("view only" in first.draw().html, "view only" in guest.draw().html) == (False, True)


def test_a_timeline_of_hundreds_of_rounds_stays_small_and_shows_the_faults(monkeypatch):
    monkeypatch.setattr(folder_reader, "EVENTS_LIMIT", 1000)
    Simulation("log", 2, START).weeks(0.2, restarts=100)
    html = Viewer(Catalog(open_log("log")), Focus(), "page", home="timeline").draw().html
    assert html.count('data-phase="training"') < 10
    assert html.count("ran out of memory") > 90
    job = Feed.open("log").refresh().job
    assert [round(level.value, 1) for level in step_rates(job, job.started, job.heard, most=20)] == [
        0.5
    ] * 101
