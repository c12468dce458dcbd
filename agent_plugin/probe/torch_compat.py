"""Wraps every private name of torch that the probe uses."""

import contextlib
import json
import os
import re
import sys
from _thread import RLock, get_ident
from collections.abc import Callable, Iterator
from io import FileIO
from os import listdir
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from .frames import is_ours, walk

C10D = "torch.distributed.distributed_c10d"
DYNAMO = "torch._dynamo"
DCP_SAVER = "torch.distributed.checkpoint.state_dict_saver"
DCP_LOADER = "torch.distributed.checkpoint.state_dict_loader"
DCP_STATE_DICT = "torch.distributed.checkpoint.state_dict"
CLIP_GRAD = "torch.nn.utils.clip_grad"
CLIP_WITH_NORM = "_clip_grads_with_norm_"  # in CLIP_GRAD; public as `torch.nn.utils.clip_grads_with_norm_`
FSDP = "torch.distributed.fsdp.fully_sharded_data_parallel"
DTENSOR = "torch.distributed.tensor"
SPAWN = "torch.multiprocessing.spawn"
SPAWN_ENTRY = "_wrap"  # (fn, i, ...): what every process of mp.spawn runs
NEW_GROUP_HELPER = "_new_process_group_helper"  # every way of creating a group leads here, on every rank

RUN_BACKWARD = "_engine_run_backward"  # in torch.autograd and its `graph`; every backward pass begins here
AUTOGRAD_THREAD = "pt_autograd"  # how the native names of autograd's device threads begin
ROOTED = ("broadcast", "reduce", "gather", "scatter")  # the collectives with a `src` or `dst`

# gloo and NCCL have a Flight Recorder each. Another backend's is found by its name, like `_dump_xccl_trace`.
GLOO_RECORDER, NCCL_RECORDER = RECORDERS = ("_dump_fr_trace", "_dump_nccl_trace")
BLOCKING_WAIT = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
GPU_TIMING = ("TORCH_NCCL_ENABLE_TIMING", "NCCL_ENABLE_TIMING")
DESYNC_DEBUG = ("TORCH_NCCL_DESYNC_DEBUG", "NCCL_DESYNC_DEBUG")  # implies timing
_TRUE = ("1", "y", "yes", "t", "true")  # as torch reads its variables

RECORDER_SIZE = "2000"  # entries; torch's own default from 2.13 on
_SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
DUMMY_STEP = "_init_optim_state"  # in DCP_STATE_DICT
DDP_BEFORE_FORWARD = "_pre_forward"  # of DistributedDataParallel; it broadcasts the buffers
DDP_MODULE = "torch.nn.parallel.distributed"
DDP_MAKES_REDUCER = "_ddp_init_helper"  # (parameters, ...): is given those whose gradients it will average
AVERAGERS = "torch.distributed.algorithms.model_averaging.averagers"
FSDP_STATE = "torch.distributed.fsdp._fully_shard._fsdp_state"
FSDP_BEFORE_FORWARD = "_root_pre_forward"  # of FSDPState, and in FSDP: (self, module, args, kwargs)
# The modules of torch's communication hooks that give every rank the same gradients.
_AVERAGING_HOOKS = ("ddp_comm_hooks.default_hooks", "ddp_comm_hooks.powerSGD_hook")
_REAL_BACKENDS = ("", "undefined", "gloo", "nccl", "xccl", "mpi", "ucc")
# The state of the host's generator has a seed and two flags, its place in its table, and then the table.
_GENERATOR_PLACE = slice(16, 24)
_GENERATOR_HEAD = 40  # bytes, with the table's first two numbers
OPEN_ZIP_WRITER = "_open_zipfile_writer"  # in torch.serialization
# The methods of a ProcessGroup that need other ranks, besides its barriers.
COLLECTIVE_METHODS = re.compile(r"_?(all_?(reduce|gather|to_?all)|broadcast|reduce|gather|scatter|send|recv)")
# In torch.autograd.profiler; every kind of profiler begins with one of them.
PROFILER_STARTS = ("_prepare_profiler", "_enable_profiler")

_dumping = RLock()
_guard_inductor = False
_unopened: set[str] = set()  # recorders that the script has not used yet; NCCL's stands for all but gloo's
_decoder = json.JSONDecoder()


class Trace(NamedTuple):
    """One recorder's dump."""

    recorder: str
    entries: list[dict[str, Any]]  # as torch gives them, oldest first
    counters: dict[int, tuple[int, int]]  # (enqueued, completed) by the process's own number for the group
    groups: dict[str, list[int]]  # none on gloo

    @property
    def backend(self) -> str:
        """The prefix of its entries' names."""
        if self.entries:
            return str(self.entries[-1]["profiling_name"]).partition(":")[0]
        return "gloo" if self.recorder == GLOO_RECORDER else self.recorder[len("_dump_") : -len("_trace")]

    @property
    def from_start(self) -> bool:
        """Whether the ring has dropped no entry."""
        return not self.entries or self.entries[-1].get("record_id") == len(self.entries) - 1


def native() -> Any:
    """Returns torch's C++ distributed module, or None until the script has imported it."""
    return sys.modules.get("torch._C._distributed_c10d") if C10D in sys.modules else None


def _open_recorders() -> list[str]:
    """Returns the names of the dump functions that may be called."""
    dumps = (name.removesuffix("_json") for name in dir(native()) if name.startswith("_dump_"))
    names = sorted({name for name in dumps if name.endswith("_trace")})
    return [name for name in names if (name if name == GLOO_RECORDER else NCCL_RECORDER) not in _unopened]


def recorders_of(backend: str) -> set[str]:
    """Returns the recorders that give a number to a new group with this backend."""
    if backend in ("", "undefined"):
        backend = "gloo" if is_gloo(backend) else "nccl" if hasattr(native(), "ProcessGroupNCCL") else "xccl"
    found = set()
    for part in backend.split(","):
        name = part.rpartition(":")[2].lower()
        own = GLOO_RECORDER if name == "gloo" else f"_dump_{name}_trace"
        found.add(own if hasattr(native(), own) else NCCL_RECORDER)
    return found


def is_set(variables: tuple[str, ...]) -> bool:
    """Whether one of torch's switches is on. Of its names, the first that is set counts."""
    value = next((os.environ[name] for name in variables if name in os.environ), "")
    return value.lower() in _TRUE


def leave_recorders_alone() -> None:
    """Forbids reading the recorders, which fix their settings at first use. The script may yet set them."""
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
    """Returns the dump functions that this torch lacks. A build without NCCL needs only gloo's."""
    module = native()
    expected = RECORDERS if hasattr(module, "ProcessGroupNCCL") else RECORDERS[:1]
    return [name + end for name in expected for end in ("", "_json") if not hasattr(module, name + end)]


def _counts(status: dict[str, dict[str, Any]]) -> dict[int, tuple[int, int]]:
    return {
        int(number): (
            max(int(own["last_enqueued_collective"]), 0),
            max(int(own["last_completed_collective"]), 0),
        )
        for number, own in status.items()
    }


def _status(recorder: str) -> Any:
    """Returns a recorder's `pg_status`, without parsing the lists of members, which can be very long."""
    if not (dump := getattr(native(), recorder + "_json", None)):
        data = getattr(native(), recorder)(False, False, False)
        return sys.modules["pickle"].loads(data).get("pg_status", {})
    data = dump(False, False)
    text = data.decode() if isinstance(data, bytes) else data
    key = text.rfind('"pg_status"')
    return _decoder.raw_decode(text, text.index("{", key))[0] if key >= 0 else {}


def counters() -> dict[tuple[str, int], tuple[int, int]]:
    """Returns (enqueued, completed) by recorder and group. Unlike `traces`, it makes no CUDA call."""
    return {
        (recorder, number): pair
        for recorder in _open_recorders()
        for number, pair in _counts(_status(recorder)).items()
    }


def keep_inductor_lazy() -> None:
    global _guard_inductor
    _guard_inductor = True


@contextlib.contextmanager
def _without_inductor() -> Iterator[None]:
    """Keeps the recorder from importing `torch._inductor` to name frames, which takes 1 s and 70 MB."""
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


def traces() -> list[Trace]:
    """Returns the dump of each recorder that is in use."""
    found = []
    imported = "__getattr__" in vars(sys.modules.get("torch", sys))  # torch defines it near its end
    for recorder in _open_recorders() if imported else ():
        with _without_inductor() if _guard_inductor else contextlib.nullcontext():
            data = getattr(native(), recorder)(True, True, False)
        dump = sys.modules["pickle"].loads(data)  # torch's own import; made in this process a moment ago
        listed = {
            name: json.loads(own.get("ranks") or "[]") for name, own in dump.get("pg_config", {}).items()
        }
        groups = {name: ranks for name, ranks in listed.items() if ranks}
        found.append(Trace(recorder, dump.get("entries", []), _counts(dump.get("pg_status", {})), groups))
    return found


def entries_without_stacks() -> list[dict[str, Any]]:
    """Returns the entries of all recorders but gloo's, without their stack traces."""
    entries = []
    for recorder in _open_recorders():
        if recorder != GLOO_RECORDER:
            data = getattr(native(), recorder)(True, False, False)
            entries += sys.modules["pickle"].loads(data).get("entries", [])
    return entries


def in_backward() -> bool:
    """Whether the calling thread runs a part of a backward pass."""
    return bool(sys.modules["torch"]._C._current_graph_task_id() != -1)


def is_profiling() -> bool:
    """Whether a profiler runs on the calling thread, or one of torch.autograd's on any."""
    autograd = sys.modules["torch"].autograd
    return bool(autograd._profiler_enabled() or autograd.profiler._is_profiler_enabled)


def stop_recording_functions() -> None:
    """Keeps the calling thread's operators from reaching a profiler."""
    sys.modules["torch"].autograd._enable_record_function(False)


def has_autograd_thread() -> bool:
    """Whether autograd has started a thread for a device."""
    with contextlib.suppress(OSError):
        for task in listdir("/proc/self/task"):
            with contextlib.suppress(OSError), FileIO(f"/proc/self/task/{task}/comm") as name:
                if name.read().startswith(AUTOGRAD_THREAD.encode()):
                    return True
    return False


def root_of(frame: FrameType | None) -> int | None:
    """Returns the `src` or `dst` of the collective that this frame is in. The recorder leaves it out."""
    while frame and is_ours(frame.f_code.co_filename):  # the wrapper of `Work.wait`
        frame = frame.f_back
    if frame and frame.f_globals.get("__name__") == C10D and frame.f_code.co_name in ROOTED:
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


def is_deepspeed_step() -> bool:
    """Whether ZeRO has called the optimizer, which it does once for each group of parameters."""
    return "deepspeed" in sys.modules and any(
        "/deepspeed/runtime/zero/" in file for file, _, _ in walk(sys._getframe())
    )


def step_in_state(optimizer: Any) -> int | None:
    """Returns the number of steps that an optimizer such as Adam has made, over all restarts.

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


def devices_in_use(cuda: Any) -> list[int]:
    """Returns the devices on which this process has a context, without creating one.

    `current_device` would not do: it is each thread's own, and many scripts never set it.
    """
    has_context = getattr(sys.modules.get("torch._C"), "_cuda_hasPrimaryContext", None)
    return [device for device in range(cuda.device_count()) if has_context(device)] if has_context else []


def steps_in_state(optimizers: list[Any]) -> list[Any]:
    """Returns the optimizers' own counts of steps over all restarts, as numbers or as tensors."""
    inner = [getattr(optimizer, "optim", optimizer) for optimizer in optimizers]  # as in ZeRO's
    holders = [item for each in inner for item in (*each.state.values(), *each.param_groups)]
    counts = [item["step"] for item in holders if isinstance(item, dict) and "step" in item]
    return [step for step in counts if type(step) in (int, float) or is_plain_tensor(step)]


def is_plain_tensor(item: object) -> bool:
    torch = sys.modules["torch"]
    return type(item) in (torch.Tensor, torch.nn.Parameter)


def _is_dtensor(item: object) -> bool:
    return isinstance(item, getattr(sys.modules.get(DTENSOR), "DTensor", ()))


def _local_part(dtensor: Any) -> Any:
    """Returns this rank's part of a DTensor, or None while a collective is still computing it."""
    local = dtensor._local_tensor
    if type(local).__name__ == "AsyncCollectiveTensor" and local.completed:
        local = local.elem
    return local if is_plain_tensor(local) else None


def readable(item: Any) -> Any:
    """Returns a plain tensor with the whole value of `item`, or None if that would take a collective."""
    torch = sys.modules.get("torch")
    if torch is None or type(item) is torch.Tensor or type(item) is torch.nn.Parameter:
        return item if torch else None
    if _is_dtensor(item):
        return _local_part(item) if all(place.is_replicate() for place in item.placements) else None
    if isinstance(item, torch.Tensor) and type(item).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        with torch._C.DisableTorchFunctionSubclass():  # a subclass with data of its own, such as MONAI's
            return item.detach()
    return None


def partial_part(item: Any) -> Any:
    """Returns this rank's share of a DTensor whose shares have not been reduced yet, else None."""
    is_partial = _is_dtensor(item) and any(place.is_partial() for place in item.placements)
    return _local_part(item) if is_partial else None


def loss_scale(scaler: Any) -> Any:
    """Returns the tensor by which a GradScaler multiplies the loss. `get_scale` would wait for it."""
    return scaler._scale if scaler.is_enabled() else None


def ddp_peculiarity(model: Any, world_size: int) -> str:
    """Returns why the ranks' copies of a model in DistributedDataParallel may differ, or nothing."""
    if model.process_group.size() != world_size or not all(map(is_plain_tensor, model.parameters())):
        return "its model is sharded"
    if model.parameters_to_ignore:
        return "DistributedDataParallel is told to ignore a part of its model"
    if model._join_config.enable:
        return "under `join`, a rank that has run out of inputs has an older model"
    if any(
        state is not None and not isinstance(state, native().ProcessGroup) for _, state in model._comm_hooks
    ):
        return "its communication hook has a state of its own on each rank"
    return ""


def members_of(group: Any) -> list[int]:
    """Returns the global ranks of a process group."""
    return sorted(sys.modules[C10D].get_process_group_ranks(group))


def mesh_members(dtensor: Any) -> list[int]:
    """Returns the global ranks that a DTensor is spread over."""
    return sorted(dtensor.device_mesh.mesh.flatten().tolist())


def local_shard(dtensor: Any) -> Any:
    """Returns this rank's part of a DTensor, with no collective and no node in the graph."""
    return dtensor._local_tensor


def ddp_ignores(model: Any, name: str) -> bool:
    """Whether DDP has been told to leave a parameter alone. One at the top is also known as `.name`."""
    return name in model.parameters_to_ignore or f".{name}" in model.parameters_to_ignore


def ddp_lets_replicas_differ(model: Any) -> bool:
    """Whether ranks rightly differ: under `join`, or with a communication hook that is not known."""
    hooks = (getattr(hook, "__module__", None) or "" for hook, _ in model._comm_hooks)
    return bool(model._join_config.enable) or not all(name.endswith(_AVERAGING_HOOKS) for name in hooks)


def moves_data(backend: str) -> bool:
    """Whether a backend is known to carry its collectives out. Some, such as torch's `fake`, only pretend."""
    return all(part.rpartition(":")[2].lower() in _REAL_BACKENDS for part in backend.split(","))


def compiles_backward() -> bool:
    """Whether compiled autograd is on, which would trace a hook of ours."""
    compiled = sys.modules.get(f"{DYNAMO}.compiled_autograd")
    configured = getattr(sys.modules.get(f"{DYNAMO}.config"), "compiled_autograd", False)
    return bool(configured or getattr(compiled, "compiled_autograd_enabled", False))


def generator_state() -> bytes:
    """Returns the start of the state of torch's generator on the host, without drawing from it."""
    return bytes(sys.modules["torch"].get_rng_state()[:_GENERATOR_HEAD].tolist())


def draws_since(before: bytes) -> int | None:
    """Returns how many numbers the host's generator has given since `generator_state`.

    None if it has renewed its table meanwhile, which it does after every 624.
    """
    now = generator_state()
    if now[_GENERATOR_PLACE.stop :] != before[_GENERATOR_PLACE.stop :]:
        return None
    first, last = (int.from_bytes(state[_GENERATOR_PLACE], sys.byteorder) for state in (before, now))
    return last - first


def is_fsdp1_root(model: Any) -> bool:
    """Whether this FullyShardedDataParallel is the outermost. Its first forward pass decides that."""
    return model._is_root is True


def begins_fsdp_forward(state: Any) -> bool:
    """Whether this module of FSDP's is the first of a forward pass, and so is given the batch."""
    return state._state_ctx.iter_forward_root is None
