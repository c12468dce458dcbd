"""Each way of taking evidence from a real worker. A recording cannot show that these still work."""

import elasticboard as eb
from elasticboard import events as ev
from elasticboard.events.text import pack_ranks
from tests.real.conftest import finds
from tests.waiting import wait_for


def test_ranks_that_are_stuck_in_five_ways_each_give_their_evidence(site):
    script = site.script("""
        import ctypes, os, signal, threading, torch, torch.distributed as dist

        class Locked(torch.utils.data.Dataset):
            def __getitem__(self, index):
                lock.acquire()

        dist.init_process_group("gloo")
        rank = dist.get_rank()
        dist.barrier()
        if rank == 0:
            mutex = ctypes.create_string_buffer(64)
            for _ in range(2):
                ctypes.PyDLL(None).pthread_mutex_lock(mutex)  # keeps the GIL
        elif rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        elif rank == 2:
            lock = threading.Lock()
            lock.acquire()
            next(iter(torch.utils.data.DataLoader(Locked(), sampler=[0], num_workers=1)))
        elif rank == 3:
            try:
                [][1]
            finally:
                dist.new_group([3, 4])
        else:
            dist.send(torch.ones(3), dst=2, tag=7)
    """)
    site.start("--standalone", "--nproc-per-node=5", script)

    def stuck_at(rank, source):
        def found():
            round = site.moment.job.round
            seen = round and round.stalled.get(rank)
            return seen and seen.repeats and seen.where and source in seen.where.source and seen

        return wait_for(found, f"evidence of rank {rank} at {source}")

    holder = stuck_at(0, "pthread_mutex_lock")
    assert (holder.via, holder.silent > 0) == ("signal", True)
    stopped = stuck_at(1, "SIGSTOP")
    assert stopped.process == "stopped"
    [child] = wait_for(lambda: stuck_at(2, "DataLoader").children, "the stack of the loader's process")
    assert ev.user_frame(child.frames).source == "lock.acquire()"
    unwinding = stuck_at(3, "new_group")
    assert (unwinding.error.type, unwinding.error.frames[0].source) == ("IndexError", "[][1]")
    group = unwinding.group_calls[-1]
    assert (group.members, group.done) == (pack_ranks([3, 4]), False)
    sender = stuck_at(4, "dist.send")
    transfer = sender.transfer
    assert (transfer.op, transfer.peer, transfer.tag, transfer.size) == ("send", 2, 7, 12)
    assert sender.transfers == (ev.Transfers("0", 2, sent=1),)


def test_an_abort_in_gloo_waits_until_the_recorder_has_been_read(site):
    script = site.script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        dist.all_reduce(torch.ones(2, dtype=torch.float64 if dist.get_rank() == 1 else torch.float32))
        dist.barrier()
    """)
    site.start("--standalone", "--nproc-per-node=3", script)
    assert site.exit_codes() == [1]
    moment = site.moment
    assert "SIGABRT" in [exited.signal for exited in moment.job.all(ev.WorkerExited)]
    finding = moment.findings[0]
    assert (finding.kind, finding.culprits, "float64" in str(finding)) == ("collective_mismatch", [1], True)
    assert "dist.all_reduce(" in finding.locations[0].source


def test_samples_find_a_slow_line_and_an_early_exit_keeps_its_line(site):
    script = site.script("""
        import os, sys, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        optimizer = torch.optim.SGD([torch.ones(1)])
        while True:
            if dist.get_rank() == 1:
                time.sleep(0.3)
            elif os.path.exists("leave"):
                sys.exit(0)
            dist.all_reduce(torch.ones(1))
            optimizer.step()
    """)
    site.start("--standalone", "--nproc-per-node=2", script)
    slow = finds(site.feed, "straggler")
    assert (slow.culprits, slow.locations[0].source) == ([1], "time.sleep(0.3)")
    (site.folder / "leave").touch()
    assert site.exit_codes() == [1]
    left = site.moment.findings[0]
    assert (left.kind, left.culprits, left.locations[0].source) == ("rank_exited", [0], "sys.exit(0)")
    phases = eb.open().phases().groupby("rank")[["waiting", "other"]].median()
    assert list(phases.idxmax(axis="columns")) == ["waiting", "other"]
