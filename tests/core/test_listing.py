"""The list of jobs: on the command line, in pandas, on the board and in /metrics."""

import itertools
import json
import os
import pwd
import shutil
import threading
import time
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import elasticboard as eb
from elasticboard import events as ev
from elasticboard.cli import main
from elasticboard.cli.jobs import say_others
from elasticboard.diagnosis import diagnose
from elasticboard.listing import Listing
from elasticboard.listing.summary import SILENT
from elasticboard.log import open_log
from elasticboard.reading.following import Follower
from elasticboard.server.metrics import JOBS, metrics
from elasticboard.views.catalog import OPEN_JOBS, Catalog
from elasticboard.views.scene import Focus
from elasticboard.views.viewer import Viewer
from tests.stories import Story, line, write

ORDER = ["hung", "killed", "failed", "healthy", "old-failure", "done"]


def hung():
    return Story().trains().blocked([0, 2], "all_reduce", 53).blocked([1], "barrier", 53)


def failed():
    return Story().trains().raises([1], "ValueError", "<b>bad</b>", 33).lose_connection([0, 2]).ends()


def done():
    return Story().trains().ends("finished", "succeed")


@pytest.fixture
def log(monkeypatch):
    """Jobs in every state, the most troubled one the oldest. None falls silent, however slow the test is."""
    monkeypatch.setattr("elasticboard.state.nodes.SILENT_AFTER", 500.0)
    monkeypatch.setattr("elasticboard.cli.jobs.OTHERS_TIME", 60.0)
    monkeypatch.setenv("ELASTICBOARD_LOG", "log")
    write(hung(), "log", "hung")
    write(failed(), "log", "old-failure", ago=3 * 86_400)
    write(failed(), "log", "failed", ago=3600)
    write(Story().trains(), "log", "killed", ago=3600)
    write(done(), "log", "done", ago=3600)
    write(Story().trains(), "log", "healthy")
    return "log"


def listed(capsys, *words):
    assert main(["jobs", "--json", *words]) == 0
    return json.loads(capsys.readouterr().out)


def test_jobs_in_trouble_come_first_with_step_goodput_and_trouble(log, capsys):
    rows = listed(capsys)
    assert [row["job"] for row in rows] == ORDER
    first = rows[0]
    assert {"job", "state", "round", "world_size", "name", "started"} <= first.keys()
    assert (first["step"], first["kind"], first["severity"]) == (50, "collective_mismatch", "error")
    assert first["goodput"] == eb.open(log, "hung").goodput
    assert [bool(row["trouble"]) for row in rows] == [True, True, True, False, True, False]
    main(["jobs"])
    header, row, *_ = capsys.readouterr().out.splitlines()
    assert header.split()[-3:] == ["STEP", "GOODPUT", "TROUBLE"]
    assert "Deadlock: rank 1" in row


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--live"], ["hung", "healthy"]),
        (["--trouble"], ["hung", "killed", "failed", "old-failure"]),
        (["--filter", "valueerror OLD"], ["old-failure"]),
        (["--filter", "lost"], ["killed"]),
        (["--live", "--filter", "deadlock"], ["hung"]),
        (["--filter", "(["], []),
    ],
)
def test_filters(log, capsys, words, expected):
    assert [row["job"] for row in listed(capsys, *words)] == expected


def test_the_data_frame_has_the_same_jobs_and_its_columns_when_empty(log):
    frame = eb.jobs()
    assert list(frame["job"]) == ORDER
    assert list(eb.jobs(log, "train", only="live")["state"]) == ["hung", "running"]
    assert eb.jobs("nowhere").dtypes.equals(frame.dtypes)
    with pytest.raises(ValueError, match="only must be one of"):
        eb.jobs(only="hung")


def test_jobs_that_are_over_are_read_once_until_they_change(log, monkeypatch, tmp_path):
    monkeypatch.setenv("ELASTICBOARD_CACHE", str(tmp_path / "cache"))
    before, opened, original = Listing(open_log(log)).summaries(), [], Follower.__init__
    monkeypatch.setattr(Follower, "__init__", lambda *args: (opened.append(args[2]), original(*args))[1])
    assert Listing(open_log(log)).summaries() == before
    assert sorted(opened) == ["healthy", "hung"]
    write(Story().trains().later(1).add(0, ev.TrainingBegan()).ends("finished", "succeed"), log, "killed")
    states = {item.job: item.state for item in Listing(open_log(log)).summaries()}
    assert states["killed"] == "succeeded"
    [file] = (tmp_path / "cache").iterdir()
    file.write_bytes(b"\xff{")
    assert {item.job: item.state for item in Listing(open_log(log)).summaries()} == states


def test_bare_diagnose_mentions_other_live_jobs_in_trouble(log, capsys):
    assert main(["diagnose"]) == 0
    out = capsys.readouterr().out
    assert "1 other live job is in trouble:\n  hung (hung): Deadlock" in out
    main(["diagnose", "--json"])
    assert [item["job"] for item in json.loads(capsys.readouterr().out)["other_jobs_in_trouble"]] == ["hung"]
    main(["diagnose", "--job", "healthy"])
    assert "other" not in capsys.readouterr().out


def test_records_name_their_job(log, capsys):
    main(["events", "--json", "--job", "hu"])
    assert {json.loads(line)["job"] for line in capsys.readouterr().out.splitlines()} == {"hung"}


def test_several_logs_make_one_list_and_a_copy_is_listed_once(log, capsys, tmp_path):
    write(hung(), "other", "elsewhere")
    shutil.copytree("log/done", "other/done")
    sources = {row["job"]: row["source"] for row in listed(capsys, log, "other")}
    assert len(sources) == len(ORDER) + 1
    assert (sources["elsewhere"], sources["done"]) == (str(tmp_path / "other"), str(tmp_path / "log"))
    viewer = Viewer(Catalog(open_log(log), more=[open_log("other")]), Focus(job="elsewhere"), "page")
    assert "Deadlock" in viewer.draw().html


def test_a_log_that_breaks_does_not_hide_the_others(log, tmp_path):
    (tmp_path / "broken").write_text("")
    html = Viewer(Catalog(open_log("broken"), more=[open_log(log)]), Focus(view="jobs"), "page").draw().html
    assert "broken is a file" in html
    assert "Deadlock" in html


def test_the_board_filters_and_escapes(log):
    viewer = Viewer(Catalog(open_log(log)), Focus(view="jobs"), "page")

    def shown():
        html = viewer.draw().html
        assert "<b>bad</b>" not in html
        places = {job: html.find(f'data-key="{job}"') for job in ORDER}
        return sorted((job for job in ORDER if places[job] >= 0), key=places.get)

    assert shown() == ORDER
    viewer.handle({"type": "look", "changes": {"only": "trouble", "filter": "bad"}})
    assert shown() == ["failed", "old-failure"]
    assert "filter=bad&amp;only=trouble" in viewer.draw().html


def test_live_and_silent_jobs_stay_in_the_metrics_behind_many_newer_ones(log):
    for index in range(OPEN_JOBS + 1):
        write(done(), log, f"newer-{index}", ago=700)
    families = text_string_to_metric_families(metrics(Catalog(open_log(log))).decode())
    samples = [sample for family in families for sample in family.samples]
    jobs = {sample.labels["job_id"] for sample in samples}
    assert {job for job in jobs if "newer" not in job} == {"hung", "healthy", "killed"}
    assert len(jobs) == JOBS + 3
    errors = {
        sample.labels["job_id"]: (sample.labels["kind"], sample.value)
        for sample in samples
        if sample.name == "elasticboard_active_findings" and sample.labels["severity"] == "error"
    }
    assert (errors["hung"], errors["healthy"]) == (("collective_mismatch", 1), ("", 0))


def test_a_job_of_nothing_but_damaged_lines_is_unreadable(log, capsys):
    for file in Path(log, "done").glob("*.jsonl"):
        file.write_bytes(b"\xff{\n")
    [row] = listed(capsys, "--filter", "done")
    assert (row["state"], row["trouble"][:31]) == ("unreadable", "No line of job done can be read")


def test_a_job_that_breaks_diagnosis_hides_no_other(log, capsys, monkeypatch):
    monkeypatch.setattr(
        "elasticboard.reading.feed.diagnose",
        lambda job, now: 1 / 0 if job.id == "hung" else diagnose(job, now),
    )
    troubles = {row["job"]: row["trouble"] for row in listed(capsys)}
    assert troubles.keys() == set(ORDER)
    assert troubles["hung"].startswith("Cannot read job hung: ZeroDivisionError")
    assert main(["diagnose"]) == 0
    assert b'job_id="healthy"' in metrics(Catalog(open_log(log)))


def test_diagnose_does_not_wait_for_another_job_that_is_slow_to_read(log, capsys, monkeypatch):
    answered, read = threading.Event(), Listing.summary
    monkeypatch.setattr("elasticboard.cli.jobs.OTHERS_TIME", 0.01)
    monkeypatch.setattr(Listing, "summary", lambda *args: answered.wait(60) and read(*args))
    assert main(["diagnose"]) == 0
    answered.set()
    assert "There was no time to read every other job" in capsys.readouterr().out


def test_a_user_without_a_home_gets_the_list_and_no_stray_folder(log, capsys, monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "ELASTICBOARD_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    before = os.listdir()
    assert [row["job"] for row in listed(capsys)] == ORDER
    assert os.listdir() == before


def test_the_trouble_of_a_silent_job_is_its_silence_unless_it_had_an_error():
    story = Story().trains().blocked([0, 2], "all_reduce", 53, idle=60)
    story.snapshot([1], [line(30, "time.sleep(999)")], idle=60, positions={"gloo:0": 52})
    write(story, "log", "stalled", ago=3600)
    write(hung(), "log", "hung", ago=3600)
    troubles = {item.job: item.trouble for item in Listing(open_log("log")).summaries()}
    assert (troubles["stalled"], troubles["hung"][:8]) == (SILENT, "Deadlock")


def test_a_live_job_whose_clock_and_file_times_are_an_hour_behind_is_not_lost(monkeypatch):
    write(hung(), "log", "behind", ago=3600)
    log, began, ticks = open_log("log"), time.time(), itertools.count()
    monkeypatch.setattr("elasticboard.state.nodes.SILENT_AFTER", 500.0)
    monkeypatch.setattr(log, "size_and_time", lambda job: (next(ticks), began - 3600))
    monkeypatch.setattr(log, "read_clock", lambda job: b"%f keeper" % (time.time() - 3600))
    listing = Listing(log)
    for _ in range(2):
        assert [(item.state, item.live) for item in listing.summaries()] == [("hung", True)]


def test_the_hint_at_other_jobs_names_an_etcd_log_without_its_password(capsys):
    say_others([], False, ["etcd://me:s3cret@127.0.0.1:1/runs"])
    assert "`elasticboard jobs etcd://127.0.0.1:1/runs --live`" in capsys.readouterr().out
