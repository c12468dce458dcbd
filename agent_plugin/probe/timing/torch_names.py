"""The private names of torch that the timing of phases uses."""

import sys
from collections.abc import Callable, Mapping
from itertools import chain, islice
from types import FrameType
from typing import Any

MODULE = "torch.nn.modules.module"
MODULE_CALL = "_call_impl"  # of `nn.Module`; its first act is to read `torch._C`
EVAL_FRAME = "torch._dynamo.eval_frame"
SET_COMPILER = "_maybe_set_eval_frame"  # in EVAL_FRAME; it switches Dynamo on and off
COMPILED_ENTRY = "compile_wrapper"  # in EVAL_FRAME; what `torch.compile` returns
LOADER_ITERATOR = "_BaseDataLoaderIter"
DDP_BROADCAST = "_distributed_broadcast_coalesced"
MOST_INPUTS = 16  # of a model's arguments, or of a batch's parts, that count towards its size


def is_model_call(frame: FrameType) -> bool:
    """Whether the module that a MODULE_CALL frame calls has parameters or parts. A transform has neither."""
    own = vars(frame.f_locals["self"])
    return bool(own.get("_parameters") or own.get("_modules"))


def input_size(frame: FrameType) -> int:
    """Returns how many elements the tensors have with which a model or compiled function is called."""
    variables, tensor = frame.f_locals, sys.modules["torch"].Tensor
    size = 0
    for argument in islice(chain(variables["args"], variables["kwargs"].values()), MOST_INPUTS):
        parts: Any = (argument,)
        if type(argument) in (list, tuple):
            parts = argument
        elif isinstance(argument, Mapping):  # such as a tokenizer's batch, which keeps its tensors in `data`
            parts = dict.values(argument) if isinstance(argument, dict) else _user_dict_values(argument)
        size += sum(part.numel() for part in islice(parts, MOST_INPUTS) if type(part) is tensor)
    return size


def _user_dict_values(mapping: object) -> Any:
    data = getattr(mapping, "__dict__", {}).get("data")
    return data.values() if type(data) is dict else ()


def in_compiled_code() -> bool:
    """Whether Dynamo would compile the next function that the calling thread enters."""
    return sys.modules["torch"]._C._dynamo.eval_frame.get_eval_frame_callback() is not None


def compilations() -> int:
    """Returns how many graphs torch.compile has made so far."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return int(counters.get("stats", {}).get("unique_graphs", 0))


def after_last_gradient(loss: object, callback: Callable[[], None]) -> Any:
    """Has the next backward pass from `loss` call back when its gradients are done, before anybody else.

    Returns a handle to remove afterwards, or None. Compiled autograd would trace the hook.
    """
    node = getattr(loss, "grad_fn", None)
    compiled = getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False)
    if node is None or compiled:
        return None
    engine = sys.modules["torch"].autograd.Variable._execution_engine
    return node.register_prehook(lambda _: engine.queue_callback(callback))
