"""Bad nodes leave real jobs, and a bug that repeats ends one."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from agent_plugin.supervision import stopping, workers
from benchmarks.nodes import free_port, rendezvous_store
from elasticboard import events as ev
from elasticboard.cli import main
from elasticboard.launcher import Cluster, Plan
from elasticboard.state import excluded_nodes, latest_health
from tests.health.nvml import FakeGpus
from tests.real.conftest import finds
from tests.real.test_incidents import c10d
from tests.waiting import wait_for

FAULTY = str(Path(__file__).with_name("scripts") / "faulty.py")


def runs(feed, world_size, after):
    def found():
        round = feed.refresh().job.round
        return round and round.number > after and round.world_size == world_size and round.warmed_up and round

    return wait_for(found, f"collectives with world size {world_size} after version {after}")


def states(feed):
    moment = feed.refresh()
    return moment.job.node_states(moment.now)


def gpu_ranks(job, node):
    reading = latest_health(job, node)
    return [rank for gpu in reading.health.gpus for rank in gpu.ranks] if reading else []


@pytest.mark.slow
def test_a_spare_replaces_a_faulty_node_which_stays_out_until_it_is_readmitted(site, capsys):
    store, gpus = rendezvous_store(), FakeGpus(site.folder / "gpus", count=3)

    def start(name, fault=""):
        env = {"FAULT": fault, "CUDA_VISIBLE_DEVICES": str(["good", "bad", "spare"].index(name))} | gpus.env
        return site.start(*c10d(store.port, 2), f"--board-node={name}", FAULTY, env=env)

    good, bad = start("good"), start("bad", "ecc")
    wait_for(lambda: site.moment.job.round, "the first round")
    spare = start("spare")
    wait_for(lambda: states(site.feed).get("spare") == "spare", "the spare to wait")
    wait_for(lambda: gpu_ranks(site.moment.job, "bad"), "a reading of its GPU")
    (site.folder / "break").touch()
    assert sorted(runs(site.feed, 2, after=1).members) == ["good", "spare"]
    verdict = finds(site.feed, "hardware_fault")
    assert (site.moment.job.restarts, verdict.nodes, verdict.blames) == (0, ["bad"], "node")
    assert "on bad (GPU 1" in verdict.summary and "uncorrectable ECC error" in verdict.summary
    wait_for(lambda: site.told("Restarting the workers without bad (no restart is spent)"), "the notice")
    assert main(["status"]) == 0 and "bad is excluded: rank" in capsys.readouterr().out
    assert main(["exclude", "good"]) == 1 and "the job needs 2" in capsys.readouterr().err

    bad.kill()
    again = start("bad")
    wait_for(lambda: site.moment.job.nodes["bad"].started.pid == again.agent.pid, "its new agent")
    wait_for(lambda: states(site.feed)["bad"] == "excluded", "it to stay out")
    assert main(["readmit", "bad"]) == 0
    wait_for(lambda: states(site.feed)["bad"] == "spare", "it to wait as a spare")
    assert main(["exclude", "good"]) == 0
    assert sorted(runs(site.feed, 2, after=2).members) == ["bad", "spare"]

    assert main(["readmit", "good"]) == 0
    wait_for(lambda: states(site.feed)["good"] == "spare", "it to wait as a spare")
    gpus.wait_for_listeners(4)
    gpus.fall_off_the_bus(2)
    assert sorted(runs(site.feed, 2, after=3).members) == ["bad", "good"]
    [verdict] = [item for item in site.moment.findings if item.severity == "error" and item.round == 3]
    assert "GPU 2 of spare" in verdict.summary and "fell off the bus (Xid 79)" in verdict.summary
    assert excluded_nodes(site.moment.job)["spare"].detail == "its GPU 2 fell off the bus (Xid 79)"
    (site.folder / "stop").touch()
    assert (site.exit_codes(good, spare, again), site.moment.job.restarts) == ([0, 0, 0], 0)


@pytest.mark.slow
def test_a_crash_that_follows_a_node_excludes_it_and_it_goes_on_hosting_the_store(site):
    port = free_port()

    def start(name, conf, fault=""):
        flags = *c10d(port, "1:2", f"{conf},last_call_timeout=60"), "--max-restarts=2", f"--board-node={name}"
        return site.start(*flags, FAULTY, env={"FAULT": fault})

    peer, host = start("a", "is_host=0"), start("host", "is_host=1", "segfault")
    assert runs(site.feed, 1, after=3).members == ["a"]
    assert "failed 3 times in a row" in finds(site.feed, "node_excluded").summary

    host.kill()  # its new store knows neither the job nor the exclusion, until the peer returns
    again = start("host", "is_host=1")
    assert runs(site.feed, 1, after=4).number == 5
    wait_for(lambda: site.moment.job.nodes["host"].started.pid == again.agent.pid, "its new agent")
    wait_for(lambda: states(site.feed)["host"] == "excluded", "it to stay out")
    (site.folder / "stop").touch()
    assert site.exit_codes(peer, again) == [0, 0]


@pytest.mark.slow
def test_a_bug_that_repeats_after_a_resume_ends_the_job_with_its_own_exit_code(site):
    plan = Plan(script=FAULTY, nodes=1, spares=1, stop_on_repeat=True, env={"FAULT": "bug"})
    with Cluster(plan, quiet=True) as cluster:
        assert cluster.wait(120) == ev.REPEAT_EXIT_CODE
        moment = cluster.feed.refresh()
    assert (moment.job.round_number, moment.job.restarts, excluded_nodes(moment.job)) == (2, 1, {})
    assert moment.job.rounds[0].members == moment.job.rounds[1].members  # the spare has stayed one
    assert "--stop-on-repeat" in str(moment.findings[0])


def test_workers_that_outlive_sigkill_are_given_up_on(monkeypatch):
    monkeypatch.setattr(stopping, "REAP_TIMEOUT", (0.1, 0.1))
    monkeypatch.setattr(workers, "signal_group", lambda pid, number: None)  # as a wedged driver has it
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        context = SimpleNamespace(
            pids=lambda: {0: process.pid},
            stdouts={0: os.devnull},
            stderrs={0: os.devnull},
            subprocess_handlers={0: SimpleNamespace(proc=process)},
            close=lambda *_: process.wait(),  # as torch before 2.13
        )
        stuck = workers.Workers(context, [0], set(), Mock(), Mock(), Mock(), Mock(), stopping.Grace(0, False))
        context.close()
        process.kill()
    assert stuck.unreaped == [process.pid]
