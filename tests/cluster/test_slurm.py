"""Jobs on a real Slurm. This module's tests, and all that they start, run inside its network namespace."""

import json
import os
import signal
import tempfile
from pathlib import Path

import pytest

import elasticboard as eb
from elasticboard import events as ev
from elasticboard import state
from elasticboard.cli import main
from elasticboard.reading.feed import Feed
from tests.board.conftest import browser, visit  # noqa: F401
from tests.board.quick_start import quick_start_on
from tests.board.test_jupyter import lab  # noqa: F401
from tests.cluster.conftest import WORKER, runs
from tests.cluster.hosts import need_root
from tests.cluster.slurm import PROGRAMS, Slurm
from tests.real.conftest import finds, trains
from tests.waiting import wait_for

RECIPE = Path(__file__).parents[2] / "docs/recipes/train.sbatch"
AWKWARD = "a b'c\"d $(touch pwned) `touch pwned`; %j \\n {x} é"

SAVING = """
    import json, os, sys, time, torch
    import elasticboard as eb

    json.dump([sys.argv[1:], os.environ["GIVEN"], os.environ["SET_UP"]], open("given.json", "w"))
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    step = torch.load("last.pt") if os.path.exists("last.pt") else 0
    eb.on_save(lambda _: torch.save(step, "last.pt"))
    while True:
        model(torch.ones(1)).backward()
        optimizer.step()
        step += 1
        print(step, file=open("steps", "a"), flush=True)
        time.sleep(0.2)
"""


@pytest.fixture(scope="module", autouse=True)  # and so before the browser
def shared_slurm():
    need_root(*PROGRAMS)
    # Its sockets' paths must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, pytest.MonkeyPatch.context() as patch:
        slurm = Slurm(Path(folder))
        for name, value in slurm.variables.items():
            patch.setenv(name, value)
        try:
            slurm.start()
            with slurm.entered():
                yield slurm
        finally:
            slurm.close()


@pytest.fixture
def slurm(shared_slurm, site):
    yield shared_slurm
    for output in Path().glob("**/*.out"):
        print(output, output.read_text()[-2000:], sep="\n")  # pytest shows it if the test has failed
    shared_slurm.reset()


def word_on(feed, node, kind, **fields):
    """Waits until the scheduler's latest word on a node is of this kind, and has these fields."""

    def found():
        event = state.scheduled_nodes(feed.refresh().job).get(node)
        fits = isinstance(event, kind) and all(text in getattr(event, key) for key, text in fields.items())
        return fits and event

    return wait_for(found, f"{kind.__name__} of {node} with {fields}")


def ends(feed):
    events = feed.refresh().job.all(ev.NodeEnded)
    return [(event.target, event.cause, event.requeued) for event in events if not event.asked]


def test_the_quick_start_trains_scales_and_recovers_by_the_boards_buttons(slurm, lab, visit):  # noqa: F811
    line = 'eb.SlurmCluster(train, args=[checkpoint], nodes=1, max_nodes=4, partition="all", time="1:00:00")'
    job = quick_start_on(lab, visit, line)
    placed = job.events().query("kind == 'node_allocated'")
    assert sorted(data["host"] for data in placed.data) == ["n1", "n2"]
    assert slurm.queue() == []


def test_a_job_outlives_its_machines_its_controller_and_its_supervisor(slurm, site, capsys):
    cluster = eb.SlurmCluster(WORKER, nodes=2, max_nodes=3, args=["idle"], max_restarts=0)
    feed = site.feed
    round = runs(feed, 2)
    host = word_on(feed, "node-0", ev.NodeAllocated).host

    # A queued node tells why, and is the first to go.
    assert cluster.scale(3) == "Submitted node-2."
    word_on(feed, "node-2", ev.NodeQueued, reason="Resources")
    assert main(["status"]) == 0
    assert "node-2 is queued as" in capsys.readouterr().out
    slurm.stop_controller()
    assert "repeated until" in cluster.scale(2)
    slurm.start_controller()
    word_on(feed, "node-2", ev.NodeEnded)
    assert feed.refresh().job.round_number == round.number

    # The machine of node-0 fails. The node is queued again, and waits for the repair.
    slurm.fail_node(host)
    round = runs(feed, 1, round.number)
    wait_for(lambda: ends(feed) == [("node-0", "node_failure", True)], "the requeue")
    assert (
        finds(feed, "node_lost").summary
        == "node-0 was lost: it ended because its machine failed (NODE_FAIL)."
    )
    slurm.repair_node(host)
    round = runs(feed, 2, round.number)

    # A new supervisor takes the nodes over, and they find its rendezvous.
    os.kill(feed.refresh().job.launcher.pid, signal.SIGKILL)
    wait_for(lambda: feed.refresh().job.round.ending, "the nodes to lose the rendezvous")
    cluster = eb.SlurmCluster.from_job(word_on(feed, "node-1", ev.NodeAllocated).id)
    round = runs(feed, 2, round.number)
    assert len(slurm.queue()) == 2

    # An excluded node is given back, and its successor may not have its machine until it is readmitted.
    cluster.exclude("node-0")
    round = runs(feed, 1, round.number)
    word_on(feed, "node-0", ev.NodeEnded)
    successor = word_on(feed, "node-2", ev.NodeQueued)
    assert f"ExcNodeList={host}" in slurm.run("scontrol", "show", "job", successor.id)
    cluster.readmit("node-0")
    assert word_on(feed, "node-2", ev.NodeAllocated).host == host
    runs(feed, 2, round.number)

    cluster.scale(3)  # it is still queued when the job ends
    Path("stop").touch()
    assert cluster.wait(progress=False) == "succeeded"
    wait_for(lambda: not slurm.queue(), "the supervisor to clear the queue")
    assert [item for item in cluster.job.diagnose() if item.active and item.severity != "info"] == []


def test_a_preemption_and_time_limits_save_first_and_lose_no_step(slurm, site, monkeypatch):
    (folder := Path(AWKWARD.replace("\\", ""))).mkdir()
    monkeypatch.chdir(folder)
    site.folder = Path.cwd()
    monkeypatch.setenv("SLURM_JOB_ID", "1")  # as in a notebook inside an allocation
    with eb.SlurmCluster(
        site.script(SAVING),
        nodes=1,
        max_nodes=1,
        max_restarts=0,
        args=[AWKWARD, "x\n#SBATCH --nodes=9", ""],
        name=AWKWARD,
        env={"GIVEN": AWKWARD},
        setup="export SET_UP=$SLURMD_NODENAME",
        time="1:00:00",
        directives=["--nodelist=n1", f"--comment={AWKWARD} # more"],
        supervisor_directives=["--partition=service"],
    ):
        feed = site.feed
        round = trains(feed, 1)
        given = json.loads(Path("given.json").read_text())
        assert given == [[AWKWARD, "x\n#SBATCH --nodes=9", ""], AWKWARD, "n1"]
        first = word_on(feed, "node-0", ev.NodeAllocated)
        assert slurm.run("squeue", "-h", "-j", first.id, "-o", "%k") == f"{AWKWARD} # more"

        slurm.run("sbatch", "--partition=urgent", "--nodelist=n1", "--output=/dev/null", "--wrap=true")
        round = trains(feed, 1, round.number)
        # The controller looks for jobs near their limit every 30 s.
        slurm.run(
            "scontrol", "update", f"JobId={word_on(feed, 'node-0', ev.NodeAllocated).id}", "TimeLimit=2"
        )
        wait_for(lambda: len(ends(feed)) == 2, "the time limit")
        trains(feed, 1, round.number)
        assert ends(feed) == [("node-0", "preempted", True), ("node-0", "time_limit", True)]

        supervisor = slurm.run("squeue", "-h", "--partition=service", "--states=running", "-o", "%i")
        slurm.run("scancel", "--batch", "--signal=USR1", supervisor)  # what Slurm sends before its limit
        wait_for(
            lambda: len({event.id for event in feed.refresh().job.all(ev.NodeQueued)}) == 4, "the successor"
        )
    job = feed.refresh().job
    assert [save.outcome for save in state.just_in_time_saves(job)] == ["saved"] * 3
    steps = list(map(int, Path("steps").read_text().split()))
    assert steps == list(range(1, state.just_in_time_saves(job)[-1].step + 1))
    assert (job.end.outcome, len(job.all(ev.LauncherStarted)), slurm.queue()) == ("stopped", 2, [])
    assert not list(Path().glob("**/pwned"))


@pytest.mark.parametrize("place", ["here", "job"])
def test_a_refusal_has_slurms_words_and_leaves_nothing(slurm, capsys, place):
    assert main(["launch", "--on=slurm", f"--supervisor={place}", "--partition=nope", str(WORKER)]) == 2
    assert "invalid partition specified: nope" in capsys.readouterr().err
    assert (slurm.queue(), os.listdir("elasticboard-logs")) == ([], [])


def test_a_node_that_cannot_set_itself_up_fails_the_job_with_its_output(slurm):
    flags = "--on=slurm", "--nodes=1", "--no-dashboard", "--program=no-such-python -m elasticboard"
    assert main(["launch", *flags, str(WORKER)]) == 1
    [finding] = eb.open().diagnose()
    assert (finding.severity, finding.summary) == ("error", "node-0 exited with code 127.")
    assert "no-such-python: command not found" in finding.evidence[-1]
    assert slurm.queue() == []


def test_the_recipe_has_a_hang_diagnosed_outlives_a_failed_node_and_is_requeued(
    slurm, site, capsys, monkeypatch
):
    script = site.script("""
        import os, time
        if os.environ["WORLD_SIZE"] == "1":
            time.sleep(600)
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        if dist.get_rank() == 1:
            dist.all_reduce(torch.ones(1))
        dist.barrier()
    """)
    monkeypatch.setenv("MIN_NODES", "1")
    waits = "--rdzv-conf=last_call_timeout=60"  # for both nodes, on a busy machine
    number = slurm.run("sbatch", "--parsable", "--job-name=my model", RECIPE, waits, script)
    finds(site.feed, "collective_mismatch")
    assert main(["diagnose", "--json", "--job", f"my-model-{number}"]) == 1
    printed = json.loads(capsys.readouterr().out)
    assert (printed["state"], printed["findings"][0]["culprits"]) == ("hung", [1])
    assert (site.moment.job.name, list(site.moment.job.nodes)) == (f"my model-{number}", ["n1", "n2"])

    slurm.fail_node("n2")
    assert trains(site.feed, 1, after=1, steps=0).members == ["n1"]
    wait_for(lambda: "NumNodes=1 " in slurm.run("scontrol", "show", "job", number), "the job to shrink")
    slurm.run("scancel", "--batch", "--signal=USR1", number)  # what Slurm sends before the time limit
    wait_for(lambda: "Restarts=1" in slurm.run("scontrol", "show", "job", number), "the requeue")
    assert Feed.open().refresh().state == "stopped"
