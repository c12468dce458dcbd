"""Jobs made of hand-written events, for what a real job is too slow or too small to show."""

import itertools
import time

from msgspec.structs import replace

from elasticboard import events as ev
from elasticboard.events.measurements import to_number
from elasticboard.log import open_log
from elasticboard.reading.feed import Moment
from elasticboard.state import Job

START = 1_700_000_000
GIB = 1 << 30
SHARED_MEMORY = ev.DiskSpace("/dev/shm", "shared_memory", 6 * GIB, 8 * GIB)
NASTY = "\"'><img src=x onerror=alert(1)><script>alert(1)</script>"


def frame(line, source, function="main"):
    return ev.Frame("/home/me/train.py", line, function, user=True, source=source)


def library(*functions):
    return tuple(ev.Frame("/lib/torch/distributed/c10d.py", 7, name) for name in functions)


class Story:
    """Times are seconds after the job's start."""

    def __init__(self, nodes=3, nproc=1, name="mnist", launcher=True, start=START):
        self.start, self.nproc, self.name = start, nproc, name
        self.records, self.round, self.members = [], 0, []
        self._step = self._written = 0
        self._seq, self._writers, self._pids = itertools.count(1), {}, {}
        if launcher:
            self.add(0, "", ev.LauncherStarted(name, "host", 1, nodes, 1, nodes + 1))
        for index in range(nodes):
            self.boot(0, f"node-{index}")

    @classmethod
    def recent(cls, seconds, **options):
        """A story whose second `seconds` is now."""
        return cls(start=time.time() - seconds, **options)

    def add(self, at, node, record):
        writer = self._writers.get(node, "launcher")
        stamp = {"time": self.start + at, "node": node, "writer": writer, "seq": next(self._seq)}
        self.records.append(replace(record, round=self.round, **stamp))
        return self

    def boot(self, at, node):
        self._pids[node] = pid = 1000 + next(self._seq)
        self._writers[node] = f"{node.replace('/', '-')}.{pid}"  # it names a file
        round, self.round = self.round, 0
        self.add(at, node, ev.NodeStarted(self.name, "host", pid, nproc=self.nproc, max_restarts=3))
        self.round = round
        return self

    def ranks_of(self, node):
        first = self._index[node] * self.nproc
        return tuple(range(first, first + self.nproc))

    def node_of(self, rank):
        return self.members[rank // self.nproc]

    def meet(self, at, members=None, took=2.0):
        """A rendezvous completes, workers start, and the first step comes three seconds later."""
        self.round += 1
        self.members = members or list(self._writers)
        self._index = {node: index for index, node in enumerate(self.members)}
        count = len(self.members)
        for index, node in enumerate(self.members):
            self.add(at, node, ev.RoundStarted(index, count, count * self.nproc, self.ranks_of(node), took))
            for local, rank in enumerate(self.ranks_of(node)):
                self.add(at, node, ev.WorkerStarted(rank, local, 5000 + rank, host=f"host-{index}"))
            self.add(at + 3, node, ev.TrainingBegan())
        return self

    def pulse(self, at, step, odd=None, **fields):
        """`odd` gives the fields in which some ranks differ."""
        self._step = step
        usual = {"step": step, "completed": step, "step_time": 0.1, "memory": 1 << 28} | fields
        for node in self.members:
            ranks = (ev.RankPulse(rank, **usual | (odd or {}).get(rank, {})) for rank in self.ranks_of(node))
            self.add(at, node, ev.Pulse(ranks=tuple(ranks), kept=True))
        return self

    def measure(self, at, steps, seconds=0.1, own_steps=False, **values):
        """Logs the workers' `steps`, the last of them at `at`. Each value is a function of step and rank."""
        steps = tuple(steps)
        ago = tuple(seconds * back for back in reversed(range(len(steps))))
        for node in self.members:
            ranks = self.ranks_of(node)
            columns = {
                name: tuple(to_number(float(value(step, rank))) for rank in ranks for step in steps)
                for name, value in values.items()
            }
            self.add(at, node, ev.Measurements((ev.Table(ranks, steps, ago, columns, own_steps=own_steps),)))
        return self

    def find_gpus(self, at, count=2):
        devices = tuple(
            ev.GpuDevice(index, f"GPU-{index}", "NVIDIA H100", 80 * GIB, 700) for index in range(count)
        )
        for node in list(self._writers):
            if node:
                self.add(at, node, ev.GpusFound(devices))
        return self

    def read_health(self, at, gpus=2, nodes=None, **fields):
        """A pulse with health, of every node or of `nodes`. `fields` are those of each node's last GPU."""
        host = ev.HostHealth(int(at) * GIB // 4, 64 * GIB, cpu_pressure=0.02, disks=(SHARED_MEMORY,))
        for node in nodes or list(self._writers):
            ranks = self.ranks_of(node) if node in self.members else ()
            usual = {"utilization": 90, "memory_used": 40 * GIB, "power": 500, "temperature": 60}
            devices = tuple(
                ev.GpuHealth(index, ranks[index : index + 1], **usual | (fields if index == gpus - 1 else {}))
                for index in range(gpus)
            )
            health = ev.NodeHealth(devices, (ev.PortHealth("mlx5_0:1", rate=400),) if gpus else (), host)
            steps = tuple(
                ev.RankPulse(rank, self._step, completed=self._step, step_time=0.1) for rank in ranks
            )
            self.add(at, node, ev.Pulse(steps, kept=True, health=health, health_kept=True))
        return self

    def lose_gpu(self, at, node):
        """Its GPU 1 falls off the bus, and it is excluded."""
        fault = ev.HardwareFault(
            1, "xid", "fell off the bus (Xid 79)", xid=79, ranks=self.ranks_of(node)[-1:]
        )
        self.add(at, node, fault).add(at, node, ev.NodeExcluded(node, "hardware", fault.text))
        for member in self.members:
            self.add(at + 1, member, ev.RoundEnded("node_excluded", "restart", f"{node}: {fault.text}"))
        return self

    def save(self, at, step, path="/ckpt/model.pt", outcome="ok", op="save"):
        node, id = self.members[0], next(self._seq)
        self.add(at, node, ev.CheckpointBegan(0, id, op, "torch.save", path, step))
        return self.add(at + 0.5, node, ev.CheckpointEnded(0, id, op, path, outcome, 0.5, 2048))

    def lose(self, at, node):
        self.add(at, "", ev.NodeLost(node, self._pids[node], "it was killed"))
        for other in self.members:
            if other != node:
                end = ev.RoundEnded("node_lost", "restart", f"{node} was lost", True, 1, (node,))
                self.add(at + 1, other, end)
        return self

    def snapshot(self, at, rank, where, calls, reason="stall"):
        """`calls` are (position, op) pairs, and the last is pending."""
        entries = tuple(
            ev.Collective("gloo", "0", position, op, ((9,),), ("Float",), last, last, where=where)
            for position, op in calls
            for last in [position == calls[-1][0]]
        )
        stacks = (ev.Stack((*library("wait", "wrapper"), where)),)
        groups = {"0": f"0-{len(self.members) * self.nproc - 1}"}
        positions = {"gloo:0": calls[-1][0]}
        seen = ev.Snapshot(
            rank,
            reason,
            idle=5,
            completed=self._step,
            repeats=2,
            stacks=stacks,
            collectives=entries,
            groups=groups,
            positions=positions,
        )
        return self.add(at, self.node_of(rank), seen)

    def deadlock(self, at, culprit):
        """The culprit is in a barrier, and everybody else in an all_reduce."""
        everybody = range(len(self.members) * self.nproc)
        others = tuple(rank for rank in everybody if rank != culprit)
        self.add(at, self.members[0], ev.StallBegan("0", "all_reduce", 53, others, (culprit,), waited=2))
        for rank in everybody:
            op, where = "all_reduce", frame(21, "loss.backward()")
            if rank == culprit:
                op, where = "barrier", frame(26, "dist.barrier()")
            self.snapshot(at, rank, where, [(51, "all_reduce"), (52, "all_reduce"), (53, op)])
        return self

    def moment(self, at):
        return Moment(Job("job-1").extended(self.records), self.start + at)

    def write(self, folder, job="job-1"):
        """Append to a log what has not been written yet."""
        log, new = open_log(folder), self.records[self._written :]
        for record in new:
            if type(record) is ev.Measurements:  # these are looked up by their writer's name
                log.writer(job, record.writer).append([record])
        log.writer(job, "story").append([record for record in new if type(record) is not ev.Measurements])
        self._written = len(self.records)
        return self


def recovered(**options):
    """Three nodes train and save, node-0 dies, and the other two go on from the checkpoint."""
    story = Story(**options).meet(2).pulse(10, 50).save(10, 50).pulse(13, 80).lose(13, "node-0")
    story.meet(17, ["node-1", "node-2"], took=2).save(18, 0, op="load")
    return story.pulse(25, 50).pulse(30, 100)


def resumed_badly(**options):
    """As `recovered`, with a loss. Steps 51 to 80 are redone, with twice the loss of the first attempt."""
    story = Story(**options).meet(2).pulse(10, 50).save(10, 50).pulse(13, 80)
    story.measure(13, range(1, 81), loss=lambda step, rank: 1 + rank).lose(13, "node-0")
    story.meet(17, ["node-1", "node-2"], took=2).save(18, 0, op="load")
    return story.measure(30, range(1, 101), loss=lambda step, rank: 3.5 + rank).pulse(30, 100)


def bad_gpu(story=None):
    """node-1 loses a GPU, node-3 takes its place, and node-4 stays a spare."""
    story = story or Story(nodes=5, nproc=2, launcher=False)
    story.find_gpus(1).meet(2, ["node-0", "node-1", "node-2"]).pulse(6, 10).read_health(6).read_health(10)
    story.lose_gpu(13, "node-1").meet(17, ["node-0", "node-2", "node-3"]).pulse(25, 50)
    story.add(18, "node-1", ev.RendezvousWaiting("excluded")).add(
        18, "node-4", ev.RendezvousWaiting("vacancy")
    )
    return story.read_health(29).read_health(30, nodes=["node-1"], lost=True, temperature=None)


def restarting(times):
    """A job whose workers fail so many times, ten seconds apart."""
    story = Story(nodes=2).meet(2)
    for turn in range(1, times + 1):
        story.pulse(10 * turn - 1, 5)
        for node in story.members:
            story.add(10 * turn, node, ev.RoundEnded("worker_failed", "restart", f"failure {turn}."))
        story.meet(10 * turn + 1)
    return story.pulse(10 * times + 9, 5)


def nasty_story():
    story = Story(nodes=0, name=NASTY).boot(0, NASTY).boot(0, "=cmd()").meet(2).pulse(6, 5, output=NASTY)
    where = ev.Frame(NASTY, 1, NASTY, True, NASTY)
    story.save(6, 5, path=NASTY).snapshot(7, 0, where, [(1, NASTY)]).snapshot(7, 1, where, [(1, "barrier")])
    health = ev.NodeHealth(ports=(ev.PortHealth(NASTY, NASTY, errors={NASTY: 1}),))
    for at in (4, 5):
        story.add(at, NASTY, ev.Pulse(kept=True, health=health, health_kept=True))
    story.measure(6, range(1, 6), **{NASTY: lambda step, rank: step})
    story.add(7, NASTY, ev.HealthNotice("disk", NASTY, NASTY))
    story.add(8, NASTY, ev.WorkerRaised(0, ev.Error(NASTY, NASTY, (where,), NASTY)))
    story.add(8, NASTY, ev.WorkerExited(0, 1, 1, output=NASTY))
    story.add(9, "", ev.CommandResult(ev.Command("c", "kill", 0, 1, NASTY), False, NASTY))
    return story.add(9, NASTY, ev.RoundEnded("worker_failed", "restart", NASTY))
