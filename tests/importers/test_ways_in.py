"""Every reader of a log also reads dumps and text logs, and changes nothing."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import elasticboard as eb
from benchmarks.simulated_dumps import faulty_job, write
from elasticboard.cli import main
from elasticboard.reading import sources
from elasticboard.reading.feed import CommandError, Feed
from elasticboard.views.controls import why_not
from elasticboard.views.report import report
from elasticboard.views.scene import Focus, Scene
from tests.importers.reading import LOGS, SAMPLES, told, traceback


@pytest.fixture(params=["dumps", "text"])
def source(request):
    """A source in which rank 1 is at fault."""
    if request.param == "text":
        return str(LOGS / "exception.txt")
    job, _ = faulty_job(0, "stops")
    job.limit = [len(program) - (rank == 1) for rank, program in enumerate(job.programs)]
    return str(write(job.dumps(), Path("dumps")))


def test_the_reading_commands(source, capsys):
    assert main(["diagnose", source, "--json"]) == 1
    answer = json.loads(capsys.readouterr().out)
    assert (answer["findings"][0]["culprits"], answer["imported"]["world_size_stated"]) == ([1], True)
    for command, words in (
        (["status"], "ERROR Rank 1"),
        (["jobs"], answer["state"]),
        (["events", "--follow"], "[inferred]"),
        (["stacks"], "train.py"),
        (["report", "-o", "out.html"], "Wrote"),
    ):
        assert (main([*command, source]), words in capsys.readouterr().out) == (0, True), command


def test_python_opens_them_and_commands_are_refused(source):
    job = eb.open(source)
    assert (job.diagnose()[0].culprits, 1 in set(job.ranks()["rank"]), len(job.events()) > 3) == (
        [1],
        True,
        True,
    )
    feed = Feed.open(source)
    moment = feed.refresh()
    assert "read from files" in why_not(Scene(moment, moment, Focus()), "restart")
    with pytest.raises(CommandError, match="read from files"):
        feed.send("stop", origin="cli")


def test_a_pipe_is_read_with_nothing_heavy_imported():
    script = "import sys, elasticboard.cli as c; print(c.main(['diagnose', '-']), *sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script], input=SAMPLES["watchdog"], capture_output=True, text=True
    )
    code, *loaded = done.stdout.splitlines()[-1].split()
    assert (code, {"torch", "panel", "pandas", "numpy"} & set(loaded)) == ("1", set())


def test_nothing_recognisable_exits_2(capsys):
    Path("notes.txt").write_text("loss 0.3\n")
    assert (main(["diagnose", "notes.txt"]), "nothing recognisable" in capsys.readouterr().err) == (2, True)


def test_a_mistyped_file_is_not_taken_for_an_empty_log(capsys):
    assert (main(["diagnose", "trian.log"]), "no such file" in capsys.readouterr().err) == (2, True)


def test_a_logs_text_stays_text(capsys):
    seen = told(traceback("ValueError: <script>alert(1)</script>\x1b]0;title\x07", rank=1))
    assert "<script>" not in report(seen)
    main(["diagnose", "node0.log"])
    assert "\\x1b]0;title\\x07" in capsys.readouterr().out


def test_a_large_file_shows_a_progress_bar_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(sources, "BAR_FROM", 1)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    told(SAMPLES["exception"])
    assert "Reading" in capsys.readouterr().err
