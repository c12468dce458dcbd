import json
import os
import signal
import subprocess
import sys
import time

import pytest

from benchmarks.nodes import STEPPER, steps
from elasticboard import events as ev
from elasticboard import state
from elasticboard.cli import main
from elasticboard.launcher import Cluster, LaunchError, Plan
from elasticboard.reading.feed import CommandError
from tests.real.conftest import finds, trains
from tests.real.test_incidents import IDLER, QUICK
from tests.waiting import wait_for


def test_scale_kill_restart_and_refusals(site, capsys):
    plan = Plan(script=STEPPER, args=(".",), nodes=1, max_nodes=2, max_restarts=0)
    with Cluster(plan) as cluster:
        feed = cluster.feed
        first = trains(feed, 1, steps=12)
        assert main(["scale", "2"]) == 0
        larger = trains(feed, 2, first.number, steps=12)
        assert [load.outcome for load in larger.loads()] == ["ok"] * 2
        assert larger.placements[larger.members[0]].master != first.placements[first.members[0]].master

        capsys.readouterr()
        assert main(["stacks", "--json"]) == 0
        groups = json.loads(capsys.readouterr().out)["stacks"]
        assert sorted(rank for group in groups for rank in group["ranks"]) == [0, 1]
        assert all(any(frame["file"] == STEPPER for frame in group["frames"]) for group in groups)

        victim = larger.workers[0].node
        assert main(["kill", victim]) == 0
        smaller = trains(feed, 1, larger.number)
        assert victim not in smaller.members
        resumed = next(step for step in steps(site.folder) if step.pid == smaller.workers[0].pid)
        assert (resumed.number > 10, resumed.number % 10) == (True, 1)
        assert (feed.refresh().findings[0].kind, feed.refresh().findings[0].nodes) == ("node_lost", [victim])

        assert [main(["scale", "9"]), main(["kill", "node-7"]), main(["kill", victim])] == [1, 1, 1]
        refusals = capsys.readouterr().err
        assert all(reason in refusals for reason in ("out of range", "no node 'node-7'", "is not running"))
        stale = feed.send("restart", origin="page", round=first.number)
        late = feed.send("scale", count=1, origin="notebook", issued=time.time() - 600)
        assert "issued against rendezvous version 1" in feed.wait(stale).detail
        assert "expired" in feed.wait(late).detail

        again = feed.run("restart", victim, origin="python")
        feed.log.send(feed.job_id, again.command)  # the same line a second time
        back = trains(feed, 2, smaller.number)
        assert victim in back.members

        feed.run("scale", count=1, origin="python")
        trains(feed, 1, back.number)
        (site.folder / "stop").touch()
        assert cluster.wait(60) == 0
        with pytest.raises(CommandError, match="has ended"):
            feed.run("scale", count=2, origin="python")

    job = feed.refresh().job
    assert [result.done for result in job.all(ev.CommandResult) if result.command.id == again.command.id] == [
        True
    ]
    assert [incident.reason for incident in state.incidents(job)] == [
        "node_joined",
        "node_lost",
        "node_joined",
        "node_left",
    ]
    assert (job.restarts, state.current_step(job)) == (0, steps(site.folder)[-1].number)


def test_frozen_and_killed_nodes_with_and_without_a_peer(site):
    with Cluster(Plan(script=IDLER, nodes=1, max_nodes=2, rdzv_conf=QUICK)) as cluster:
        feed = cluster.feed

        def run(verb, node="", count=0):
            return feed.run(verb, node, count, origin="python").detail

        def runs_on(nodes, after):
            def started():
                round = feed.refresh().job.round
                return round and round.number > after and len(round.workers) == nodes and round.number

            return wait_for(started, f"{nodes} workers after version {after}")

        number = runs_on(1, after=0)
        os.kill(site.moment.job.nodes["node-0"].started.pid, signal.SIGSTOP)
        assert finds(feed, "agent_stopped").nodes == ["node-0"]
        run("thaw", "node-0")
        run("freeze", "node-0")
        assert (finds(feed, "node_frozen").nodes, site.moment.state) == (["node-0"], "stalled")
        with pytest.raises(CommandError, match="node-0 is frozen"):
            run("restart")
        assert run("scale", count=2) == "Thawed node-0. Started node-1."
        number = runs_on(2, number)

        run("freeze", "node-1")
        number = runs_on(1, number)
        assert run("scale", count=2) == "Thawed node-1."
        number = runs_on(2, number)
        assert state.frozen_nodes(site.moment.job) == {}

        run("kill", "node-1")
        number = runs_on(1, number)
        run("kill", "node-0")
        wait_for(lambda: site.moment.state == "stalled", "the job to stand still")
        verdict = site.moment.findings[0]
        assert (verdict.kind, verdict.nodes, verdict.round) == ("node_lost", ["node-0"], number)


def test_a_restart_between_two_rounds_is_answered(site):
    script = site.script("""
        import os, signal, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # which keeps the round from being followed by the next
        open("running", "w").close()
        while not os.path.exists("stop"):
            time.sleep(0.05)
    """)
    with Cluster(Plan(script=script, nodes=1)) as cluster:
        wait_for(lambda: (site.folder / "running").exists() and site.moment.job.round, "the worker")
        cluster.feed.run("restart", origin="python")
        wait_for(lambda: site.moment.job.round.ending, "the round to end")
        assert cluster.feed.run("restart", origin="python").detail == state.RESTARTING_ANYWAY
        (site.folder / "stop").touch()
        assert cluster.wait(60) == 0
    assert (site.moment.job.round_number, len(site.moment.job.all(ev.CommandResult))) == (2, 2)


@pytest.mark.parametrize("victim", ["owner", "supervisor"])
def test_no_process_survives_its_owner(site, no_leaks, victim):
    script = site.script("""
        import subprocess, sys
        subprocess.Popen(["sleep", "600"])
        open("running", "w").close()
        9 ** 9 ** 12
    """)
    owner = site.start(
        "launch",
        "--nodes=1",
        *["--no-dashboard"] * (victim != "owner"),
        script,
        launcher=(sys.executable, "-m", "elasticboard"),
    )
    wait_for((site.folder / "running").exists, "the worker")
    os.kill(owner.agent.pid if victim == "owner" else site.moment.job.launcher.pid, 9)
    owner.agent.wait(60)
    wait_for(lambda: not no_leaks(), "every process to end")


def test_a_node_that_is_drained_finishes_its_save(site):
    with Cluster(Plan(script=STEPPER, args=(".", "2"), nodes=1)) as cluster:
        wait_for(lambda: (round := cluster.feed.refresh().job.round) and round.saves(), "a save")
    assert cluster.feed.refresh().job.round.saves()[0].outcome == "ok"


def test_each_node_gets_gpus_of_its_own(site):
    script = site.script("""
        import os, subprocess
        subprocess.Popen(["sleep", "600"], start_new_session=True)  # must not outlive the cluster
        open("gpus-" + os.environ["CUDA_VISIBLE_DEVICES"], "w").close()
    """)
    gpus = {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}
    with pytest.raises(LaunchError, match="need 6 GPUs, and there are 4"):
        Cluster(Plan(script=script, nodes=3, nproc_per_node=2, env=gpus))
    with Cluster(Plan(script=script, nodes=2, nproc_per_node=2, env=gpus)) as cluster:
        assert (cluster.wait(90), cluster.feed.refresh().job.launcher.max_nodes) == (0, 2)
    assert sorted(path.name for path in site.folder.glob("gpus-*")) == ["gpus-4,5", "gpus-6,7"]


def test_launch_exits_as_the_job_does(site):
    command = [
        sys.executable,
        "-m",
        "elasticboard",
        "launch",
        "--nodes=1",
        "--max-restarts=0",
        "--no-dashboard",
        "--gpu-timing",
        "--no-output",
        "--no-metrics",
    ]
    script = site.script(
        "import os; print('hello', *map(os.getenv, ('TORCH_NCCL_ENABLE_TIMING', 'ELASTICBOARD_PROBE_OFF'))); "
        "raise KeyError('label')"
    )
    done = subprocess.run([*command, script], capture_output=True, text=True)
    assert (done.returncode, "[rank 0] hello 1 metrics" in done.stdout) == (1, True)
    assert done.stderr.count("Rank 0 raised KeyError (script.py:1)") == 1
    files = [path for path in site.folder.glob("elasticboard-logs/**/*") if path.is_file()]
    assert (bool(files), [path for path in files if b"hello 1" in path.read_bytes()]) == (True, [])
