"""Commands for agents that no launcher of ours has started."""

import signal
import time

from msgspec.structs import replace

from benchmarks.nodes import free_port, rendezvous_store
from elasticboard import events as ev
from elasticboard.cli import main
from elasticboard.events.codec import encode
from elasticboard.log import open_log
from elasticboard.state.timeline import lanes
from tests.cluster.conftest import WORKER, runs
from tests.cluster.test_etcd_log import add_users
from tests.real.conftest import trains
from tests.real.test_incidents import c10d
from tests.waiting import wait_for


def states(site):
    moment = site.moment
    return moment.job.node_states(moment.now)


def test_every_button_works_through_etcd(site, start_etcd, monkeypatch, capsys):
    cluster = start_etcd(flags=["--bcrypt-cost=4"])
    add_users(open_log(f"etcd://{cluster.endpoints}").client)
    monkeypatch.setenv("ELASTICBOARD_LOG", f"etcd://root:root-secret@{cluster.endpoints}/jobs")
    monkeypatch.setenv("LOGLEVEL", "INFO")
    flags = "--nnodes=1:3", "--rdzv-backend=etcd3", f"--rdzv-endpoint={cluster.endpoints}"
    conf = "--rdzv-conf=last_call_timeout=30,user=root,password=root-secret"
    work = {"a": (WORKER, "idle"), "b": ("--warm-spares", WORKER, "step"), "c": (WORKER, "idle")}
    nodes = [site.start(*flags, conf, f"--board-node={name}", *work[name]) for name in "abc"]
    trains(site.feed, 3)
    round = runs(site.feed, 3)
    assert main(["stacks"]) == 0
    assert "worker.py" in capsys.readouterr().out

    for command, size in (
        (["scale", "1"], 1),
        (["scale", "2"], 2),
        (["restart", "c"], 3),
        (["restart", "a"], 3),
    ):
        assert main(command) == 0
        round = runs(site.feed, size, round.number)
        wanted = ["active"] * size + ["parked"] * (3 - size)
        wait_for(lambda wanted=wanted: list(states(site).values()) == wanted, "the rest to be parked")
    assert main(["kill", "a"]) == 0
    round = runs(site.feed, 2, round.number)
    assert (main(["scale", "3"]), main(["restart", "a"])) == (1, 1)
    assert "Only its scheduler" in capsys.readouterr().err
    assert main(["drain", "b"]) == 0
    runs(site.feed, 1, round.number)
    (site.folder / "stop").touch()
    assert site.exit_codes(*nodes) == [-signal.SIGKILL, 0, 0]
    moment = site.moment
    assert (moment.state, moment.job.restarts, moment.job.dropped) == ("succeeded", 0, 0)
    assert main(["report", "-o", "report.html"]) == 0
    shown = (site.folder / "report.html").read_text() + capsys.readouterr().out
    assert "root-secret" not in shown + encode(moment.job.events).decode()
    assert not site.told("root-secret")


def test_forged_lines_do_nothing_and_a_parked_host_ends_with_its_job(site):
    flags = *c10d(free_port(), "1:2", "last_call_timeout=30"), WORKER, "reduce"
    site.start("--board-node=z", *flags)
    wait_for(lambda: site.moment.job.all(ev.RendezvousWaiting), "the host to be up")
    site.start("--board-node=a", *flags)
    feed, first = site.feed, runs(site.feed, 2)
    applied = feed.run("restart", origin="test").command
    second = runs(feed, 2, first.number)

    stop = ev.Command("x", "stop", time.time() + 20, second.number, job=feed.job_id)
    forged = [
        replace(applied, round=second.number, expires=stop.expires),
        replace(stop, job="another-job"),
        replace(stop, expires=time.time() + 86_400),
        replace(stop, id="old", expires=time.time() - 1),
        replace(stop, id="early", verb="kill", node="a", round=99),
        replace(stop, id="made-up", verb="scale", count=2, parks=("a", "z")),
    ]
    folder = site.folder / "elasticboard-logs" / feed.job_id
    with (folder / "commands.jsonl").open("ab") as file:
        file.writelines(encode(command) + b"\n" for command in forged)
        file.write(encode(stop).replace(b'"stop"', b'"rm -r ."') + b"\n")
    (folder / "x.events.jsonl").write_bytes(encode(stop) + b"\n")
    assert feed.run("scale", count=1, origin="test").detail == "Parking z."
    assert runs(feed, 1, second.number).number == second.number + 1
    done = [result.command.verb for result in site.moment.job.all(ev.CommandResult) if result.done]
    assert (done, states(site)) == (["restart", "scale"], {"a": "active", "z": "parked"})
    (site.folder / "stop").touch()
    assert site.exit_codes() == [0, 0]


def test_a_parked_agent_does_not_outlive_a_job_that_has_died(site):
    store = rendezvous_store()
    flags = c10d(store.port, "1:2", "is_host=0,join_timeout=8,last_call_timeout=1")
    script = site.script("import time; time.sleep(600)")
    active, parked = (site.start(*flags, f"--board-node={name}", script) for name in "ab")
    trains(site.feed, 2, steps=0)
    site.feed.run("scale", count=1, origin="test")
    wait_for(lambda: states(site) == {"a": "active", "b": "parked"}, "b to be parked")
    moment = site.moment
    assert lanes(moment.job, moment.now, ["b"])[0].segments[-1].phase == "parked"
    active.kill()
    assert (site.exit_codes(parked), site.told("Gave up while parked")) == ([1], 1)
