import os
import signal
import subprocess
import sys

import psutil
import pytest

from benchmarks.nodes import TORCHRUN, free_port
from elasticboard import events as ev
from elasticboard.log import open_log
from elasticboard.state import unavailable
from tests.foreign.conftest import WATCH, blamed, cli
from tests.real.conftest import finds
from tests.waiting import wait_for


def test_two_torchruns_are_one_job_whose_restart_is_a_round(site):
    script = site.script("""
        import os, torch, torch.distributed as dist
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        rank = int(os.environ["RANK"])
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store-{attempt}", rank=rank, world_size=2)
        for step in range(20):
            if (attempt, rank, step) == ("0", 1, 9):
                raise OSError("no storage")
            dist.all_reduce(torch.ones(1))
        if rank == 0:
            dist.broadcast(torch.ones(1), src=0)
        dist.barrier()
    """)
    flags = ("--nnodes=2", "--max-restarts=1", f"--master-port={free_port()}")
    nodes = [
        site.start(
            *flags,
            f"--node-rank={rank}",
            script,
            "--token=hush",
            launcher=(*WATCH, "--", *TORCHRUN),
            env={"API_KEY": "hush"},
        )
        for rank in (0, 1)
    ]
    wait_for(lambda: site.told("ERROR Deadlock"), "the verdict")
    assert len(open_log().jobs()) == 1
    assert blamed(finds(site.feed, "collective_mismatch")) == (
        [0],
        script,
        "dist.broadcast(torch.ones(1), src=0)",
    )
    assert blamed(finds(site.feed, "worker_exception")) == ([1], script, 'raise OSError("no storage")')
    moment = site.moment
    assert [(round.number, len(round.placements), sorted(round.workers)) for round in moment.job.rounds] == [
        (1, 2, [0, 1]),
        (2, 2, [0, 1]),
    ]
    assert (moment.state, moment.job.restarts, site.told("ERROR Rank 1 raised OSError")) == ("hung", 1, 1)
    assert "only observes" in unavailable(moment.job, "restart", "", moment.now)
    assert "dist.barrier()" in cli("stacks").stdout
    assert [seen.reason for seen in site.moment.job.all(ev.Snapshot)].count("request") == 2
    for node in nodes:
        node.agent.send_signal(signal.SIGTERM)
    assert all(site.exit_codes())
    assert site.moment.state == "stopped"
    files = [path for path in site.folder.glob("elasticboard-logs/**/*") if path.is_file()]
    assert not any(b"hush" in path.read_bytes() for path in files)
    assert site.stored(rank=1, round=1)[-1].text == "[rank1]: OSError: no storage"


def test_mp_spawn_twice_is_two_rounds_and_a_rank_that_never_joins_is_named(site):
    script = site.script("""
        import ctypes, os, time, torch.distributed as dist, torch.multiprocessing as mp

        def work(index, phase):
            while (phase, index) == (2, 1) and not os.path.exists("go"):
                time.sleep(0.05)
            os.write(1, f"phase {phase} of {index}\\n".encode())
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store-{phase}", rank=index, world_size=2)
            if (phase, index) == (2, 1):
                ctypes.string_at(0)
            dist.barrier()
            dist.destroy_process_group()

        if __name__ == "__main__":
            for phase in (1, 2):
                mp.start_processes(work, (phase,), nprocs=2, start_method="fork")
    """)
    site.start("--", "sh", "-c", f"ulimit -c 0; {sys.executable} {script}", launcher=WATCH)
    assert blamed(finds(site.feed, "missing_rank")) == ([1], script, "time.sleep(0.05)")
    (site.folder / "go").touch()
    assert site.exit_codes() == [1]
    first, second = site.moment.job.rounds
    assert (first.ending.reason, [end.code for end in first.exits.values()]) == ("finished", [0, 0])
    assert (second.exits[1].signal, site.moment.state) == ("SIGSEGV", "failed")
    assert blamed(site.moment.findings[0]) == ([1], script, "ctypes.string_at(0)")
    assert site.told("ERROR Rank 1 was killed by SIGSEGV") == 1
    printed = {(line.round, line.rank, line.text) for line in site.stored() if line.text.startswith("phase")}
    assert printed == {(phase, rank, f"phase {phase} of {rank}") for phase in (1, 2) for rank in (0, 1)}
    assert (site.told("phase 2 of 1"), "Segmentation fault" in site.stored(1, 2)[1].text) == (1, True)


def test_a_schedulers_tasks_on_one_host_are_one_job_that_ends_with_the_last(site):
    script = site.script("""
        import os, time
        rank = int(os.environ["SLURM_PROCID"])
        while rank == 1 and not os.path.exists("go"):
            time.sleep(0.05)
        import torch.distributed as dist
        dist.init_process_group("gloo", rank=rank, world_size=2)
        dist.barrier()
        dist.destroy_process_group()
    """)
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    step |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    for task in "01":
        site.start("--", sys.executable, script, launcher=WATCH, env=step | {"SLURM_PROCID": task})
    wait_for(lambda: site.told("Rank 1 is polling"), "the late task")
    (site.folder / "go").touch()
    assert site.exit_codes() == [0, 0]
    job = site.moment.job
    assert (len(open_log().jobs()), len(job.nodes), job.round_number, job.end.outcome) == (
        1,
        2,
        1,
        "succeeded",
    )
    assert not [finding for finding in site.moment.findings if finding.active]


def test_a_crash_gets_its_verdict_and_keeps_its_records_while_the_log_is_down(site):
    script = site.script("""
        import torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.barrier()
        raise KeyError("label")
    """)
    site.start("--board-log=/dev/null/log", "--", sys.executable, script, launcher=WATCH)
    assert site.exit_codes() == [1]
    assert site.told("ERROR Rank 0 raised KeyError") == site.told("never reached the log") == 1


def test_stdio_and_the_exit_code_pass_through_and_no_torch_is_imported(no_leaks):
    shell = "cat; echo oops >&2; grep -c libtorch /proc/$PPID/maps; exit 7"
    done = cli("watch", "--board-log=/dev/null/log", "--", "sh", "-c", shell, input="hello\n")
    assert (done.returncode, done.stdout) == (7, "hello\n0\n")
    assert "oops" in done.stderr and "Saw no rank" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("flags", "chosen", "seen"), [([], None, ""), (["--gpu-timing"], None, "1"), (["--gpu-timing"], "0", "0")]
)
def test_gpu_timing_is_set_on_request_unless_the_user_has_chosen(no_leaks, monkeypatch, flags, chosen, seen):
    if chosen:
        monkeypatch.setenv("TORCH_NCCL_ENABLE_TIMING", chosen)
    assert cli("watch", *flags, "--", "sh", "-c", "echo $TORCH_NCCL_ENABLE_TIMING").stdout == seen + "\n"


def test_no_metrics_adds_to_the_patches_that_the_user_has_switched_off(no_leaks, monkeypatch):
    monkeypatch.setenv("ELASTICBOARD_PROBE_OFF", "exits")
    done = cli("watch", "--no-metrics", "--", "sh", "-c", "echo $ELASTICBOARD_PROBE_OFF")
    assert done.stdout == "exits,metrics\n"


def test_each_signal_arrives_once_and_a_fatal_one_ends_watch_too(site):
    script = site.script("""
        import os, signal
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1, signal.SIGUSR2})
        print("ready", flush=True)
        while True:
            got = signal.sigwaitinfo({signal.SIGUSR1, signal.SIGUSR2})
            print(signal.Signals(got.si_signo).name, "relayed" * (got.si_pid == os.getppid()), flush=True)
    """)
    node = site.start("--", sys.executable, script, launcher=WATCH)
    wait_for(lambda: "ready" in node.output, "the command")
    os.killpg(node.agent.pid, signal.SIGUSR1)
    wait_for(lambda: "SIGUSR1" in node.output, "the group's signal")
    node.agent.send_signal(signal.SIGUSR2)
    wait_for(lambda: "SIGUSR2" in node.output, "the relayed signal")
    assert node.output.splitlines() == ["ready", "SIGUSR1 ", "SIGUSR2 relayed"]
    # The kernel may pick any thread. Linux prefers the one whose id is given.
    os.kill(psutil.Process(node.agent.pid).threads()[1].id, signal.SIGTERM)
    assert site.exit_codes() == [-signal.SIGTERM]


def test_the_command_outlives_a_killed_watcher(site):
    script = site.script("""
        import os, time
        print("ready", flush=True)
        while not os.path.exists("go"):
            time.sleep(0.05)
        print("finished")
    """)
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    node = site.start("--", sys.executable, script, launcher=WATCH, env=alone)
    wait_for(lambda: "ready" in node.output and site.moment.job.round, "the rank")
    node.agent.kill()
    node.agent.wait()
    (site.folder / "go").touch()
    wait_for(lambda: "finished" in node.output, "the rank's end")
    assert node.output == "ready\nfinished\n"


@pytest.mark.parametrize(
    ("words", "code", "says"),
    [
        ([], 2, "Give a command"),
        (["no-such-launcher"], 127, "There is no command 'no-such-launcher'"),
        (["./train.py"], 126, "elasticboard watch -- python ./train.py"),
    ],
)
def test_a_bad_command_gets_one_line_and_leaves_no_job(tmp_path, words, code, says):
    (tmp_path / "train.py").touch()
    done = subprocess.run([*WATCH, "--", *words], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n"), open_log().jobs()) == (code, 1, [])
    assert says in done.stderr
