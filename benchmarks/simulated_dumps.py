"""Flight Recorder dumps of a simulated job with tensor, pipeline and data parallelism, and a known fault.

Each rank's CPU issues its operations up to the end of the step, and its GPU runs them in order, each one
together with the other ranks that take part. The dumps have the layout of torch 2.9's.
"""

import json
import pickle
import random
from dataclasses import dataclass, replace
from pathlib import Path

FAULTS = ("stops", "gpu_error", "other_operation", "other_size")
START = 1_790_000_000 * 10**9


@dataclass(frozen=True)
class Operation:
    group: str
    name: str
    line: int
    peer: int | None = None
    size: int = 4096


class Job:
    def __init__(self, tensor=2, stages=2, replicas=2, steps=3, microbatches=2):
        self.world = tensor * stages * replicas
        self.groups = {"0": list(range(self.world))}
        self.programs = [
            self._program(rank, tensor, stages, replicas, microbatches) for rank in range(self.world)
        ]
        self.step = [len(program) for program in self.programs]
        self.programs = [program * steps for program in self.programs]
        self.limit = [len(program) for program in self.programs]  # where the CPU stops for good
        self.frozen = {}  # rank -> operations that it had seen finish when its GPU failed

    def _group(self, number, members):
        self.groups[str(number)] = list(members)
        return str(number)

    def _program(self, rank, tensor, stages, replicas, microbatches):
        width = tensor * replicas
        stage, column = divmod(rank, width)
        first = rank - rank % tensor
        tp = self._group(1 + first, range(first, first + tensor))
        pp = self._group(1 + self.world + column, range(column, self.world, width))
        start = stage * width + column % tensor
        dp = self._group(1 + 2 * self.world + start, range(start, (stage + 1) * width, tensor))
        layer = [Operation(tp, "_all_gather_base", 21), Operation(tp, "_reduce_scatter_base", 22)] * (
            tensor > 1
        )
        before, after = [rank - width] * (stage > 0), [rank + width] * (stage < stages - 1)
        program = []
        for source, target in ((before, after), (after, before)):
            receive = [Operation(pp, "recv", 20, peer) for peer in source]
            program += (receive + layer + [Operation(pp, "send", 23, peer) for peer in target]) * microbatches
        return [
            *program,
            *[Operation(dp, "all_reduce", 30)] * (replicas > 1),
            Operation("0", "all_reduce", 31),
        ]

    def inject(self, fault, rank, rng):
        program, step = self.programs[rank], self.step[rank]
        last = len(program) - step
        if fault == "stops":
            self.limit[rank] = rng.randrange(last, len(program))
        elif fault == "gpu_error":
            self.limit[rank], self.frozen[rank] = rng.randrange(last, len(program)), last - 2
        else:
            change = {"name": "broadcast", "line": 40} if fault == "other_operation" else {"size": 17}
            program[-1] = replace(program[-1], **change)

    def _run(self):
        done, moved = [0] * self.world, True

        def head(rank):
            return self.programs[rank][done[rank]] if done[rank] < self.limit[rank] else None

        while moved:
            moved = False
            for rank in range(self.world):
                if own := head(rank):
                    party = self.groups[own.group] if own.peer is None else [rank, own.peer]
                    if all(self._meets(own, rank, head(other), other) for other in party):
                        moved = True
                        for other in party:
                            done[other] += 1
        return done

    @staticmethod
    def _meets(own, rank, other, other_rank):
        if not other or own.peer is None or rank == other_rank:
            return own == other
        return other.peer == rank and other.name != own.name

    def dumps(self, only_active=False):
        return [self._dump(rank, done, only_active) for rank, done in enumerate(self._run())]

    def _dump(self, rank, done, only_active):
        program, step = self.programs[rank], self.step[rank]
        issued = min(self.limit[rank], (done // step + 1) * step)
        done = min(done, self.frozen.get(rank, done))
        own = sorted({operation.group for operation in program}, key=int)
        counts = {name: [0, 0] for name in own}
        status = {name: [-1, -1] for name in own}
        frames, entries = {}, []
        for index, operation in enumerate(program[:issued]):
            group, p2p, name, finished = (
                operation.group,
                operation.peer is not None,
                operation.name,
                index < done,
            )
            counts[group][p2p] += 1
            status[group] = [counts[group][p2p], counts[group][p2p] if finished else status[group][1]]
            if p2p:
                ends = self.groups[group].index(rank), self.groups[group].index(operation.peer)
                name += f" {ends[0]}{'->' if name == 'send' else '<-'}{ends[1]}"
            stack = [
                {
                    "name": "wrapper",
                    "filename": "/env/site-packages/torch/distributed/c10d_logger.py",
                    "line": 81,
                },
                {"name": "train", "filename": "/home/me/train.py", "line": operation.line},
            ]
            size, many = operation.size, len(self.groups[group])
            entry = {
                "frames": frames.setdefault(operation.line, stack),
                "record_id": index,
                "pg_id": own.index(group),
                "process_group": (group, "default_pg" if group == "0" else "undefined"),
                "collective_seq_id": counts[group][0],
                "p2p_seq_id": counts[group][1],
                "op_id": sum(counts[group]),
                "profiling_name": f"nccl:{name}",
                "time_created_ns": START + index * 10**6,
                "input_sizes": [[size * many if "scatter" in name else size]],
                "input_dtypes": ["BFloat16"],
                "output_sizes": [[size * many if "gather" in name else size]],
                "output_dtypes": ["BFloat16"],
                "state": "completed" if finished else "scheduled",
                "time_discovered_started_ns": None,
                "time_discovered_completed_ns": START + index * 10**6 if finished else None,
                "retired": finished,
                "timeout_ms": 600_000,
                "is_p2p": p2p,
            }
            entries += [entry] * (not (finished and only_active))
        return {
            "version": "2.9",
            "pg_config": {
                name: {
                    "name": name,
                    "desc": "default_pg" if name == "0" else "undefined",
                    "ranks": str(self.groups[name]),
                }
                for name in own
            },
            "pg_status": {
                str(own.index(name)): {
                    "last_enqueued_collective": enqueued,
                    "last_started_collective": -1,
                    "last_completed_collective": completed,
                }
                for name, (enqueued, completed) in status.items()
            },
            "entries": entries[-2000:],
        }


def faulty_job(seed, fault, **shape):
    """A job, and the rank at fault."""
    rng = random.Random(seed)
    job = Job(**{"tensor": rng.choice((1, 2, 4)), "stages": rng.choice((1, 2, 3)), "replicas": 3} | shape)
    job.inject(fault, rank := rng.randrange(job.world), rng)
    return job, rank


def write(dumps, folder: Path, name="nccl_trace_rank_{}"):
    folder.mkdir(parents=True, exist_ok=True)
    for rank, dump in enumerate(dumps):
        path = folder / name.format(rank)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(
            json.dumps(dump, sort_keys=True).encode() if name.endswith(".json") else pickle.dumps(dump, 2)
        )
    return folder
