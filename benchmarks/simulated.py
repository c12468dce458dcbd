"""Large and long jobs that were never run, written through the real log writer.

A node has 8 ranks, which are one tensor-parallel group. The nodes form pipeline stages, and the ranks at
the same place of a stage's nodes form a data-parallel group.
"""

import math
import random
import string
from collections import defaultdict
from functools import cache

from msgspec.structs import force_setattr, replace

from agent_plugin.monitor.pulses import HEALTH_KEPT_EVERY
from agent_plugin.monitor.silent.fingerprints import IN_A_PULSE
from benchmarks.simulated_curves import SimulatedCurves
from benchmarks.simulated_timing import timings
from elasticboard import events as ev
from elasticboard.events.pulses import KEPT_AT_LEAST_EVERY
from elasticboard.events.text import pack_ranks
from elasticboard.log import open_log

RANKS = 8
STEP = 2.0  # seconds
SAVE_EVERY = 3_600.0  # seconds
TORCH = "/opt/venv/lib/python3.11/site-packages/torch"
PEER_GONE = "NCCL communicator was aborted: remote process exited or there was a network error"
PORTS = tuple(ev.PortHealth(f"mlx5_{number}:1", rate=400) for number in range(RANKS))
DISKS = (
    ev.DiskSpace("/dev/shm", "shared_memory", 1_070_123_456_512, 1_081_977_397_248),
    ev.DiskSpace("/checkpoints/run", "checkpoints", 812_345_678_901_248, 2_000_000_000_000_000),
)


@cache
def line(number: int, source: str) -> ev.Frame:
    return ev.Frame("/home/me/project/train.py", number, "train_step", user=True, source=source)


@cache
def _stack(number: int, source: str, file: str, function: str) -> tuple[ev.Stack, ...]:
    callers = [ev.Frame(f"{TORCH}/nn/modules/module.py", 1700 + depth, "_call_impl") for depth in range(12)]
    return (
        ev.Stack((ev.Frame(f"{TORCH}/{file}", 100, function), line(number, source), *callers), "MainThread"),
    )


@cache
def _calls(group: str, op: str, done: int, pending: bool) -> tuple[ev.Collective, ...]:
    shared = {"sizes": ((4096, 1, 8192),), "dtypes": ("BFloat16",), "where": line(61, "loss.backward()")}
    return tuple(
        ev.Collective("nccl", group, position, op, pending=position > done, awaited=position > done, **shared)
        for position in range(done - 7, done + 1 + pending)
    )


def _with_host_ahead(snapshot: ev.Snapshot) -> ev.Snapshot:
    """Returns a waiting rank's snapshot as it is once its host has queued the rest of the step.

    Its GPU has started only the operation that it waits in, and the host has stopped where it reads the loss.
    """
    finished = [call for call in snapshot.collectives if not call.pending]
    queued = [
        replace(call, awaited=False, state="started", timeout=600.0)
        for call in snapshot.collectives
        if call.pending
    ]
    positions = dict(snapshot.positions)
    # As in `_snapshot`, the first group is the tensor-parallel one, and the second the data-parallel one.
    for model, count in zip({call.group: call for call in finished}.values(), (6, 2), strict=True):
        for _ in range(count):
            positions[f"nccl:{model.group}"] += 1
            position = positions[f"nccl:{model.group}"]
            queued.append(replace(model, position=position, pending=True, state="scheduled", timeout=600.0))
    stacks = (ev.Stack((line(64, "total += loss.item()"),), "MainThread"),)
    return replace(snapshot, collectives=(*finished, *queued), positions=positions, stacks=stacks, cpu=1.0)


def _gpus(node: int) -> tuple[ev.GpuDevice, ...]:
    uuids = (f"GPU-{node:08x}-{index:04x}-4000-8000-0123456789ab" for index in range(RANKS))
    return tuple(
        ev.GpuDevice(index, uuid, "NVIDIA H100 80GB HBM3", 85_520_809_984, 700)
        for index, uuid in enumerate(uuids)
    )


class Simulation:
    def __init__(self, source, nodes: int, start: float, job: str = "simulated", measured: bool = False):
        """With `measured`, the ranks have curves, fingerprints and timed steps too."""
        self._curves = SimulatedCurves(nodes, RANKS, STEP) if measured else None
        self.nodes, self.now, self.job = nodes, start, job
        self.stages = min(8, nodes // 2)
        self.width = nodes // self.stages  # nodes in a stage
        self.round = self.restarts = 0
        self._log = open_log(source)
        self._writers = [self._log.writer(job, f"node-{node}.000000") for node in range(nodes)]
        self._unwritten = defaultdict(list)
        self._seq = [0] * nodes
        self._health_kept = [0.0] * nodes
        self._chance = random.Random(0)
        self._began = self._saved_at = start
        self._saves, self._checkpoint = 0, ""
        for node in range(nodes):
            settings = {"backend": "c10d", "max_nodes": nodes, "nproc": RANKS, "max_restarts": 1000}
            self.add(node, ev.NodeStarted("simulated", f"host-{node}", 100, "train.py", **settings))
            self.add(node, ev.GpusFound(_gpus(node), "570.86.15"))

    @property
    def step(self) -> int:
        return int((self.now - self._began) / STEP)

    def _stamp(self, node: int, record):
        self._seq[node] += 1
        stamps = round(self.now, 3), f"node-{node}", f"node-{node}.000000", self._seq[node], self.round
        for name, value in zip(("time", "node", "writer", "seq", "round"), stamps, strict=True):
            force_setattr(record, name, value)
        return record

    def add(self, node: int, *records) -> None:
        self._unwritten[node] += (self._stamp(node, record) for record in records)

    def flush(self) -> None:
        for node, records in self._unwritten.items():
            self._writers[node].append(records)
        self._unwritten.clear()

    def ranks(self, node: int) -> range:
        return range(RANKS * node, RANKS * (node + 1))

    def _health(self, node: int, noise: float) -> ev.NodeHealth:
        """A healthy node's, with a port for each GPU."""
        figures = {
            "utilization": 95 + int(5 * noise),
            "power": 600 + int(99 * noise),
            "throttled": ("power cap",),
        }
        gpus = tuple(
            ev.GpuHealth(index, (rank,), memory_used=71_234_567_168, temperature=60 + index, **figures)
            for index, rank in enumerate(self.ranks(node))
        )
        host = ev.HostHealth(
            int((400 + noise) * 1e9), 2 * 10**12, None, round(noise / 9, 2), 0.0, 0.01, DISKS
        )
        return ev.NodeHealth(gpus, PORTS, host)

    def _fingerprints(self, node: int, step: int) -> tuple[ev.Fingerprint, ...]:
        """The costliest case: each rank of a node is a replica of another model, so none share one."""
        first_team = 1_000_000_000 + node // self.width * RANKS
        return tuple(
            ev.Fingerprint(
                *((rank,), at, 0, at, at * STEP, team, team),
                weights=round(math.sin(team + at), 9),
                parts=string.ascii_letters[at % 4 :][:48],
                rates=(3e-4, 3e-4),
                batches=(2_000_000_000 + at * self.nodes + node,),
            )
            for at in range(max(1, step - IN_A_PULSE + 1), step + 1)
            for team, rank in enumerate(self.ranks(node), first_team)
        )

    def pulse(self, node: int, kept: bool, idle: float = 0.0, recent: bool = True, **more) -> ev.Pulse:
        step, noise = int((self.now - idle - self._began) / STEP), self._chance.random()
        shared = {"step_time": round(STEP + noise / 50, 4), "idle": round(idle or noise, 1), "samples": 90}
        shared |= {
            "still": shared["idle"],
            "waiting": round(0.35 + noise / 20, 2),
            "cpu": round(1 + noise / 9, 2),
        }
        counts = step, 40 * step, 40 * step, 41 * step
        timed = timings(self.ranks(node), RANKS * self.nodes, STEP) if self._curves and recent else {}
        ranks = (
            ev.RankPulse(rank, *counts, memory=9_000_000_000 + 4096 * rank, timing=timed.get(rank), **shared)
            for rank in self.ranks(node)
        )
        if health_kept := kept and self.now - self._health_kept[node] >= HEALTH_KEPT_EVERY:
            self._health_kept[node] = self.now
        if self._curves and recent:
            more["measured"] = self._curves.recent(node, self.now)
            more["fingerprints"] = self._fingerprints(node, step)
        return ev.Pulse(
            tuple(ranks), kept=kept, health=self._health(node, noise), health_kept=health_kept, **more
        )

    def publish(self, node: int, kept: bool = False, idle: float = 0.0, **more) -> None:
        pulse = self._stamp(node, replace(self.pulse(node, kept, idle, **more), health_kept=kept))
        history = replace(pulse, measured=(), fingerprints=())
        self._writers[node].append([*self._unwritten.pop(node, []), *[history] * kept])
        self._writers[node].publish(pulse)

    def publish_all(self, idle: float = 0.0, **more) -> None:
        for node in range(self.nodes):
            self.publish(node, kept=True, idle=idle, **more)

    def _checkpoints(self, op: str, number: int) -> None:
        where, step = line(80, f"dcp.{op}(state, checkpoint_id=path)"), self.step * (op == "save")
        for node in range(self.nodes):
            for rank in self.ranks(node):
                began = ev.CheckpointBegan(rank, number, op, f"dcp.{op}", self._checkpoint, step, where=where)
                self.add(node, began, ev.CheckpointEnded(rank, number, op, self._checkpoint, "ok", 9.5))

    def begin_round(self) -> None:
        for node in range(self.nodes):
            self.add(node, ev.RendezvousWaiting("nodes", "head:29400", node + 1, self.nodes))
        self.round, self.now, self._saves = self.round + 1, self.now + 2, 0
        members = tuple(f"node-{node}" for node in range(self.nodes))
        for node in range(self.nodes):
            ranks, listed = tuple(self.ranks(node)), () if node else members
            placement = ev.RoundStarted(
                node, self.nodes, RANKS * self.nodes, ranks, 2.0, self.restarts, members=listed
            )
            self.add(
                node,
                placement,
                *(ev.WorkerStarted(rank, rank % RANKS, 200 + rank, f"host-{node}") for rank in ranks),
            )
        self.now += 20
        self._began = self._saved_at = self.now
        if self._curves:
            self._curves.begin_round(self.now)
        if self._checkpoint:
            self._checkpoints("load", 0)
        for node in range(self.nodes):
            self.add(node, ev.TrainingBegan())

    def measure(self, ended: bool = False) -> None:
        """Logs the nodes' measurements up to now, where that is due."""
        for node, record in self._curves.records(self.now, ended) if self._curves else ():
            self.add(node, record)

    def train(self, seconds: float) -> None:
        end = self.now + seconds
        while self.now < end:
            self.now = min(end, self.now + min(KEPT_AT_LEAST_EVERY, max(1.0, (self.now - self._began) / 10)))
            for node in range(self.nodes):
                self.add(node, self.pulse(node, kept=True, recent=False).for_history())
            self.measure()
            if self.now - self._saved_at >= SAVE_EVERY:
                self._saved_at, self._saves = self.now, self._saves + 1
                self._checkpoint = f"/checkpoints/run/{self.round}-{self.step}"
                self._checkpoints("save", self._saves)
                self.flush()
        self.flush()

    def _snapshot(self, rank: int, culprit: int, idle: float, reason: str) -> ev.Snapshot:
        """The culprit's node waits for it, its stage for that node, and each other stage for the next."""
        (node, local), step = divmod(rank, RANKS), int((self.now - idle - self._began) / STEP)
        stage, towards = node // self.width, culprit // RANKS // self.width
        first, size = stage * self.width * RANKS, self.width * RANKS
        tensor, data, pipe = f"tp{node}", f"dp{stage}.{local}", f"pp{rank % size}"
        groups = {
            tensor: pack_ranks(self.ranks(node)),
            data: _packed(first + local, first + size, RANKS),
            pipe: _packed(rank % size, RANKS * self.nodes, size),
        }
        beside, in_stage = node == culprit // RANKS, stage == towards
        calls = _calls(tensor, "all_reduce", 900 - beside, beside and rank != culprit)
        calls += _calls(data, "reduce_scatter", 90, in_stage and not beside)
        stacks = _stack(61, "loss.backward()", "autograd/graph.py", "_engine_run_backward")
        if rank == culprit:
            stacks = _stack(55, "batch = next(loader)", "utils/data/dataloader.py", "_try_get_data")
        elif not in_stage:
            peer, where = rank + (size if stage < towards else -size), line(58, "dist.recv(hidden, peer)")
            calls += (
                ev.Collective("nccl", pipe, 0, "recv", pending=True, awaited=True, where=where, peer=peer),
            )
            stacks = _stack(58, where.source, "distributed/distributed_c10d.py", "recv")
        positions = {f"nccl:{call.group}": call.position for call in calls if call.position}
        return ev.Snapshot(
            *(rank, reason, "probe", step, 41 * step, 40 * step),
            idle=idle,
            repeats=1,
            stacks=stacks,
            collectives=calls,
            positions=positions,
            groups=groups,
            init=ev.InitCall(
                rank,
                RANKS * self.nodes,
                "nccl",
                "head:29500",
                "head:29500",
                True,
                where=line(20, "dist.init_process_group()"),
            ),
        )

    def hang(self, culprit: int, idle: float = 8.0, hosts_ahead: bool = False) -> None:
        """One rank waits for its loader, and all others for that rank. `hosts_ahead` adds GPU timing too."""
        self.now += idle
        for rank in range(RANKS * self.nodes):
            snapshot = self._snapshot(rank, culprit, idle, "stall")
            if hosts_ahead:
                snapshot = replace(snapshot, asynchronous=True, gpu_timed=True)
                if rank != culprit:
                    snapshot = _with_host_ahead(snapshot)
            self.add(rank // RANKS, snapshot)
        self.publish_all(idle)

    def pause(self, rank: int, seconds: float = 10.0) -> None:
        """The others wait while one rank evaluates, and all is well."""
        self.hang(rank, 1.0)
        self.hang(rank, 0.6)
        place = line(55, "batch = next(loader)")
        told = ev.Finding(
            kind="missing_rank",
            severity="warning",
            culprits=[rank],
            locations=[ev.Location([rank], place.file, place.line, place.function, place.source)],
            summary=f"Rank {rank} is computing ({place.place}).",
            round=self.round,
            time=self.now,
            blocking=True,
        )
        self.add(0, ev.StallBegan("0", "barrier", self.step, missing=(rank,)), ev.FindingRaised(told))
        self.now += seconds
        self.add(0, ev.StallEnded("0", "barrier", self.step, seconds), ev.FindingCleared(told.key, seconds))

    def crash(self, culprit: int) -> None:
        """One rank runs out of memory, every other fails on that, and the job restarts."""
        self.restarts += 1
        self.measure(ended=True)
        place = line(60, "loss = model(batch)")
        for node in range(self.nodes):
            self.add(node, *(self._snapshot(rank, culprit, 0.0, "stop") for rank in self.ranks(node)))
            for rank in self.ranks(node):
                told = (
                    ("OutOfMemoryError", "CUDA out of memory")
                    if rank == culprit
                    else ("DistBackendError", PEER_GONE)
                )
                self.add(node, ev.WorkerRaised(rank, ev.Error(*told, (place,))))
                self.add(node, ev.WorkerExited(rank, 200 + rank, 1, step=self.step))
            self.add(node, ev.RoundEnded("worker_failed", "restart", "a worker failed", True, self.restarts))
        told = ev.Finding(
            kind="out_of_memory",
            severity="error",
            culprits=[culprit],
            locations=[ev.Location([culprit], place.file, place.line, place.function, place.source)],
            summary=f"Rank {culprit} ran out of memory at {place.place}.",
            round=self.round,
            nodes=[f"node-{culprit // RANKS}"],
            time=self.now,
        )
        self.add(0, ev.FindingRaised(told))
        self.publish_all(failed_ago=0.0)

    def weeks(self, days: float, restarts: int) -> None:
        for number in range(restarts + 1):
            self.begin_round()
            self.train(days * 86_400 / (restarts + 1) - 22)
            if number < restarts:
                self.crash(self._chance.randrange(RANKS * self.nodes))
        self.publish_all()


@cache
def _packed(start: int, stop: int, step: int) -> str:
    return pack_ranks(range(start, stop, step))
