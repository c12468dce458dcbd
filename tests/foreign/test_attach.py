import os
import signal
import sys

import psutil
import pytest

from agent_plugin.attach import calls, choice, ptrace
from agent_plugin.attach.processes import Python
from agent_plugin.attach.sampling import SampledRank
from agent_plugin.monitor import spy
from agent_plugin.observer.errors import CannotObserve
from benchmarks.nodes import TORCHRUN, free_port
from elasticboard import events as ev
from elasticboard.log import open_log
from elasticboard.reading.feed import Feed
from elasticboard.state import unavailable
from tests.foreign.conftest import ATTACH, blamed, cli
from tests.real.conftest import finds
from tests.waiting import wait_for


def test_two_hosts_give_one_verdict_and_the_job_goes_on_unharmed(site):
    script = site.script("""
        import os, torch, torch.distributed as dist

        def train(password="hush"):
            dist.init_process_group("gloo")
            print("training", flush=True)
            flag = torch.zeros(1)
            while not flag:
                flag += os.path.exists("hang")
                dist.all_reduce(flag)
            if dist.get_rank() == 1:
                open("pipe").read()
            dist.barrier()
            dist.destroy_process_group()

        train()
    """)
    os.mkfifo("pipe")
    flags = ("--nnodes=2", f"--master-port={free_port()}")
    nodes = [
        site.start(*flags, f"--node-rank={rank}", script, launcher=TORCHRUN, env={"API_KEY": "hush"})
        for rank in (0, 1)
    ]
    wait_for(lambda: site.told("training") == 2, "training")
    processes = [one for node in nodes for one in choice.family(psutil.Process(node.agent.pid))]
    assert list(choice.only_job(processes).ranks) == [0, 1]
    hosts = [site.start(node.agent.pid, launcher=ATTACH) for node in nodes]
    wait_for(lambda: all("saw stacks only" in host.output for host in hosts), "a word on the healthy job")
    (site.folder / "hang").touch()
    wait_for(
        lambda: all("WARNING Rank 1 is blocked in I/O" in host.output for host in hosts), "both verdicts"
    )
    finding = site.moment.findings[0]
    assert (*blamed(finding), finding.waiting) == ([1], script, 'open("pipe").read()', [0])
    assert "stacks only" in finding.evidence[-1]
    moment = site.moment
    assert (len(open_log().jobs()), len(moment.job.round.placements), moment.state) == (1, 2, "stalled")
    assert "only observes" in unavailable(moment.job, "stop", "", moment.now)
    assert "dist.barrier()" in cli("stacks").stdout
    assert [seen.reason for seen in site.moment.job.all(ev.Snapshot)].count("request") == 2
    hosts[0].agent.send_signal(signal.SIGINT)
    assert site.exit_codes(hosts[0]) == [0]
    with open("pipe", "w"):
        pass
    assert site.exit_codes() == [0, 0, 0, 0]
    assert "have ended" in hosts[1].output and "ERROR" not in hosts[1].output
    assert not any(b"hush" in path.read_bytes() for path in site.folder.glob("elasticboard-logs/*/*"))


def test_spawned_jobs_are_found_listed_and_judged_by_the_arguments_of_their_calls(site):
    script = site.script("""
        import os, sys, torch, torch.distributed as dist, torch.multiprocessing as mp

        def work(rank, fault):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/{fault}", rank=rank, world_size=3)
            if fault == "group" and rank:
                dist.new_group([1, 2])
            dist.barrier()
            print("about to hang", flush=True)
            if fault == "group":
                dist.new_group([0, 1, 2])
            dist.send(torch.ones(1000), dst=(rank + 1) % 3)

        mp.start_processes(work, (sys.argv[1],), nprocs=3, start_method="fork")
    """)
    nodes = [site.start(script, fault, launcher=(sys.executable,)) for fault in ("group", "ring")]
    wait_for(lambda: site.told("about to hang") == 6, "both hangs")
    with pytest.raises(CannotObserve, match="There are 2 jobs") as several:
        choice.only_job(one for node in nodes for one in choice.family(psutil.Process(node.agent.pid)))
    assert all(f"elasticboard attach {node.agent.pid}" in str(several.value) for node in nodes)
    a_rank = psutil.Process(nodes[0].agent.pid).children()[-1]
    by_rank = site.start(a_rank.pid, "--board-log=group-log", launcher=ATTACH)
    unlogged = site.start(nodes[1].agent.pid, "--board-log=/dev/null/log", launcher=ATTACH)
    wait_for(lambda: "WARNING" in by_rank.output and "WARNING" in unlogged.output, "both verdicts")
    finding = finds(Feed.open("group-log"), "group_mismatch")
    assert blamed(finding) == ([0], script, "dist.new_group([0, 1, 2])")
    assert "cycle of ranks: 0 → 1 → 2 → 0" in unlogged.output


def test_one_odd_reading_of_the_arguments_of_init_starts_the_wait_anew(monkeypatch):
    rank = SampledRank(Python.of(psutil.Process()), 1, 0, "train.py")

    def waits_since(world_size):
        variables = [spy.Local("rank", "0"), spy.Local("world_size", str(world_size))]
        thread = spy.Thread([spy.SpyFrame(calls.INIT, calls.C10D, 1, variables)])
        monkeypatch.setattr(ptrace, "dump", lambda pid: [thread])
        rank.sample()
        return rank.pace.moved

    assert waits_since(2) == waits_since(2) < waits_since(29_500)


def test_bad_targets_get_one_line(site):
    idle = site.start("-c", "import time; time.sleep(200)", launcher=(sys.executable,))
    for pid, says in ((999_999_999, "There is no process"), (idle.agent.pid, "hold no rank")):
        done = cli("attach", pid)
        assert (done.returncode, done.stderr.count("\n"), says in done.stderr) == (2, 1, True)
    with pytest.raises(CannotObserve, match="Found no distributed PyTorch job"):
        choice.only_job([psutil.Process(idle.agent.pid)])
    assert open_log().jobs() == []


def test_a_missing_or_refused_py_spy_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setattr(spy, "program", lambda: None)
    with pytest.raises(CannotObserve, match="pip install py-spy"):
        ptrace.require()
    refusing = tmp_path / "py-spy"
    refusing.write_text(
        "#!/bin/sh\necho 'Permission Denied: Try running again with elevated permissions' >&2; exit 1"
    )
    refusing.chmod(0o755)
    monkeypatch.setattr(spy, "program", lambda: str(refusing))
    with pytest.raises(CannotObserve, match=r"No permission to read process \d+ \(ptrace\)"):
        ptrace.dump(os.getpid())


@pytest.mark.parametrize(
    ("owner", "scope", "capable", "remedy"),
    [
        ("", "1", True, "sudo sysctl kernel.yama.ptrace_scope=0"),
        ("", "1", False, "--cap-add SYS_PTRACE"),
        ("ada", "0", True, "belongs to ada"),
        ("", "3", True, "rebooted"),
        ("", "", True, "seccomp"),
    ],
)
def test_the_remedy_fits_the_reason_for_the_refusal(owner, scope, capable, remedy):
    assert remedy in ptrace.how_to_get_ptrace(owner, scope, capable)
