import inspect
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from torch.distributed import distributed_c10d
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent

from agent_plugin.monitor import outside
from agent_plugin.probe import torch_compat
from agent_plugin.supervision.agent import BoardAgent
from elasticboard import events as ev


def test_an_unmodified_script_is_seen_whole(site):
    script = site.script("""
        import io, os, time, safetensors.torch, torch, torch.distributed as dist
        import torch.distributed.checkpoint as dcp
        from torch import save
        dist.init_process_group("gloo")
        state = {"weight": torch.ones(1000)}
        optimizers = [torch.optim.SGD([torch.ones(1)]) for _ in range(2)]
        for _ in range(7):
            dist.all_gather_object([None, None], state)
            for optimizer in optimizers:
                optimizer.step()
        for _ in torch.utils.data.DataLoader(range(2), num_workers=1):
            pass
        dcp.save(state, checkpoint_id="sync")
        dcp.async_save(state, checkpoint_id="async").result()
        dcp.load(state, checkpoint_id="sync")
        if dist.get_rank() == 0:
            save(state, "grün.part")
            os.replace("grün.part", "grün.pt")
            torch.load("grün.pt")
            safetensors.torch.save_file(state, "a.safetensors")
            safetensors.torch.load_file("a.safetensors")
            torch.save(state, buffer := io.BytesIO())
            with open("by-hand.ckpt", "wb") as file:
                file.write(buffer.getvalue())
            try:
                torch.load("missing.pt")
            except FileNotFoundError:
                pass
        time.sleep(1)
        dist.destroy_process_group()
    """)
    node = site.start("--nproc-per-node=2", script, "--token=hush", env={"API_KEY": "hush"})
    assert site.exit_codes() == [0]
    job = site.moment.job
    done = [item for (rank, _), item in sorted(job.round.checkpoints.items()) if rank == 0]
    assert [(item.began.op, item.began.api, os.path.basename(item.path), item.outcome) for item in done] == [
        ("save", "dcp.save", "sync", "ok"),
        ("save", "dcp.async_save", "async", "ok"),
        ("load", "dcp.load", "sync", "ok"),
        ("save", "torch.save", "grün.pt", "ok"),
        ("load", "torch.load", "grün.pt", "ok"),
        ("save", "safetensors", "a.safetensors", "ok"),
        ("load", "safetensors", "a.safetensors", "ok"),
        ("save", "torch.save", "by-hand.ckpt", "ok"),
        ("load", "torch.load", "missing.pt", "failed"),
    ]
    assert all(item.size > 4000 and item.began.step == 7 for item in done[:-1])
    assert done[3].began.where.source == 'save(state, "grün.part")'
    pulses = job.round.rank_pulses
    assert [(pulse.step, pulse.collectives > 14, pulse.memory > 1e7) for pulse in pulses.values()] == [
        (7, True, True)
    ] * 2
    assert any(rank.cpu > 0 for pulse in job.history[job.config.node] for rank in pulse.ranks)
    assert (job.dropped, "Cannot" in node.output, site.moment.state) == (0, False, "succeeded")
    assert not any(b"hush" in path.read_bytes() for path in site.folder.glob("elasticboard-logs/*/*"))


def test_the_scripts_own_hooks_still_run_and_a_broken_log_costs_nothing(site):
    (site.folder / "own").mkdir()
    site.script("MARK = 'own sitecustomize'", "own/sitecustomize.py")
    script = site.script("""
        import os, sitecustomize, sys
        sys.excepthook = lambda kind, *_: print("own hook:", kind.__name__)
        print(sitecustomize.MARK)
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
    """)
    node = site.start("--max-restarts=1", "--board-log=script.py/log", script, env={"PYTHONPATH": "own"})
    assert site.exit_codes() == [0]
    assert [
        site.told(text) for text in ("own sitecustomize", "own hook: AssertionError", "Cannot write")
    ] == [2, 1, 1]
    assert "Traceback" not in node.output


def test_a_python_behind_a_shell_script_is_the_rank(site):
    script = site.script("import os\n\nos.abort()\n")
    site.start("--no-python", "sh", "-c", f"ulimit -c 0; {sys.executable} {script}; exit $?")
    assert site.exit_codes() == [1]
    [exited] = site.moment.job.all(ev.WorkerExited)
    assert (exited.code, exited.frames[0].source) == (134, "os.abort()")


def test_a_faulthandler_dump_gives_the_current_threads_frames():
    dump = (
        "Fatal Python error: Aborted\n\n"
        'Thread 0x1 (most recent call first):\n  File "/a.py", line 1 in other\n\n'
        'Current thread 0x2 (most recent call first):\n  File "/gr\\xfcn.py", line 7 in decode\n'
    )
    assert outside.parse_dump(dump) == [("/grün.py", 7, "decode")]


def test_torch_still_has_the_private_names_in_use():
    helper = inspect.signature(getattr(distributed_c10d, torch_compat.NEW_GROUP_HELPER))
    assert {"group_size", "group_rank", "global_ranks_in_group", "group_name"} <= helper.parameters.keys()
    assert all(hasattr(torch_compat.native(), name) for name in ("_dump_fr_trace", "_dump_fr_trace_json"))
    overridden = ("_invoke_run", "_rendezvous", "_setup_local_watchdog", "_start_workers")
    assert all(name in vars(BoardAgent) and hasattr(LocalElasticAgent, name) for name in overridden)


def test_a_deadlock_in_a_scheduled_pause_is_proven_from_its_brief_evidence(site):
    script = site.script("""
        import time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        optimizer = torch.optim.SGD([torch.ones(1)])
        for step in range(1, 400):
            dist.all_reduce(torch.ones(1))
            optimizer.step()
            time.sleep(0.1)
            if step % 160 == 10:
                if dist.get_rank() == 2 and step == 330:
                    dist.all_reduce(torch.ones(1))
                time.sleep(6 * (dist.get_rank() == 0 and step < 330))
                dist.barrier()
    """)
    site.start("--standalone", "--nproc-per-node=3", "--on-hang=fail", script)
    assert site.exit_codes() == [1]
    moment = site.moment
    assert (moment.findings[0].kind, moment.findings[0].culprits) == ("collective_mismatch", [2])
    sizes = {
        item.step: len(item.collectives) for item in reversed(moment.job.all(ev.Snapshot)) if item.rank == 1
    }
    assert (sizes[170], sizes[330]) == (17, 3)


@pytest.mark.parametrize("listed", [False, outside.KERNEL_LISTS_CHILDREN])
def test_descendants_are_found_whichever_thread_started_them(listed, monkeypatch):
    monkeypatch.setattr(outside, "KERNEL_LISTS_CHILDREN", listed)
    words = ["sh", "-c", "sleep 200 & echo $!; wait"]
    with (
        ThreadPoolExecutor(1) as pool,
        pool.submit(subprocess.Popen, words, stdout=subprocess.PIPE).result() as shell,
    ):
        grandchild, parent = int(shell.stdout.readline()), psutil.Process(shell.pid)
        found = [child.pid for child in outside.children(psutil.Process())]
        os.kill(grandchild, signal.SIGKILL)
    assert found.index(shell.pid) < found.index(grandchild)
    assert outside.children(parent) == []
