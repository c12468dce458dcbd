"""Every private name of torch that the worker's side uses."""

import contextlib
import functools
import json
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from .frames import Place

C10D = "torch.distributed.distributed_c10d"
DYNAMO = "torch._dynamo"
SPAWN = "torch.multiprocessing.spawn"
SPAWN_ENTRY = "_wrap"  # (fn, i, ...): what every process of mp.spawn runs
NEW_GROUP_HELPER = "_new_process_group_helper"  # every way of creating a group leads here, on every rank

_ROOTED = ("broadcast", "reduce", "gather", "scatter")

# There are two Flight Recorders, and no test on a CPU notices when the second is forgotten.
RECORDERS = ("_dump_fr_trace", "_dump_nccl_trace")

_dumping = threading.RLock()


class Entry(NamedTuple):
    recorder: str
    local_group: int  # the process's own number for the group; means nothing to other ranks
    backend: str
    group: str
    position: int
    op: str
    p2p: bool
    pending: bool
    sizes: list[list[int]]
    dtypes: list[str]
    places: list[Place]


def native() -> Any:
    """torch's C++ distributed module, or None until the script has imported it."""
    return sys.modules.get("torch._C._distributed_c10d") if C10D in sys.modules else None


def _dumps(suffix: str) -> list[tuple[str, Callable[..., bytes]]]:
    module = native()
    return [(name, dump) for name in RECORDERS if (dump := getattr(module, name + suffix, None))]


def missing_dumps() -> list[str]:
    """A build without NCCL has only the first recorder."""
    module = native()
    expected = RECORDERS if hasattr(module, "ProcessGroupNCCL") else RECORDERS[:1]
    return [name + end for name in expected for end in ("", "_json") if not hasattr(module, name + end)]


def counters() -> dict[tuple[str, int], tuple[int, int]]:
    """(enqueued, completed) for each group. Takes microseconds, unlike `entries`."""
    found = {}
    for name, dump in _dumps("_json"):
        for group, status in json.loads(dump(False, False)).get("pg_status", {}).items():
            enqueued, completed = status["last_enqueued_collective"], status["last_completed_collective"]
            found[name, int(group)] = max(int(enqueued), 0), max(int(completed), 0)
    return found


@contextlib.contextmanager
def _without_inductor() -> Iterator[None]:
    """To name frames, the recorder asks for `torch._inductor`, whose lazy import takes 1 s and 70 MB."""
    names, thread = vars(sys.modules["torch"]), threading.get_ident()

    def guarded(name: str) -> object:
        if name == "_inductor" and threading.get_ident() == thread:
            raise AttributeError(name)
        return lazy(name)

    with _dumping:
        lazy, names["__getattr__"] = names["__getattr__"], guarded
        try:
            yield
        finally:
            names["__getattr__"] = lazy


def entries() -> tuple[list[Entry], dict[str, list[int]]]:
    """The recorded operations, oldest first, and the groups that the recorder knows (none on gloo)."""
    found, groups = [], {}
    imported = "__getattr__" in vars(sys.modules.get("torch", sys))  # torch defines it near its end
    for name, dump in _dumps("") if imported else ():
        with _without_inductor():
            trace = pickle.loads(dump(True, True, False))  # made in this process a moment ago
        for group, config in trace.get("pg_config", {}).items():
            if ranks := json.loads(config.get("ranks") or "[]"):
                groups[group] = ranks
        found += [(raw.get("time_created_ns", 0), entry(name, raw)) for raw in trace.get("entries", ())]
    return [item for _, item in sorted(found, key=lambda pair: pair[0])], groups


def entry(recorder: str, raw: dict[str, Any]) -> Entry:
    backend, _, op = raw["profiling_name"].partition(":")
    return Entry(
        recorder=recorder,
        local_group=raw["pg_id"],
        backend=backend,
        group=raw["process_group"][0],
        position=raw["collective_seq_id"],
        op=op,
        p2p=raw.get("is_p2p", False),
        # gloo's state stays "scheduled" for ever; NCCL may know of completion before it retires an entry.
        pending=not raw["retired"] and raw["state"] != "completed",
        sizes=raw["input_sizes"],
        dtypes=raw["input_dtypes"],
        places=[(frame["filename"], frame["line"], frame["name"]) for frame in raw.get("frames", ())],
    )


def root_of(frame: FrameType | None) -> int | None:
    """The `src` or `dst` of the collective that this frame is in. The recorder leaves it out."""
    if frame and frame.f_globals.get("__name__") == C10D and frame.f_code.co_name in _ROOTED:
        root: int | None = getattr(frame.f_locals.get("opts"), "rootRank", None)
        return root
    return None


def outside_graphs(function: Callable[..., None]) -> Callable[..., None]:
    """Like `torch.compiler.disable`, but leaves the import of Dynamo to the first call."""
    import torch._compile

    return torch._compile._disable_dynamo(function)


def hide_from_dynamo(_dynamo: ModuleType) -> None:
    """Keeps torch.compile from tracing the probe's wrappers."""
    sys.modules[f"{DYNAMO}.trace_rules"].add(__package__)


def on_spawned(tell: Callable[[int], None], spawn: ModuleType) -> None:
    entry = getattr(spawn, SPAWN_ENTRY)

    @functools.wraps(entry)
    def wrapper(function: object, index: int, *args: object) -> object:
        tell(index)
        return entry(function, index, *args)

    setattr(spawn, SPAWN_ENTRY, wrapper)
