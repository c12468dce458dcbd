"""Every private name of torch that the worker's side uses."""

import contextlib
import json
import os
import sys
from _thread import RLock, get_ident
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from .frames import Place, walk

C10D = "torch.distributed.distributed_c10d"
DYNAMO = "torch._dynamo"
DCP_SAVER = "torch.distributed.checkpoint.state_dict_saver"
DCP_LOADER = "torch.distributed.checkpoint.state_dict_loader"
DCP_STATE_DICT = "torch.distributed.checkpoint.state_dict"
SPAWN = "torch.multiprocessing.spawn"
SPAWN_ENTRY = "_wrap"  # (fn, i, ...): what every process of mp.spawn runs
NEW_GROUP_HELPER = "_new_process_group_helper"  # every way of creating a group leads here, on every rank

_ROOTED = ("broadcast", "reduce", "gather", "scatter")

# There are two Flight Recorders, and no test on a CPU notices when the second is forgotten.
RECORDERS = ("_dump_fr_trace", "_dump_nccl_trace")

RECORDER_SIZE = "2000"  # entries; torch's own default from 2.13 on
_SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
DUMMY_STEP = "_init_optim_state"  # in DCP_STATE_DICT

_dumping = RLock()
_guard_inductor = False
_unopened: set[str] = set()  # recorders that the script has not used yet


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
    names = (name for name in RECORDERS if name not in _unopened)
    return [(name, dump) for name in names if (dump := getattr(module, name + suffix, None))]


def leave_recorders_alone() -> None:
    """A recorder reads its settings when it is first used, and the script may yet change them."""
    _unopened.update(RECORDERS)


def open_recorders(backend: str) -> None:
    """Allows the recorders that a group with this backend is about to use."""
    _unopened.difference_update(RECORDERS[:1] if is_gloo(backend) else RECORDERS)


def is_gloo(backend: str) -> bool:
    """Whether a backend's name, such as `cpu:gloo,cuda:nccl`, stands for gloo alone."""
    if backend in ("", "undefined"):  # torch chooses by the accelerator that it was built for
        return not hasattr(native(), "ProcessGroupNCCL") and not hasattr(native(), "ProcessGroupXCCL")
    return all(part.rpartition(":")[2].lower() == "gloo" for part in backend.split(","))


def switch_recorder_on() -> None:
    """Gives the recorder a size where torch's default may be 0, unless the user has chosen one."""
    version = tuple(map(int, sys.modules["torch"].__version__.split(".")[:2]))
    if version < (2, 13) and not any(name in os.environ for name in _SIZE_VARIABLES):
        os.putenv(_SIZE_VARIABLES[0], RECORDER_SIZE)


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


def keep_inductor_lazy() -> None:
    global _guard_inductor
    _guard_inductor = True


@contextlib.contextmanager
def _without_inductor() -> Iterator[None]:
    """To name frames, the recorder asks for `torch._inductor`, whose lazy import takes 1 s and 70 MB."""
    names, thread = vars(sys.modules["torch"]), get_ident()

    def guarded(name: str) -> object:
        if name == "_inductor" and get_ident() == thread:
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
        with _without_inductor() if _guard_inductor else contextlib.nullcontext():
            data = dump(True, True, False)
        trace = sys.modules["pickle"].loads(data)  # torch's own import; made in this process a moment ago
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


def trace_as(original: Callable[..., object], wrapper: Any) -> None:
    """Makes torch.compile trace the original in place of its wrapper, which would break the graph."""
    wrapper._torchdynamo_inline = original


def is_inner_step(optimizer: object) -> bool:
    """Whether the calling thread is in a `super().step()`, which runs the hooks a second time."""
    if sum("step" in vars(kind) for kind in type(optimizer).__mro__) < 3:  # Optimizer has one itself
        return False
    hooked = (
        name == "wrapper" and file.endswith("/optim/optimizer.py") for file, _, name in walk(sys._getframe())
    )
    return sum(hooked) > 1


def step_in_state(optimizer: Any) -> int | None:
    """The number of steps that an optimizer such as Adam has made, over all restarts.

    A fused optimizer keeps it on the GPU, so reading it waits for the GPU, once.
    """
    states = (state for state in optimizer.state.values() if isinstance(state, dict))
    step = next(states, {}).get("step", optimizer.param_groups[0].get("step"))
    torch = sys.modules["torch"]
    is_number = type(step) is torch.Tensor and step.numel() == 1
    if is_number and (step.is_cpu or (step.is_cuda and not torch.cuda.is_current_stream_capturing())):
        step = step.item()
    return int(step) if type(step) in (int, float) else None


def fused_step_overflowed(optimizer: Any) -> bool:
    """Whether GradScaler has told a fused optimizer to skip this step. On a GPU only the GPU knows."""
    found = vars(optimizer).get("found_inf")
    return found is not None and getattr(found, "is_cpu", False) and bool(found)
