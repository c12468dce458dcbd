"""The `profile` command on lists of events: refusals, findings, and where the traces go."""

import pytest

from elasticboard import events as ev
from elasticboard.cli import main
from elasticboard.diagnosis import current_stall
from elasticboard.log import open_log
from elasticboard.log.traces import trace_path
from elasticboard.state import profile_progress, refusal
from elasticboard.views.catalog import Catalog
from elasticboard.views.scene import Focus
from elasticboard.views.viewer import Viewer
from tests.diagnosis.timed_job import TimedJob
from tests.stories import Story, line, write


def command(story, ranks=(1,), steps=3):
    return ev.Command("c", "profile", story.now + 20, story.round, ranks=ranks, steps=steps)


def reaches(story, *stages, rank=1, **fields):
    for stage in stages:
        story.add(rank, ev.ProfileProgress("c", rank, stage, **fields))
    return story


def waits_for_rank_1(story, seconds):
    story.later(seconds).blocked([0, 2], "all_reduce", 53, idle=seconds)
    return story.snapshot([1], [line(30, "optimizer.step()")], idle=seconds)


def has_straggler(story):
    story.pulse([0, 2], step=90, step_time=0.5, waiting=0.8, samples=60)
    return story.pulse([1], step=90, step_time=0.5, waiting=0.0, samples=60, busy_at=line(30))


@pytest.mark.parametrize(
    ("mode", "ranks", "steps", "reason"),
    [
        ("run", (0, 2), 100, None),
        ("watch", (1,), 1, None),
        ("attach", (1,), 1, "has no probe"),
        ("run", (3,), 1, "There is no rank 3"),
        ("run", (-1,), 1, "There is no rank -1"),
        ("run", (), 1, "1 to 64 ranks"),
        ("run", (0,), 0, "1 to 100 steps"),
        ("run", (0,), 101, "1 to 100 steps"),
    ],
)
def test_what_is_refused(mode, ranks, steps, reason):
    story = Story(3, mode=mode).trains()
    refused = refusal(story.job, command(story, ranks, steps), story.now)
    assert reason in refused if reason else refused is None


@pytest.mark.parametrize(
    "words", [["--steps", "0"], ["--rank", "3-1"], ["--rank", "0-999999999"], ["--rank", "x"]]
)
def test_bad_arguments_are_named(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["profile", *words])
    assert f"argument {words[0]}" in capsys.readouterr().err


def test_the_pause_is_no_hang_even_past_the_hang_timeout():
    story = reaches(Story(3, hang_timeout=5).trains(), "starting", "recording", "writing")
    [finding] = waits_for_rank_1(story, 20).findings
    assert (finding.severity, finding.summary) == (
        "info",
        "Rank 1 pauses for the profile that was asked for.",
    )
    assert current_stall(story.job).expected


@pytest.mark.parametrize(("stage", "seconds"), [("recording", 20), ("saved", 20), ("writing", 200)])
def test_a_wait_that_the_profiler_does_not_explain_is_found(stage, seconds):
    story = reaches(Story(3).trains(), "starting", stage)
    assert waits_for_rank_1(story, seconds).verdict.culprits == [1]


def test_a_deadlock_is_found_during_the_pause():
    story = reaches(Story(3).trains(), "starting", "writing")
    story.blocked([0, 2], "all_reduce", 53).blocked([1], "barrier", 53)
    assert story.verdict.kind == "collective_mismatch"


def test_a_recorded_rank_is_no_straggler_until_the_profile_is_long_past():
    story = reaches(Story(3).trains(), "starting", "recording", "writing", "saved")
    assert has_straggler(story.later(5)).is_quiet
    assert has_straggler(story.later(60)).verdict.kind == "straggler"


def test_recorded_steps_are_no_slowdown():
    job = TimedJob(lambda work: work.add("data", 0.3) if work.time >= 8 else None)
    job.run(30)
    story = job.story()
    assert story.verdict.kind == "slowdown"
    assert reaches(story, "starting", "recording").is_quiet


def test_the_straggler_that_is_being_profiled_stays_one():
    story = has_straggler(Story(3).trains())
    story.add(0, ev.FindingRaised(story.verdict))
    assert has_straggler(reaches(story, "starting", "recording")).verdict.active


def test_a_rank_that_is_killed_meanwhile_has_failed():
    story = reaches(Story(3).trains(), "starting", "recording").add(
        1, ev.WorkerExited(1, 1, signal="SIGKILL")
    )
    progress = profile_progress(story.job, command(story, (0, 1)), story.now)
    assert (progress[0], progress[1].describe()) == (None, "Rank 1 was not profiled: it ended first")


@pytest.fixture
def profiled(tmp_path):
    """A finished job in a folder, with one trace there and one on a host that does not share the folder."""
    log, story = open_log(tmp_path / "log"), Story(2).trains()
    here = trace_path(log, "job", "rank0.c")
    reaches(story, "saved", rank=0, path=str(here))
    reaches(story, "saved", rank=1, host="host-1", path="/scratch/rank1.c.pt.trace.json.gz")
    write(story.ends("finished", "succeed"), tmp_path / "log", "job", ago=100)
    here.parent.mkdir()
    here.write_bytes(b"trace")
    return log, here


def test_the_board_gives_only_the_traces_in_the_jobs_folder(profiled, tmp_path):
    log, here = profiled
    (tmp_path / "other").write_text("not a trace")
    (link := here.with_name("link.pt.trace.json.gz")).symlink_to(tmp_path / "other")
    viewer = Viewer(Catalog(log), Focus(), "page")
    assert f'data-trace="{here.name}"' in viewer.draw().html
    assert viewer.handle({"type": "trace", "name": here.name}).data == b"trace"
    for name in (link.name, "../job.json", "rank1.c.pt.trace.json.gz"):
        assert viewer.handle({"type": "trace", "name": name}) is None
    assert "It was written to host-1:/scratch/rank1.c" in viewer.draw().html


def test_export_copies_the_traces_and_prune_deletes_them(profiled, tmp_path):
    log, here = profiled
    assert main(["export", log.source, "-o", str(tmp_path / "copy")]) == 0
    assert (tmp_path / "copy/job/profiles" / here.name).read_bytes() == b"trace"
    assert main(["prune", log.source, "--older-than", "1s"]) == 0
    assert not (tmp_path / "log/job").exists()


def test_beside_an_etcd_log_the_trace_stays_on_its_node(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = trace_path(open_log("etcd://127.0.0.1:1"), "job", "rank0.c")
    assert path == tmp_path / "elasticboard-profiles/job/rank0.c.pt.trace.json.gz"


def test_the_board_names_the_place_of_a_trace_beside_an_etcd_log_and_offers_no_download(tmp_path):
    path = "/work/elasticboard-profiles/job/rank1.c.pt.trace.json.gz"
    write(reaches(Story(), "saved", host="host-1", path=path), tmp_path, "job", ago=100)
    page = Viewer(Catalog(open_log(tmp_path)), Focus(), "page").draw().html
    assert f">host-1:{path}<" in page
    assert "data-trace" not in page
