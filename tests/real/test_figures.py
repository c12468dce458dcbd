"""The figures of real jobs equal what their scripts know."""

import json
import os
import re
import shutil
import signal
import time
from dataclasses import asdict
from pathlib import Path

import pytest

import elasticboard as eb
from elasticboard import events as ev
from elasticboard import state
from elasticboard.cli import main
from elasticboard.reading.feed import Feed
from elasticboard.views.report import report
from tests.real.conftest import finds
from tests.waiting import wait_for

SCRIPTS = Path(__file__).with_name("scripts")


def test_each_part_of_the_wall_time_is_within_three_points_of_the_scripts_clock(site):
    site.start("--standalone", "--nproc-per-node=2", "--max-restarts=1", SCRIPTS / "timed.py")
    assert site.exit_codes() == [0]
    job = site.moment.job
    rows = [line.split() for line in Path("truth").read_text().splitlines()]
    rows = [(part, int(step), float(began), float(ended)) for part, step, began, ended in rows]
    fault = next(index for index, row in enumerate(rows) if row[0] == "fault")
    truth = dict.fromkeys(("training", "saves", "stalls", "redone"), 0.0)
    for index, (part, step, began, ended) in enumerate(rows):
        if part != "fault":
            truth["redone" if part == "training" and step > 20 and index < fault else part] += ended - began
    truth |= {"startup": rows[0][2] - job.started, "down": rows[fault + 1][2] - rows[fault][3]}
    wall_time = job.end.time - job.started
    truth["other"] = wall_time - sum(truth.values())
    assert asdict(state.time_split(job)) == pytest.approx(truth, abs=0.03 * wall_time)
    assert (state.current_step(job), state.incidents(job)[0].steps_lost) == (60, 15)
    assert "straggler" not in {finding.kind for finding in site.moment.findings}


def test_a_suspension_is_an_incident_and_does_not_count_towards_the_hang_timeout(site):
    script = site.script("""
        import os, time, torch.distributed as dist
        dist.init_process_group("gloo")
        for _ in range(20):
            dist.barrier()
        while dist.get_rank() == 0 and not os.path.exists("go"):
            time.sleep(0.05)
        dist.barrier()
    """)
    node = site.start("--standalone", "--nproc-per-node=2", "--hang-timeout=9", "--on-hang=fail", script)
    wait_for(lambda: site.moment.job.round and site.moment.job.round.warmed_up, "the wait")
    node.send_all(signal.SIGSTOP)
    time.sleep(10)  # the suspension itself
    node.send_all(signal.SIGCONT)
    [resumed] = wait_for(lambda: site.moment.job.all(ev.NodeResumed)[-1:], "the node's own word")
    pulse = wait_for(
        lambda: next(
            (item for item in site.moment.job.round.pulses.values() if item.seq > resumed.seq), None
        ),
        "a pulse",
    )
    (site.folder / "go").touch()
    assert site.exit_codes() == [0]
    assert (resumed.lasted >= 10, resumed.workers_ran, pulse.ranks[1].idle < 9) == (True, False, True)
    assert [item.reason for item in state.incidents(site.moment.job)] == ["node_frozen"]


def figures(job, capsys):
    """The step, the last good checkpoint and its step, if `status`, the board and the notebook agree."""
    capsys.readouterr()
    main(["status", "--json"])
    status = json.loads(capsys.readouterr().out)
    assert (job.step, job.last_checkpoint._asdict()) == (status["step"], status["checkpoint"])
    assert {job.step} == set(job.ranks().step) == {rank["step"] for rank in status["ranks"]}
    board = re.sub(r"<[^>]*>", " ", report(Feed.open().refresh()))
    name, step = os.path.basename(job.last_checkpoint.path), job.last_checkpoint.step
    assert re.search(
        rf"Step\s+{job.step}\s+Step rate.*Last good checkpoint\s+Step\s+{step}\s.*?{name} ·", board, re.S
    )
    return job.step, name, step


def test_the_trainer_is_killed_in_a_save_and_scaled_and_resumed(site, capsys):
    Path("out").mkdir()

    def steps():
        return list(map(int, Path("truth").read_text().split()))

    with eb.LocalCluster(SCRIPTS / "fine_tune.py", nodes=2, env={"HF_HUB_OFFLINE": "1"}) as cluster:
        job = cluster.job
        finding = finds(site.feed, "checkpoint_incomplete")
        assert finding.advice.endswith("/out/checkpoint-3 (step 3).")
        assert figures(job, capsys) == (steps()[-1], "checkpoint-3", 3) == (6, "checkpoint-3", 3)
        wait_for(lambda: job.round == 3, "the next restart")
        shutil.rmtree("out/checkpoint-6")
        Path("mended").touch()

        wait_for(lambda: set(job.ranks().step) == {8}, "training to go on")
        assert figures(job, capsys) == (steps()[-1], "checkpoint-6", 6)
        cluster.scale(1)
        assert cluster.wait(timeout=120) == "succeeded"

    assert steps() == [*range(1, 7), *range(4, 9), *range(7, 14)]
    assert figures(job, capsys) == (13, "checkpoint-13", 13)
    assert job.rounds().from_step.tolist()[2:] == [3, 6]
    assert job.incidents().steps_lost.tolist() == [3, 0, 2]
    found = list(state.checkpoint_sets(site.moment.job))
    assert sorted(os.path.basename(item.path) for item in found if item.status == "good") == sorted(
        os.listdir("out")
    )
    assert [item.step for item in found] == [13, 12, 9, 6, 6, 3]
    assert found[0].files.size == sum(file.stat().st_size for file in Path(found[0].path).iterdir())
