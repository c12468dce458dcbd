"""The profiler in a real rank, under a real monitor."""

import gzip
import json
import sys
from pathlib import Path

import pytest

from agent_plugin.monitor import profiles
from agent_plugin.probe.profiling.quiet import quietly
from elasticboard.events import Command, ProfileProgress
from tests.probe.watched import Watched
from tests.waiting import wait_for

TRAINEE = str(Path(__file__).with_name("trainee.py"))


@pytest.mark.slow
def test_a_rank_is_recorded_and_notices_nothing(tmp_path, monkeypatch):
    def profile(name, steps=100, patience=120.0, long_step=120.0):
        monkeypatch.setattr(profiles, "STEP_TIMEOUT", patience)
        monkeypatch.setattr(profiles, "LONG_STEP", long_step)
        command = Command(name, "profile", 0, 1, ranks=(0,), steps=steps)
        watched.monitor.profiles.order(command, watched.monitor.workers)

        def outcome():
            logged = watched.job.all(ProfileProgress)
            return next((item for item in logged if item.command == name and item.is_final), None)

        return wait_for(outcome, f"the end of the profile {name}")

    def reach(act):
        wait_for((tmp_path / f"in-{act}").exists, f"the act {act}")

    with Watched(tmp_path) as watched:
        process = watched.start(sys.executable, TRAINEE)
        try:
            reach("plain")
            plain = profile("plain", steps=3)
            (tmp_path / "plain").touch()
            reach("idle")
            idle = profile("idle", patience=0.0)
            (tmp_path / "idle").touch()
            evaluation = profile("evaluation", long_step=2.0)
            (tmp_path / "evaluation").touch()
            given_way = [profile("own"), profile("older")]
            reach("scheduled")
            scheduled = profile("scheduled")
            (tmp_path / "scheduled").touch()
            reach("end")
            last = profile("end")
            assert watched.finish(process) == 0
        finally:
            process.kill()
            print((tmp_path / "stderr0").read_text())

    assert [(tmp_path / name).read_text() for name in ("stdout0", "stderr0")] == ["equal\n", ""]
    names = [
        event["name"] for event in json.loads(gzip.decompress(Path(plain.path).read_bytes()))["traceEvents"]
    ]
    assert (plain.steps, plain.detail, names.count("Optimizer.step#SGD.step")) == (3, "", 3)
    assert (idle.stage, idle.detail) == ("failed", "it made no optimizer step in time")
    assert (evaluation.stage, evaluation.detail[:12]) == ("saved", "no step came")
    for trace in given_way:
        assert (trace.stage, trace.detail) == ("saved", "the script started a profiler of its own")
    assert (scheduled.stage, scheduled.detail) == ("failed", "the script is running a profiler of its own")
    assert (last.stage, last.steps, last.detail) == ("saved", 1, "the script ended")


def test_only_the_profilers_own_lines_are_kept_off_stderr(tmp_path, capfd):
    with quietly(str(tmp_path / "diverted")), open(2, "w", closefd=False) as stderr:
        stderr.write("USDT:2026-01-05 10:15:00 7:7 Handler.cpp:52] profiler_start\n")
        stderr.write("WARNING:root:from the script's thread\n")
        stderr.write("[rank1]:[W105 10:15:00.1 kineto_shim.cpp:1] Warning: Adding profiling metadata\n")
    assert capfd.readouterr().err == "WARNING:root:from the script's thread\n"
    assert not list(tmp_path.iterdir())
