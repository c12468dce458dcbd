"""etcd3 beside c10d as a rendezvous, and etcd as a log. The agents are threads, a few to each process."""

import argparse
import math
import multiprocessing
import queue
import random
import secrets
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.etcd_server import Etcd
from benchmarks.nodes import rendezvous_store
from elasticboard import events as ev
from elasticboard.events.pulses import KEPT_AT_LEAST_EVERY
from elasticboard.log import Recorder, open_log
from elasticboard.reading.feed import Feed

PROCESSES = 4
GIVE_UP = 60  # seconds
RANKS = 8  # of each node


def _agents(backend, endpoint, run_id, size, own, start, results):
    """Stock torch's `next_rendezvous`, from a common start until every agent has its rank and master."""
    from torch.distributed.elastic.rendezvous import RendezvousParameters
    from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler

    params = RendezvousParameters(backend, endpoint, run_id, size, size, "127.0.0.1", is_host=False)
    handlers = [get_rendezvous_handler(params) for _ in range(own)]
    start.wait()
    began = time.monotonic()
    with ThreadPoolExecutor(own) as pool:
        ranks = [info.rank for info in pool.map(lambda handler: handler.next_rendezvous(), handlers)]
    results.put((ranks, time.monotonic() - began))
    time.sleep(GIVE_UP)


def rendezvous_time(backend: str, endpoint: str, size: int) -> float:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch.distributed.elastic.rendezvous"])
    start, results = context.Barrier(PROCESSES), context.Queue()
    args = (backend, endpoint, secrets.token_hex(4), size, size // PROCESSES, start, results)
    processes = [context.Process(target=_agents, args=args, daemon=True) for _ in range(PROCESSES)]
    for process in processes:
        process.start()
    try:
        told = [results.get(timeout=GIVE_UP) for _ in processes]
    except queue.Empty:
        return math.inf
    finally:
        for process in processes:
            process.kill()
            process.join()
    assert sorted(rank for ranks, _ in told for rank in ranks) == list(range(size))
    return max(seconds for _, seconds in told)


def rendezvous(etcd: Etcd, sizes: list[int], repeats: int) -> None:
    for size in sizes:
        times = {"c10d": [], "etcd3": []}
        for _ in range(repeats):
            store = rendezvous_store()
            times["c10d"].append(rendezvous_time("c10d", f"127.0.0.1:{store.port}", size))
            times["etcd3"].append(rendezvous_time("etcd3", etcd.endpoints, size))
        peer, ours = (statistics.median(values) for values in times.values())
        each = "; ".join(" ".join(f"{value:.2f}" for value in values) for values in times.values())
        print(
            f"{size:4} agents  c10d {peer:.2f} s  etcd3 {ours:.2f} s  {ours / peer:.2f}×  ({each})",
            flush=True,
        )


def _pulse(node: int, second: int, chance: random.Random) -> ev.Pulse:
    ranks = (
        ev.RankPulse(
            RANKS * node + local,
            *(count * (100_000 + second) for count in (1, 40, 40, 41)),
            step_time=round(chance.uniform(0.9, 1.1), 4),
            idle=round(chance.random(), 2),
            waiting=round(chance.random() / 4, 2),
            samples=30,
            busy_at=ev.Frame("/home/me/project/train.py", 120, "main", user=True, source="loss = model(x)"),
            cpu=round(chance.uniform(0.9, 1.2), 2),
            memory=chance.randrange(2**20, 2**21) * 4096,
        )
        for local in range(RANKS)
    )
    return ev.Pulse(tuple(ranks), kept=(second + node) % KEPT_AT_LEAST_EVERY == 0)


def _node(source: str, node: int, seconds: int) -> None:
    recorder, chance = Recorder(open_log(source), f"node-{node}"), random.Random(node)
    recorder.attach("job")
    commands, began = recorder.log.commands("job"), time.monotonic() + chance.random()
    for tick in range(5 * seconds):
        time.sleep(max(0.0, began + tick / 5 - time.monotonic()))
        commands.poll()
        if tick % 5 == 0:
            recorder.pulse(_pulse(node, tick // 5, chance))
    recorder.close(30)


def _nodes(source: str, nodes: range, seconds: int) -> None:
    threads = [threading.Thread(target=_node, args=(source, node, seconds)) for node in nodes]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def log(etcd: Etcd, nodes: int, seconds: int) -> None:
    source, context = f"etcd://{etcd.endpoints}/bench", multiprocessing.get_context("spawn")
    store, server = open_log(source), psutil.Process(etcd.processes[0].pid)
    store.writer("job", "none").append([])
    client, feed, ages = store.client, Feed(store, "job"), []
    before, used, began = client.size(), sum(server.cpu_times()[:2]), time.monotonic()
    shares = (range(first, nodes, PROCESSES) for first in range(PROCESSES))
    processes = [context.Process(target=_nodes, args=(source, share, seconds)) for share in shares]
    for process in processes:
        process.start()
    heard: dict[str, float] = {}
    while any(process.is_alive() for process in processes):
        time.sleep(0.1)
        moment = feed.refresh()
        ages += [
            moment.now - life.heard
            for name, life in moment.job.writers.items()
            if life.heard != heard.get(name)
        ]
        heard = {name: life.heard for name, life in moment.job.writers.items()}
    cores = (sum(server.cpu_times()[:2]) - used) / (time.monotonic() - began)
    grown, revision = client.size() - before, client.range(b"any").header.revision
    client.call("kvstub", "Compact", client.rpc.CompactionRequest(revision=revision, physical=True))
    kept, _ = client.scan(store.key("data", "job", "events", ""))
    kept_bytes = (
        sum(len(item.key) + len(item.value) for item in kept) / len(kept) * nodes * 3600 / KEPT_AT_LEAST_EVERY
    )
    print(
        f"{nodes} nodes of {RANKS} ranks for {seconds} s: {len(ages):,} of {nodes * seconds:,} pulses seen, "
        f"after {statistics.median(ages):.2f} s (p95 {statistics.quantiles(ages, n=20)[-1]:.2f} s); "
        f"etcd used {cores:.2f} cores\n"
        f"growth: {grown / seconds * 3600 / 1e6:,.0f} MB an hour without compaction; "
        f"{kept_bytes / 1e6:.1f} MB an hour of keys and values stay"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("rendezvous", "log"))
    parser.add_argument("--nodes", type=int, nargs="+", help="multiples of 4")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=60)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Etcd(Path(folder)) as etcd:
        if args.part == "rendezvous":
            rendezvous(etcd, args.nodes or [8, 64, 256], args.repeats)
        else:
            log(etcd, (args.nodes or [256])[0], args.seconds)


if __name__ == "__main__":
    main()
