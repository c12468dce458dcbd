"""A warning that never passed is not called resolved once its job has ended."""

import pytest

from benchmarks import replay
from elasticboard import events as ev
from elasticboard.cli import main
from elasticboard.log import open_log
from elasticboard.reading.feed import Feed
from tests.board.builder import bad_gpu
from tests.board.reading import text
from tests.scenarios.test_replay import recording


def shown_everywhere(name, folder, capsys):
    """Gives the overview, and what `status` and `diagnose` print."""
    open_log(folder).writer(name, "recording").append(replay.load(recording(name)))
    printed = []
    for command in ("status", "diagnose"):
        assert main([command, str(folder)]) == 0
        printed.append(capsys.readouterr().out)
    return text(Feed.open(folder).refresh(), "overview"), *printed


@pytest.mark.parametrize("name", ["everyone_saves", "ddp_bypassed", "straggler"])
def test_a_warning_that_never_passed_has_held_to_the_end(name, tmp_path, capsys):
    for shown in shown_everywhere(name, tmp_path, capsys):
        assert "held to the end" in shown
        assert "resolved" not in shown
        assert "Nothing is wrong" not in shown


@pytest.mark.parametrize("name", ["healthy_slow_checkpoint", "passing_error"])
def test_trouble_that_passed_is_resolved(name, tmp_path, capsys):
    overview, status, diagnosis = shown_everywhere(name, tmp_path, capsys)
    assert "resolved" in overview
    assert "(resolved)" in diagnosis
    assert "held to the end" not in overview + status + diagnosis


def test_a_node_that_was_excluded_in_an_earlier_round_is_still_out():
    findings = bad_gpu().add(31, "node-0", ev.JobEnded("succeeded")).moment(31).findings
    assert [item.label for item in findings if item.kind == "node_excluded"] == ["INFO (held to the end)"]


def test_a_livelock_is_still_told_after_its_job_was_stopped(tmp_path, capsys):
    for shown in shown_everywhere("livelock", tmp_path, capsys):
        assert "no step has been made" in shown
        assert "resolved" not in shown
