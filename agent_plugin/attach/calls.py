"""Finds the torch.distributed call that a stack is in. The names of torch's functions are listed here."""

import re
from collections.abc import Mapping

from agent_plugin.monitor.sources import source_line
from agent_plugin.monitor.spy import SpyFrame, Thread
from agent_plugin.probe.torch_compat import NEW_GROUP_HELPER, SPAWN_ENTRY
from elasticboard.events import Call, InitCall
from elasticboard.events.evidence import GPU_WAIT
from elasticboard.events.text import pack_ranks

C10D = "/torch/distributed/distributed_c10d.py"
SPAWN = "/torch/multiprocessing/spawn.py"
INIT, STORE, BACKWARD = "init_process_group", "_create_c10d_store", "_engine_run_backward"
FORMING = (INIT, "new_group")

_LAYERS = ("/torch/distributed/", "/torch/nn/parallel/")
_DISPATCH = ("/torch/_ops.py", "/torch/futures/")
_STORAGE = "/torch/distributed/checkpoint/"
_WAIT = re.compile(r"(?<!os)\.wait(_all|_tensor)?\(|store\.get\(")  # threading's waits have frames above them
_GPU_SYNC = re.compile(r"\.(item|cpu|tolist|numpy|synchronize)\(")


def _in_c10d(thread: Thread) -> Call | None:
    """Returns the call of torch.distributed that the thread is in, if any."""
    inside = [frame for frame in thread.frames if frame.filename.endswith(C10D)]
    if not inside or "/torch/distributed/" not in thread.frames[0].filename:
        return None
    op, helper = inside[-1].function, thread.frame(NEW_GROUP_HELPER, C10D)
    if helper and op != INIT:
        # A list that py-spy has cut short does not match.
        listed = re.fullmatch(r"\[([\d, ]*)\]", helper.text("global_ranks_in_group"))
        members = [int(rank) for rank in re.findall(r"\d+", listed[1])] if listed else []
        return Call("new_group", group=helper.text("group_name"), members=pack_ranks(members))
    peers = {"send": inside[0].number("dst"), "recv": inside[0].number("src")}
    return Call(inside[0].function, peers[inside[0].function]) if inside[0].function in peers else Call(op)


def communication(thread: Thread, on_gpu: bool) -> Call | None:
    """Returns the communication that the thread waits in, or None.

    On a GPU a waiting thread spins, and any line may be where the CPU catches up with a collective.
    """
    if call := _in_c10d(thread):
        return call
    top = thread.frames[0]
    source = source_line(top.filename, top.line)
    if thread.owns_gil or (thread.active and not on_gpu) or _STORAGE in top.filename:
        return None
    if top.function == BACKWARD:
        return Call("backward")
    callers = (frame for frame in thread.frames if not any(part in frame.filename for part in _DISPATCH))
    caller = next(callers, top)
    if any(part in caller.filename for part in _LAYERS):
        return Call(f"DDP's {caller.function}" if "/nn/parallel/" in caller.filename else caller.function)
    if _WAIT.search(source):
        return Call("wait")
    syncing = thread.active or top.function == "synchronize" or _GPU_SYNC.search(source)
    return Call(GPU_WAIT) if on_gpu and syncing else None


def init_call(thread: Thread, placement: Mapping[str, str]) -> InitCall | None:
    """Returns the arguments of the init_process_group that the thread is in, without its `where`.

    Returns None where the frames do not show them.
    """
    if not (init := thread.frame(INIT, C10D)):
        return None
    store = thread.frame(STORE, "/torch/distributed/rendezvous.py")
    rank, size = (_argument(name, store, init) for name in ("rank", "world_size"))
    if rank is None or size is None:
        return None
    launcher = f"{placement.get('MASTER_ADDR', '')}:{placement.get('MASTER_PORT', '')}"
    address = f"{store.text('hostname')}:{store.text('port')}" if store else ""
    if not store and init.text("init_method") == "env://" and placement.get("TORCHELASTIC_RUN_ID"):
        address = launcher  # init has returned, and under torchrun only the launcher hosts a store
    return InitCall(rank, size, address=address, launcher_address=launcher)


def _argument(name: str, *frames: SpyFrame | None) -> int | None:
    return next((value for frame in frames if frame and (value := frame.number(name)) is not None), None)


def spawn_index(thread: Thread) -> int | None:
    """Returns the index that mp.spawn has given to this process."""
    return _argument("i", thread.frame(SPAWN_ENTRY, SPAWN))


def spawned_count(thread: Thread) -> int | None:
    """Returns how many processes this one has started with mp.spawn."""
    return _argument("nprocs", thread.frame("start_processes", SPAWN))
