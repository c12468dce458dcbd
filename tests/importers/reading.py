"""Logs in the words of the libraries, and the way from files to a verdict."""

from pathlib import Path

from elasticboard.reading.feed import Feed

LOGS = Path(__file__).with_name("logs")
SHARED = Path(__file__).parents[3] / "shared"


def moment(*sources):
    return Feed.open(list(sources)).refresh()


def told(*texts):
    """The job that these logs tell of, one file each."""
    paths = [Path(f"node{index}.log") for index in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return moment(*paths)


def gist(seen):
    findings = [
        (
            item.kind,
            item.severity,
            item.active,
            item.culprits,
            [(at.ranks, at.place) for at in item.locations],
        )
        for item in seen.findings
    ]
    return seen.state, seen.job.round_number, seen.job.world_size, findings


def verdict(seen):
    return seen.findings[0].kind, seen.findings[0].culprits


def watchdog(rank, seq, op="ALLREDUCE", numel=1024, group="0(default_pg)", inner=None):
    lead = f"[rank{rank}]:[E302 11:20:0{rank % 10}.120394857 ProcessGroupNCCL.cpp:632]"
    inner = rank if inner is None else inner
    return (
        f"{lead} [Rank {inner}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={seq}, "
        f"OpType={op}, "
        f"NumelIn={numel}, NumelOut={numel}, Timeout(ms)=600000) ran for 600012 milliseconds before timing "
        f"out.\n"
        f"{lead} [PG ID 0 PG GUID {group} Rank {inner}]  failure detected by watchdog at work sequence id: "
        f"{seq} "
        f"PG status: last enqueued work: {seq + 2}, last completed work: {seq - 1}\n"
        f"{lead} Stack trace of the failed collective: \n"
        "#0 all_reduce from /env/site-packages/torch/distributed/distributed_c10d.py:2810\n"
        f"#1 main from /home/me/train.py:{len(op)}\n\n"
    )


def dump_signal(rank, enqueued, completed):
    return (
        f"[rank{rank}]:[E302 11:20:09.120394857 ProcessGroupNCCL.cpp:1746] [PG ID 0 PG GUID 0(default_pg) "
        f"Rank {rank}] "
        "Received a dump signal due to a collective timeout from  rank 0 and we will try our best to dump "
        "the debug "
        f"info. Last enqueued NCCL work: {enqueued}, last completed NCCL work: {completed}.This is most "
        f"likely\n"
    )


def traceback(last="ValueError: bad batch", line=7, rank=None):
    lines = [
        "Traceback (most recent call last):",
        f'  File "/home/me/train.py", line {line}, in main',
        "    step()",
        last,
    ]
    return "".join(f"{'' if rank is None else f'[rank{rank}]: '}{text}\n" for text in lines)


def failed(code, local_rank, pid, agent=50):
    return (
        f"E0302 11:21:00.000000 {agent} torch/distributed/elastic/multiprocessing/api.py:874] "
        f"failed (exitcode: {code}) local_rank: {local_rank} (pid: {pid}) of binary: python\n"
    )


def summary(codes, host="gpu-a", per_node=4):
    """`codes` are the exit codes by rank, the root cause first. A rank's pid is 100 more than it."""
    root, *others = (
        f"[0]:\n  time      : 2026-03-02_11:21:00\n  host      : {host}\n"
        f"  rank      : {rank} (local_rank: {rank % per_node})\n  exitcode  : {code} (pid: {100 + rank})\n"
        for rank, code in codes.items()
    )
    return f"train.py FAILED\nFailures:\n{''.join(others)}Root Cause (first observed failure):\n{root}"


def stall(*missing):
    return (
        "[0]<stderr>:[2021-03-02 11:20:00.1: W horovod/common/stall_inspector.cc:105] One or more tensors "
        "were "
        "submitted to be reduced, gathered or broadcasted by subset of ranks and are waiting for remainder "
        "of ranks "
        "for more than 60 seconds.\n[0]<stderr>:Missing ranks:\n"
        + "".join(f"[0]<stderr>:{line}\n" for line in missing)
    )


STEPS = "step 1 loss 0.5\n" * 300
CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:7"
SAMPLES = {path.stem: path.read_text() for path in sorted(LOGS.iterdir())} | {
    "watchdog": watchdog(0, 51) + watchdog(1, 51) + dump_signal(2, 50, 50),
    "horovod": stall("0: [broadcast.flag]", "1: [allreduce.w, allreduce.b ...]", "2: [broadcast.flag]"),
}
