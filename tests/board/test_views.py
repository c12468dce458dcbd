"""What the views say about jobs made of events."""

import csv
import html
import io
import re
from html.parser import HTMLParser

import pytest
from msgspec.structs import replace

from elasticboard import events as ev
from elasticboard.views.board import VIEWS, board
from elasticboard.views.controls import why_not
from elasticboard.views.events import as_csv
from elasticboard.views.markup import Html, tag
from elasticboard.views.rank_grid import TONE_COLOURS
from elasticboard.views.rank_status import rank_statuses
from elasticboard.views.report import report, stylesheet
from elasticboard.views.scene import Focus, Scene
from tests.board.builder import NASTY, Story, nasty_story, recovered, restarting
from tests.board.reading import scene_of, text


def elements(markup):
    found = []
    parser = HTMLParser()
    parser.handle_starttag = lambda name, attributes: found.append((name, dict(attributes)))
    parser.feed(markup)
    return found


def test_text_is_escaped_and_markup_is_not():
    built = tag("p.a.b", "<b>", tag("i", 1234), None, False, ["x", ["y"]], title='"', hidden=True, id=None)
    assert built == '<p class="a b" title="&#34;" hidden>&lt;b&gt;<i>1,234</i>xy</p>'
    assert tag("p", "caf\udce9\x1b").encode() == b"<p>caf?\\x1b</p>"


@pytest.mark.parametrize("view", [*VIEWS, "report"])
def test_users_text_stays_text(view):
    moment = nasty_story().moment(10)
    scene = scene_of(moment, search=NASTY[:20], node=NASTY)
    markup = report(moment) if view == "report" else board(scene, VIEWS[view](scene), Html())
    assert NASTY in html.unescape(markup)
    for name, attributes in elements(markup):
        assert name not in ("script", "img")
        assert "onerror" not in attributes


def test_a_spreadsheet_runs_nothing_from_the_csv():
    job = nasty_story().moment(10).job
    rows = list(csv.DictReader(io.StringIO(as_csv(job.events))))
    assert len(rows) == len(job.events)
    assert {row["node"] for row in rows} == {"", NASTY, "'=cmd()"}


@pytest.mark.parametrize("view", VIEWS)
def test_every_view_can_show_every_moment_of_a_job(view):
    story = recovered().deadlock(31, 0).add(33, "", ev.JobEnded("stopped"))
    present = story.moment(40)
    for time in [story.start - 1, *sorted({record.time for record in story.records})]:
        scene = Scene(present.at(time), present, Focus(view=view, rank=2, round=1))
        assert VIEWS[view](scene).startswith("<")


def test_the_header_has_the_headline_figures():
    shown = text(recovered().moment(30), "header")
    for part in ("mnist", "running", "v2", "2 on 2 nodes", "Restarts 1 of 3", "Step 150", "10.0/s"):
        assert part in shown


def test_a_silent_log_is_called_stale_and_then_lost():
    story = recovered()
    stale, lost = (board(scene_of(story.moment(at)), Html(), Html()) for at in (38, 90))
    assert "nothing has reached the log for 8.0 s" in stale
    assert "<span>running</span>" in stale
    assert "<span>lost</span>" in lost


def test_rendezvous_history_tells_who_left_and_who_changed_rank():
    shown = text(recovered().moment(30), "rendezvous")
    assert "node-0 was lost − left node-0 ⇄ changed rank node-1 (rank 1 → 0), node-2 (rank 2 → 1)" in shown
    assert "Rank map of version 2" in shown
    assert "rank 2 node-2 2 host-2 0 5002" in text(recovered().moment(30), "rendezvous", round=1)


def test_work_at_risk_is_counted_from_the_last_save_that_is_whole():
    story = Story().meet(2).save(8, 30, "/ckpt/a.pt").save(10, 50, "/ckpt/b.pt", "failed").pulse(13, 80)
    assert "Step 30 Saved 4 s ago Work at risk 50 steps, 4.5 s a.pt" in text(story.moment(13), "checkpoints")


def test_pulses_at_different_times_are_no_lag_and_a_stuck_rank_is():
    story = Story().meet(2).pulse(10, 50, odd={2: {"step": 20, "idle": 3.0}})
    story.add(10.9, "node-0", ev.Pulse(ranks=(ev.RankPulse(0, 59, step_time=0.1),)))
    moment = story.moment(11)
    assert [item.lag for item in rank_statuses(scene_of(moment), moment.job.round)] == [0, 0, 39]


@pytest.mark.parametrize(
    ("colour", "odd", "expected"),
    [
        ("memory", {"memory": 1 << 32}, "Largest: rank 300 (4.0 GiB)"),
        ("step_time", {"step_time": 2.0}, "Slowest: rank 300 (2.0 s)"),
        ("lag", {"step": 10, "idle": 9.0}, "Furthest behind: rank 300 (40 steps behind)"),
    ],
)
def test_a_large_grid_names_its_outlier(colour, odd, expected):
    moment = Story(nodes=64, nproc=8).meet(2).pulse(10, 50, odd={300: odd}).moment(10)
    assert expected in text(moment, "ranks", colour=colour)


def test_no_view_grows_with_the_number_of_ranks():
    moment = Story(nodes=2048, nproc=8).meet(2).pulse(10, 50, output="x").deadlock(12, 9001).moment(12)
    for view in VIEWS:
        assert len(VIEWS[view](scene_of(moment, view=view))) < 80_000, view


def test_the_bitmap_has_the_colours_of_the_stylesheet():
    assert dict(re.findall(r"^\.(\w+) \{ --tone: (#\w+)", stylesheet(), re.MULTILINE)) == TONE_COLOURS


def test_output_is_bounded_and_shown_as_a_terminal_would():
    output = "x" * 50_000 + "\n\x1b[32m 10%\r100%\x1b[0m\n"
    shown = text(Story(nodes=1).meet(2).pulse(9, 1, output=output).moment(9), "output")
    assert "x … 100% This log has only the last 2 kB" in shown
    assert len(shown) < 9_000


def test_a_button_that_cannot_work_has_a_reason():
    live, foreign = recovered().moment(30), recovered(launcher=False).moment(30)
    ended = recovered().add(30, "", ev.JobEnded("failed")).moment(30)
    assert why_not(scene_of(live), "kill", "node-1") is None
    assert why_not(scene_of(live), "restart", "node-0") is None
    assert why_not(scene_of(live), "kill", "node-0") == "node-0 is not running."
    assert why_not(scene_of(live), "kill", "node-9") == "There is no node node-9."
    assert why_not(scene_of(live, locked="View only."), "stacks") == "View only."
    assert "embedded launcher" in why_not(scene_of(foreign), "freeze", "node-1")
    assert why_not(scene_of(foreign), "restart", "node-0") == "node-0 is not running."
    assert "has ended" in why_not(scene_of(ended), "stop")
    assert "replay" in why_not(Scene(live.at(live.now - 5), live, Focus()), "stop")


def test_a_focus_takes_what_makes_sense_of_a_url():
    asked = {"view": "hang", "rank": "7", "time": "nan", "round": "-1", "colour": "pink", "other": "1"}
    assert Focus(job="a").changed(asked) == replace(Focus(job="a"), view="hang", rank=7)


def verdict_buttons(story, **fields):
    moment = story.moment(30)
    moment.__dict__["findings"] = [ev.Finding(**{"kind": "x", "summary": "", "round": 2} | fields)]
    found = elements(VIEWS["verdict"](scene_of(moment)))
    return [f"{item['data-verb']} {item['data-node']}".strip() for _, item in found if "data-verb" in item]


@pytest.mark.parametrize(
    ("fields", "buttons"),
    [
        ({"severity": "error", "blocking": True, "nodes": ["node-1"]}, ["restart", "stop"]),
        ({"severity": "warning", "blocking": True}, ["stacks", "restart"]),
        ({"severity": "warning", "kind": "straggler", "nodes": ["node-2"]}, ["stacks", "drain node-2"]),
        ({"severity": "error", "nodes": ["node-0"]}, ["restart node-0"]),
        ({"severity": "info", "blocking": True}, []),
    ],
)
def test_the_verdict_offers_the_button_that_fits(fields, buttons):
    assert verdict_buttons(recovered(), **fields) == buttons


def test_too_few_nodes_to_meet_offers_to_restart_the_dead_one():
    story = recovered().add(30, "node-1", ev.RendezvousWaiting("nodes", present=1, needed=2))
    assert verdict_buttons(story, severity="warning", blocking=True, nodes=["node-1"]) == ["restart node-0"]


def test_every_past_incident_is_on_some_page():
    moment = restarting(30).moment(309)
    pages = [text(moment, "verdict", offset=offset) for offset in (0, 12, 24)]
    assert "incidents 13–24 of 30" in pages[1]
    assert re.findall(r"Failure (\d+)", " ".join(pages)) == [str(turn) for turn in range(30, 0, -1)]
