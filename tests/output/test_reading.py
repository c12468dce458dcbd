"""`elasticboard logs`, `job.logs()`, the Output view, export and prune, on stored output."""

import html
import json
import re
import time

import pytest

import elasticboard as eb
from elasticboard import events as ev
from elasticboard.cli import main
from elasticboard.log import open_log
from elasticboard.log.output import OutputFolder
from elasticboard.reading.feed import Feed
from elasticboard.reading.output import GAP, OutputCursor
from elasticboard.views import output as view
from elasticboard.views.catalog import Catalog
from elasticboard.views.picture_cache import PictureCache
from elasticboard.views.report import report
from elasticboard.views.scene import Focus
from elasticboard.views.viewer import Viewer
from tests.board.builder import START, Story
from tests.board.reading import words
from tests.output.crashed import TRACEBACK, crashed_and_restarted
from tests.output.stored import Printer


@pytest.fixture
def job(tmp_path):
    return crashed_and_restarted(tmp_path / "elasticboard-logs", "job")


def logs(capsys, *flags):
    assert main(["logs", *flags]) == 0
    return capsys.readouterr().out.splitlines()


class Board:
    def __init__(self, monkeypatch, **focus):
        monkeypatch.setattr(PictureCache, "paced", False)
        self._viewer = Viewer(Catalog(open_log()), Focus(**focus), "notebook")

    @property
    def html(self):
        return self._viewer.draw().html

    @property
    def lines(self):
        found = re.findall(r"</time><span>(.*?)</span></div>", self.html.partition('class="lines"')[2])
        return [words(line).rstrip(" .") for line in found]

    def look(self, **changes):
        self._viewer.handle({"type": "look", "changes": changes})

    def click(self, label):
        changes = re.search(rf'data-set="([^"]*)"[^>]*>(?:<time>[\d:]*</time><span>)?{label}', self.html)[1]
        self.look(**json.loads(html.unescape(changes)))


def test_the_command_filters_by_rank_round_and_pattern(job, capsys):
    assert logs(capsys, "--rank=1", "--round=1")[-3:] == TRACEBACK.splitlines()
    assert logs(capsys, "--grep=^hello") == [
        f"[v{v} rank {r}] hello from {r}" for v in (1, 2) for r in (0, 1)
    ]
    assert logs(capsys, "--rank=1", "--grep=(?i)valueerror.*batch$") == ["[v1] ValueError: <b>bad</b> batch"]
    assert logs(capsys, "--round=2", "--tail=1") == ["[rank 1] hello from 1"]
    for count in (0, 2, 3, 500, 2_000):
        assert logs(capsys, f"--tail={count}") == logs(capsys)[::-1][:count][::-1]
    assert logs(capsys, "--grep=^17|\\d{10}") == []  # the files' own time stamps are not searched
    [line] = map(json.loads, logs(capsys, "--json", "--grep=ValueError"))
    assert (line["round"], line["rank"], line["stream"]) == (1, 1, "stderr")


def test_output_stays_text_on_a_terminal(job, capsys):
    Printer(job, 3).write(b"\x1b]0;title\x07\x1b[1;31mred\x1b[0m {0} \x1bc\x07 \xff\xe2\x80\xa8!\n")
    assert main(["logs", "--grep=red"]) == 0
    assert capsys.readouterr().out == "[v3 rank 0] red {0} \\x1bc\\x07 \ufffd\u2028!\n"


@pytest.mark.parametrize(
    ("flag", "reason"),
    [
        ("--rank=2", "no rank 2"),
        ("--round=0", "no round 0"),
        ("--grep=(", "not a regular"),
        ("--rank=-1", "whole"),
    ],
)
def test_a_bad_choice_is_refused_with_its_reason(job, capsys, flag, reason):
    with pytest.raises(SystemExit, match="2"):
        raise SystemExit(main(["logs", flag]))
    assert reason in capsys.readouterr().err


def test_the_dataframe(job):
    frame = eb.open().logs(rank=1)
    assert list(frame.columns) == ["time", "round", "rank", "stream", "text"]
    assert frame.groupby("round").size().to_dict() == {1: 1_004, 2: 1}
    assert eb.open().logs(frame["rank"][0], 1, grep="bad").text.tolist() == ["ValueError: <b>bad</b> batch"]
    assert eb.open().logs(grep="nothing has this").dtypes.equals(frame.dtypes)
    with pytest.raises(ValueError, match="no round 7"):
        eb.open().logs(round=7)


def test_following_gives_each_line_once_across_parts_and_rounds(tmp_path):
    cursor, job = OutputCursor(OutputFolder(tmp_path), None, None, None), Story().moment(0).job

    def new(is_last=False):
        return [line.text.rstrip(" .") for line in cursor.read(job, is_last)]

    rank = Printer(tmp_path).write("one\ntw")
    assert (new(), new()) == (["one"], [])
    rank.write("o\n").count(0, 1_000)
    Printer(tmp_path, 2).write("again\n 50%")
    assert new() == ["two", *(f"line {number}" for number in range(1_000)), "again"]
    assert new(is_last=True) == [" 50%"]


def test_follow_ends_with_the_job(tmp_path, capsys, monkeypatch):
    log, story = tmp_path / "elasticboard-logs", Story.recent(5, nodes=1).meet(2)
    story.write(log, "job")
    rank = Printer(log / "job").write("before\n")

    def the_job_goes_on(_):
        monkeypatch.setattr(time, "sleep", lambda _: None)
        rank.write("after\nno end")
        story.add(4, "node-0", ev.JobEnded("succeeded")).write(log, "job")

    monkeypatch.setattr(time, "sleep", the_job_goes_on)
    assert logs(capsys, "--follow", "--rank=0") == ["[v1] before", "[v1] after", "[v1] no end"]


def test_a_log_with_only_tails_shows_and_follows_those(tmp_path, capsys):
    story = Story(nodes=1).meet(2).pulse(5, 1, output="a\nb\n 10%\r 20%")
    story.write(tmp_path / "elasticboard-logs", "old")
    assert main(["logs", "--rank=0", "--round=1"]) == 0
    assert capsys.readouterr() == (
        "a\nb\n 20%\n",
        "elasticboard: this log has only the last 2 kB of each rank's output.\n",
    )
    cursor = OutputCursor(None, 0, None, None)
    assert [line.text for line in cursor.read(story.moment(5).job, False)] == ["a", "b"]
    story.pulse(6, 2, output="b\n100%\nc\n")
    assert [line.text for line in cursor.read(story.moment(6).job, False)] == ["100%", "c"]


def test_export_copies_the_output_and_prune_deletes_it(job, tmp_path, capsys):
    before = logs(capsys)
    assert main(["export", "-o", "copy"]) == main(["prune", "--older-than=0s", "--lost"]) == 0
    capsys.readouterr()
    assert (logs(capsys, "copy"), job.exists()) == (before, False)


def test_a_past_crash_is_one_click_from_its_traceback_and_in_the_report(job, monkeypatch):
    board = Board(monkeypatch)
    board.click("Traceback of rank 1")
    assert board.lines[-1] == "ValueError: <b>bad</b> batch"
    assert "<b>bad" not in board.html
    assert "step(batch) # only in the output" in words(report(Feed.open().refresh()))


@pytest.mark.parametrize("tab", ["output", "ranks"])
def test_a_silent_rank_is_told_apart_from_a_job_without_output(job, monkeypatch, tab):
    next(job.glob("output/2/1.*")).unlink()
    said = "Rank 1 has no output in this version, but other ranks have."
    assert said in Board(monkeypatch, view=tab, rank=1).html
    next(job.glob("output/2/0.*")).unlink()
    assert "output is not stored" in Board(monkeypatch, view=tab, rank=1).html


def test_pages_of_one_rank_join_up_and_a_match_leads_to_its_surroundings(job, monkeypatch):
    board, seen = Board(monkeypatch, view="output", rank=1, round=1), []
    for _ in range(3):
        seen = board.lines + seen
        board.click("Older")
    assert (board.lines + seen)[1:-3] == [f"line {number}" for number in range(1_000)]
    board.click("Newer")
    assert board.lines == seen[: view.PAGE]
    board.look(grep="LINE 123", rank=None)
    assert board.lines == ["line 123"]
    board.click("<mark>line 123")
    assert (board.lines[-1], board.html.count('class="stdout marked"')) == ("line 137", 1)


def test_a_long_search_goes_on_in_the_next_picture(job, monkeypatch):
    monkeypatch.setattr(view, "SEARCH_SECONDS", 1e-9)
    board = Board(monkeypatch, view="output", rank=1, round=1, grep="hello")
    assert "Still searching" in board.html
    assert ["hello from 1"] in [board.lines for _ in range(5)]
    assert "Still searching" not in board.html


def test_the_view_tells_of_a_gap_and_a_replay_shows_no_later_line(job, monkeypatch):
    next(job.glob("output/1/1.2.*")).unlink()
    board = Board(monkeypatch, view="output", rank=1, round=1)
    assert GAP.rstrip(".") in board.lines
    board.look(time=START + 3)
    assert board.lines == ["hello from 1"]


@pytest.mark.parametrize("flags", [(), ("--grep", "line [12]")])
@pytest.mark.parametrize("count", [0, 1, 3, 30])
def test_the_tail_of_many_ranks_is_the_end_of_all_their_lines(job, tmp_path, capsys, flags, count):
    for rank in range(12):
        printer = Printer(tmp_path / "elasticboard-logs/job", round=3, rank=rank, clock_offset=rank * 5 % 12)
        printer.count(0, 1 + rank % 4).write("a progress bar" * (rank % 5 == 0))
    everything = logs(capsys, *flags)
    assert logs(capsys, *flags, "--tail", str(count)) == everything[max(0, len(everything) - count) :]
