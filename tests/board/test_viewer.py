"""What a viewer does with a browser's messages, on a log that no job is behind."""

import shutil
import time

import pytest

from elasticboard import events as ev
from elasticboard.log import open_log
from elasticboard.reading.feed import COMMAND_LIFETIME, CommandError
from elasticboard.server.demos import Demos
from elasticboard.state import refusal
from elasticboard.views import catalog, viewer
from elasticboard.views.catalog import Catalog
from elasticboard.views.picture_cache import PictureCache
from elasticboard.views.scene import Focus
from elasticboard.views.viewer import Viewer
from tests.board.builder import Story


@pytest.fixture(autouse=True)
def always_read(monkeypatch):
    monkeypatch.setattr(PictureCache, "paced", False)


@pytest.fixture
def story(tmp_path):
    # It reaches into the future, so that the job does not fall silent however slow the test is.
    return Story.recent(20).meet(2).pulse(10, 50).pulse(3600, 50).write(tmp_path)


def viewer_of(folder, job="", **options):
    return Viewer(Catalog(open_log(folder)), Focus(job=job), origin="page", **options)


def click(verb="kill", **fields):
    press = {
        "type": "press",
        "verb": verb,
        "job": "job-1",
        "round": 1,
        "issued": time.time(),
        "node": "node-1",
    }
    return press | fields


def sent(folder):
    return open_log(folder).commands("job-1").poll()


def test_a_click_is_pending_until_its_result_is_logged(story, tmp_path):
    looking = viewer_of(tmp_path)
    looking.handle(click())
    [command] = sent(tmp_path)
    assert (command.verb, command.node, command.round, command.origin) == ("kill", "node-1", 1, "page")
    assert "<span>pending</span>" in looking.draw().html
    story.add(20, "", ev.CommandResult(command, False, "Not today.")).write(tmp_path)
    assert "<span>refused</span>" in looking.draw().html
    assert "Not today." in looking.draw().html


def test_a_click_that_waited_in_a_queue_has_expired(story, tmp_path):
    viewer_of(tmp_path).handle(click(issued=time.time() - COMMAND_LIFETIME - 1))
    assert "expired" in refusal(story.moment(20).job, sent(tmp_path)[0], time.time())


def test_a_click_that_waited_for_a_cell_expires_sooner(story, tmp_path):
    inline = Viewer(Catalog(open_log(tmp_path)), Focus(), origin="notebook")
    inline.handle(click(issued=time.time() - viewer.QUEUED_TOO_LONG - 1))
    assert "expired" in refusal(story.moment(20).job, sent(tmp_path)[0], time.time())


def test_a_browser_cannot_lengthen_a_commands_lifetime(story, tmp_path):
    viewer_of(tmp_path).handle(click(issued=time.time() + 3600))
    assert sent(tmp_path)[0].expires <= time.time() + COMMAND_LIFETIME


def test_a_click_counts_against_the_round_that_was_on_the_screen(story, tmp_path):
    story.meet(15).write(tmp_path)
    viewer_of(tmp_path).handle(click(round=1))
    assert "against rendezvous version 1" in refusal(story.moment(20).job, sent(tmp_path)[0], time.time())


def test_a_locked_viewer_sends_and_starts_nothing(story, tmp_path):
    started = []
    looking = viewer_of(tmp_path, locked="View only.", start_scenario=lambda *asked: started.append(asked))
    for message in (
        {"type": "look", "changes": {"locked": ""}},
        click(),
        {"type": "start", "scenario": "train"},
    ):
        looking.handle(message)
    assert (sent(tmp_path), started) == ([], [])
    assert "That was not done. View only." in looking.draw().html


@pytest.mark.parametrize("message", [None, "kill", {"type": "exec"}, click("rm"), click(count="many")])
def test_a_message_that_makes_no_sense_is_told_and_does_nothing(story, tmp_path, message):
    looking = viewer_of(tmp_path)
    looking.handle(message)
    assert "That was not done." in looking.draw().html
    assert sent(tmp_path) == []


@pytest.mark.parametrize("name", ["../train", "/bin/sh", "train.py", "train --steps 1", ""])
def test_only_bundled_scenarios_can_be_started(tmp_path, name):
    with pytest.raises(CommandError, match="There is no scenario"):
        Demos(Catalog(open_log(tmp_path))).start(name, "")


@pytest.mark.parametrize("job", ["other", "../job-1", "."])
def test_an_unknown_job_is_told_beside_the_list_of_those_there_are(story, tmp_path, job):
    shown = viewer_of(tmp_path, job).draw().html
    assert "There is no job" in shown
    assert "<b>mnist</b>" in shown


def test_a_log_that_vanishes_leaves_the_last_picture_and_says_so(story, tmp_path):
    looking = viewer_of(tmp_path)
    looking.draw()
    shutil.rmtree(tmp_path / "job-1")
    shown = looking.draw().html
    assert "does not exist. This is the last picture" in shown
    assert "node-2" in shown


def test_a_job_in_a_newer_format_does_not_spoil_the_list(story, tmp_path):
    (tmp_path / "future").mkdir()
    (tmp_path / "future/job.json").write_text('{"format": "elasticboard", "version": 99}')
    looking = viewer_of(tmp_path, "job-1")
    looking.handle({"type": "look", "changes": {"view": "jobs"}})
    assert "Upgrade elasticboard" in looking.draw().html
    assert "<b>mnist</b>" in looking.draw().html


def test_viewers_share_a_feed_and_old_ones_are_let_go(story, tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "OPEN_JOBS", 1)
    Story().write(tmp_path, "job-2")
    jobs = Catalog(open_log(tmp_path))
    first = jobs.feed("job-1")
    assert jobs.feed("job-1") is first
    jobs.feed("job-2")
    assert jobs.feed("job-1") is not first


def test_a_view_that_fails_says_so_once_and_leaves_the_others(story, tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(viewer.VIEWS, "overview", lambda scene: 1 / 0)
    looking = viewer_of(tmp_path)
    assert all("ZeroDivisionError" in looking.draw().html for _ in range(2))
    assert len(caplog.records) == 1
    looking.handle({"type": "look", "changes": {"view": "rendezvous"}})
    assert "Rank map" in looking.draw().html


def test_going_back_restores_all_that_the_address_holds_and_no_more(story, tmp_path):
    looking = viewer_of(tmp_path, "job-1")
    looking.handle({"type": "look", "changes": {"view": "events", "search": "rank 1", "topic": "workers"}})
    assert 'data-query="job=job-1&amp;view=events&amp;search=rank+1&amp;topic=workers"' in looking.draw().html
    looking.handle({"type": "open", "query": {"job": "job-1", "view": "ranks", "rank": "2", "lanes": "3"}})
    assert looking.focus == Focus(job="job-1", view="ranks", rank=2)
