"""Watching never harms training: whatever goes wrong, the weights are those of a torchrun run."""

import os
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
from msgspec.structs import replace

from benchmarks.nodes import ELASTICBOARD, TORCHRUN, Node, free_port
from elasticboard import events as ev
from elasticboard.cli import main
from elasticboard.reading.feed import Feed
from tests.skipping import skip_outside_ci
from tests.waiting import wait_for

SCRIPTS = Path(__file__).with_name("scripts")
JOB = ("--nproc-per-node=2", SCRIPTS / "trainee.py")
REQUESTS = 3_000

FAULTY_AGENT = """
import sys
from agent_plugin.supervision import commands
from agent_plugin.reporting import reporter
from agent_plugin.monitor import evidence, messages, node, probe_server, pulses
from elasticboard.cli import main

def bug(*_):
    raise RuntimeError("a bug")

node.NodeMonitor._look = pulses.rank_pulse = evidence.exit_events = bug
server, apply = probe_server.ProbeServer, probe_server.ProbeServer._apply
server._apply = lambda *args: (bug if isinstance(args[1], messages.Ending) else apply)(*args)
reporter.Reporter._look = commands.Commands._poll = bug
main(["run", *sys.argv[1:]])
"""


def weights(folder, part):
    return [(folder / f"weights-{part}-{rank}").read_text() for rank in range(2)]


def own_sitecustomize(folder):
    (folder / "own").mkdir()
    (folder / "own/sitecustomize.py").write_text("OWN = True")
    return {"PYTHONPATH": str(folder / "own")}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """The folder of a torchrun run of both parts."""
    folder = tmp_path_factory.mktemp("torchrun")
    for gate in (*range(4), "on"):
        (folder / f"go-{gate}").touch()
    env = own_sitecustomize(folder) | {"TMPDIR": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        node = Node([*TORCHRUN, "--standalone", *JOB, "staged", "unruly"], folder / "output", env)
    try:
        assert node.agent.wait(200) == 0, node.output[-4000:]
    finally:
        node.kill()
    assert weights(folder, "staged") != weights(folder, "unruly")
    return folder


def train(site, *stages):
    for stage in stages:
        (site.folder / f"go-{stage}").touch()
        wait_for((site.folder / f"done-{stage}").exists, f"the end of stage {stage}")


def shown_as_dropped(capsys, job):
    capsys.readouterr()
    main(["status"])
    return job.dropped > 0 and f"{job.dropped:,} observations had to be dropped" in capsys.readouterr().out


def test_an_unruly_script_under_thousands_of_stack_requests(site, reference, capsys):
    node = site.start("--tee=1", *JOB, "unruly", env=own_sitecustomize(site.folder))
    wait_for((site.folder / "loaders-live").exists, "the DataLoaders")
    feed = site.feed
    request = feed.send("stacks", origin="python")
    assert feed.wait(request).done
    for number in range(REQUESTS):
        feed.log.send(feed.job_id, replace(request, id=str(number), expires=time.time() + 60))
    (site.folder / "go-on").touch()
    assert site.exit_codes() == [0]
    assert weights(site.folder, "unruly") == weights(reference, "unruly")

    job = Feed.open(detail="all").refresh().job
    assert node.output.count("~") == 2 * 1_000 * 20 * 100  # not lines: torch's tee may cut one in two
    assert [pulse.step for pulse in job.round.rank_pulses.values()] == [45, 45]
    asked = [snapshot for snapshot in job.all(ev.Snapshot) if snapshot.reason == "request"]
    assert len(asked[0].children) == 1  # the forked worker has a handler of its own, and is left in peace
    assert len(asked) < 100 < len(job.all(ev.CommandResult))
    saves = [began for began in job.all(ev.CheckpointBegan) if began.op == "save"]
    assert len(saves) + job.dropped == 2 * 1_000
    assert shown_as_dropped(capsys, job)
    assert "Cannot" not in node.output


def test_a_killed_dashboard_and_a_log_that_is_deleted_and_then_blocks(site, reference, capsys):
    node = site.start(*JOB, "staged")
    log, port = site.folder / "elasticboard-logs" / site.feed.job_id, free_port()
    board = site.start(f"--port={port}", launcher=(sys.executable, "-m", "elasticboard", "serve"))
    train(site, 0)
    wait_for(lambda: "The board is at" in board.output, "the board")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/metrics") as reply:
        assert site.feed.job_id in reply.read().decode()
    board.kill()
    train(site, 1)

    shutil.rmtree(log.parent.rename(site.folder / "deleted"))
    wait_for(lambda: list(log.glob("*.latest.json")), "the log to come back")
    train(site, 2)
    anew = Feed.open()
    wait_for(lambda: anew.refresh().job.dropped > 1, "the count of what was deleted")
    job = anew.refresh().job
    assert (job.name, job.world_size, site.told("was deleted")) == ("trainee", 2, 1)
    assert shown_as_dropped(capsys, job)

    os.mkfifo(site.folder / "pipe")  # with nobody at its other end, opening it blocks like a stalled mount
    for file in (log / ".clock", log / "commands.jsonl"):
        os.link(site.folder / "pipe", site.folder / "link")
        (site.folder / "link").replace(file)
    train(site, 3)
    assert site.exit_codes(node) == [0]
    assert weights(site.folder, "staged") == weights(reference, "staged")
    assert "records never reached the log" in node.output
    [aside] = site.folder.glob("elasticboard-unwritten-*")
    assert Feed.open(str(aside)).refresh().job.end.outcome == "succeeded"


@pytest.fixture
def small_disk(tmp_path):
    """A disk at tmp_path/disk. Gives the command that enters the mount namespace in which it exists."""
    if not shutil.which("nsenter") or subprocess.run(["unshare", "-m", "true"], check=False).returncode:
        skip_outside_ci("mounting a small disk needs root")
    (tmp_path / "disk").mkdir()
    script = "mount -t tmpfs -o size=1m small disk && echo mounted && exec cat"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "-m", "sh", "-c", script], **pipes) as holder:
        assert holder.stdout.readline() == b"mounted\n"
        yield ("nsenter", "-m", "-t", str(holder.pid), f"--wd=/proc/{holder.pid}/cwd")


def test_a_log_that_is_read_only_and_then_full_like_the_agents_stderr(site, small_disk, reference):
    def on_disk(command):
        return subprocess.run([*small_disk, "sh", "-c", command], capture_output=True, check=False)

    assert on_disk("mount -o remount,ro disk").returncode == 0
    agent = (*small_disk, "sh", "-c", 'exec "$@" 2>/dev/full', "sh", *ELASTICBOARD)
    site.start("--board-log=disk/log", *JOB, "staged", launcher=agent)
    train(site, 0, 1)
    assert on_disk("ls -A disk && mount -o remount,rw disk").stdout == b""
    wait_for(
        lambda: on_disk("grep -q training_began disk/log/*/*.events.jsonl").returncode == 0, "the backlog"
    )

    assert b"No space left" in on_disk("LC_ALL=C cat /dev/zero >disk/ballast").stderr
    train(site, 2, 3)
    assert site.exit_codes() == [0]
    assert weights(site.folder, "staged") == weights(reference, "staged")
    [aside] = site.folder.glob("elasticboard-unwritten-*")
    assert Feed.open(str(aside)).refresh().job.end.outcome == "succeeded"


def test_bugs_in_every_thread_of_the_monitor_and_a_name_that_the_probe_misses(site, reference, capsys):
    env = {"PYTHONPATH": str(SCRIPTS / "moving"), "MOVED": "_new_process_group_helper"}
    site.start(*JOB, "staged", launcher=(sys.executable, "-c", FAULTY_AGENT), env=env)
    train(site, 0, 1)
    wait_for(lambda: site.told("Cannot take the pulse"), "the pulse to fail")
    train(site, 2, 3)
    assert site.exit_codes() == [0]
    assert weights(site.folder, "staged") == weights(reference, "staged")
    tasks = ("take evidence", "take the pulse", "understand a probe", "diagnose the job", "read commands")
    assert [site.told(f"Cannot {task}: RuntimeError: a bug") for task in tasks] == [1] * 5
    assert site.told("Cannot observe") == site.told("Cannot observe _new_process_group_helper") == 2
    last = site.moment.job.round.snapshots[0]
    assert (last.step, last.groups, len(last.collectives)) == (100, {}, 16)
    assert shown_as_dropped(capsys, site.moment.job)


def test_a_script_meets_no_thread_of_ours_and_needs_no_stdout(site):
    script = site.script("""
        import os, signal, threading, time
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(0.5)
        assert signal.sigtimedwait([signal.SIGUSR1], 5)
        assert threading.enumerate() == [threading.main_thread()]
    """)
    site.start("--standalone", script, launcher=("sh", "-c", 'exec "$@" >&- 2>&-', "sh", *ELASTICBOARD))
    assert site.exit_codes() == [0]
    assert [item.thread for item in site.moment.job.round.snapshots[0].stacks] == [""]


def test_a_stopped_agent_holds_up_no_output(site):
    script = site.script("""
        import os, time
        print("ready")
        while not os.path.exists("go"):
            time.sleep(0.02)
        print(("x" * 999 + "\\n") * 5_000 + "done")
    """)
    node = site.start("--standalone", script)
    wait_for(lambda: "ready" in node.output, "the worker")
    os.killpg(node.agent.pid, signal.SIGSTOP)
    (site.folder / "go").touch()
    wait_for(lambda: [line.text for line in site.stored()[-1:]] == ["done"], "the output in the log")
    assert node.output.endswith("x\ndone\n")
    os.killpg(node.agent.pid, signal.SIGCONT)
    assert site.exit_codes() == [0]
    assert site.moment.job.round.exits[0].output.endswith("x\ndone\n")
