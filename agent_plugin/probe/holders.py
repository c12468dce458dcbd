"""Finds the script's variables that grow from step to step, once the monitor has seen the rank's memory grow.

It counts the items of the containers that the training loop can reach, and counts again a few steps later.
Only names and sizes leave the process, no reference is kept, and none of the script's code is called.
"""

import sys
from collections import deque
from collections.abc import Iterator
from itertools import islice
from time import monotonic
from types import BuiltinFunctionType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from . import messages, torch_compat
from .channel import Channel
from .frames import Ownership, absolute
from .steps import Steps

MOST_OBJECTS = 20_000  # that one look visits, which takes about 40 ms
MOST_DEPTH = 7  # enough for an attribute of a layer of a model in a wrapper
MOST_ITEMS = 200  # of a container that is looked into; a longer one is only counted
WEIGHED_ITEMS = 4  # the newest of a container's
LONGEST_SUM = 20_000  # additions that are followed back through a tensor's graph
APART_STEPS, APART_SECONDS = 2, 0.3  # between the two looks, at least
MOST_TOLD = 8  # variables

_CONTAINERS = (list, dict, deque, set, tuple)
_OPAQUE = (
    type,
    ModuleType,
    FunctionType,
    BuiltinFunctionType,
    MethodType,
    str,
    bytes,
    int,
    float,
    type(None),
)


class _Weight(NamedTuple):
    host_bytes: float = 0.0
    gpu_bytes: float = 0.0
    has_graph: bool = False


class _Count(NamedTuple):
    name: str
    files: tuple[str, ...]  # in which the line that adds to it may be
    length: int
    item: _Weight  # of one of its newest items


def _base(value: object) -> Any:
    """Returns the builtin container that a value is one of. Its methods cannot be the script's."""
    return next((base for base in _CONTAINERS if issubclass(type(value), base)), None)


def _newest(value: Any, base: Any, most: int) -> list[Any]:
    items = dict.values(value) if base is dict else value
    forwards = set.__iter__(value) if base is set else tuple.__iter__(value) if base is tuple else None
    return list(islice(forwards or (reversed(items) if base is dict else base.__reversed__(items)), most))


def _attributes(value: object) -> dict[Any, Any]:
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if type(found) is dict else {}


def _total(weights: list[_Weight], divisor: int = 1) -> _Weight:
    host, gpu = sum(item.host_bytes for item in weights), sum(item.gpu_bytes for item in weights)
    return _Weight(host / divisor, gpu / divisor, any(item.has_graph for item in weights))


def _weigh(value: Any, depth: int = 2) -> _Weight:
    if torch_compat.is_plain_tensor(value):
        size = value.numel() * value.element_size()
        return _Weight(size if value.is_cpu else 0, 0 if value.is_cpu else size, value.grad_fn is not None)
    if type(value) is getattr(sys.modules.get("numpy"), "ndarray", None):
        return _Weight(value.nbytes)
    if type(value) in (bytes, bytearray, str, int, float):
        return _Weight(sys.getsizeof(value))
    if not depth or issubclass(type(value), _OPAQUE):
        return _Weight()
    if not (base := _base(value)):
        value, base = _attributes(value), dict
    items = _newest(value, base, WEIGHED_ITEMS * 2)
    some = _total([_weigh(item, depth - 1) for item in items], max(1, len(items)))
    return _Weight(
        some.host_bytes * base.__len__(value), some.gpu_bytes * base.__len__(value), some.has_graph
    )


def _additions(tensor: Any) -> int:
    """Returns how many terms have been added to a tensor with their graphs, as by `total += loss`."""
    node, count = tensor.grad_fn, 0
    while count < LONGEST_SUM and type(node).__name__.startswith("AddBackward"):
        earlier = [term for term, _ in node.next_functions if type(term).__name__.startswith("AddBackward")]
        node, count = earlier[0] if earlier else None, count + 1
    return count


def _variables(frame: FrameType) -> list[tuple[str, Any]]:
    """Returns a frame's variables. Before Python 3.13 that copies its locals, and the copy must not stay."""
    found = list(frame.f_globals.items())
    is_function = frame.f_code.co_flags & 1  # CO_OPTIMIZED
    if is_function and not frame.f_trace and {"locals", "vars", "exec"}.isdisjoint(frame.f_code.co_names):
        own = frame.f_locals
        found[:0] = own.items()
        if type(own) is dict:
            own.clear()
    return found


class HolderSearch:
    def __init__(self, channel: Channel, ownership: Ownership, steps: Steps) -> None:
        self._channel = channel
        self._ownership = ownership
        self._steps = steps
        self._first: tuple[int, float, dict[object, _Count]] | None = None  # its step, time and counts

    def begin(self) -> None:
        """Has the training thread look after its next steps."""
        self._first = None
        self._steps.errands["holders"] = self._stepped

    def _stepped(self) -> None:
        step, first = self._steps.count, self._first
        if first and (step - first[0] < APART_STEPS or monotonic() - first[1] < APART_SECONDS):
            return
        self._steps.errands.pop("holders", None)
        self._first, counts = None, {}
        try:
            counts = dict(self._counts())
        except RuntimeError:  # another thread has changed a container meanwhile
            first = step - 1, 0.0, {}
        if not first:
            self._first, self._steps.errands["holders"] = (step, monotonic(), counts), self._stepped
            return
        holders = []
        for key, count in counts.items():
            if key in first[2] and (added := (count.length - first[2][key].length) / (step - first[0])) > 0:
                holder = messages.Holder(
                    name=count.name,
                    files=list(count.files),
                    host_bytes=int(added * count.item.host_bytes),
                    gpu_bytes=int(added * count.item.gpu_bytes),
                    keeps_graphs=count.item.has_graph,
                )
                holders.append(holder)
        holders.sort(key=lambda item: (item["keeps_graphs"], item["host_bytes"] + item["gpu_bytes"]))
        self._channel.send(messages.Holders(type="holders", holders=holders[-MOST_TOLD:]))

    def _file_of(self, value: object) -> tuple[str, ...]:
        """Returns the file of a value's class, if that is the user's."""
        file = _attributes(sys.modules.get(type(value).__module__)).get("__file__")
        return (absolute(file),) if type(file) is str and self._ownership.is_user(file) else ()

    def _counts(self) -> Iterator[tuple[object, _Count]]:
        """Yields the containers and sums that the user's frames lead to, each with a key that lasts."""
        waiting: deque[tuple[str, Any, tuple[str, ...], int]] = deque()
        frame: FrameType | None = sys._getframe().f_back
        while frame:
            if self._ownership.is_user(file := frame.f_code.co_filename):
                waiting.extend((name, value, (absolute(file),), 0) for name, value in _variables(frame))
            frame = frame.f_back
        seen: set[int] = set()
        while waiting and len(seen) < MOST_OBJECTS:
            name, value, files, depth = waiting.popleft()
            if id(value) in seen or issubclass(type(value), _OPAQUE) or name.startswith("__"):
                continue
            seen.add(id(value))
            if torch_compat.is_plain_tensor(value):
                if length := _additions(value):
                    yield (name, files), _Count(name, files, length, _Weight(has_graph=True))
                continue
            if base := _base(value):
                if not (length := base.__len__(value)):
                    continue
                items = _newest(value, base, length if length <= MOST_ITEMS else WEIGHED_ITEMS)
                newest = [_weigh(item) for item in items[:WEIGHED_ITEMS]]
                yield id(value), _Count(name, files, length, _total(newest, len(newest) or 1))
                inside = [(name, item) for item in items]
            else:
                inside = [(key, item) for key, item in list(_attributes(value).items()) if type(key) is str]
                files = tuple(dict.fromkeys((*self._file_of(value), *files)))
            if depth < MOST_DEPTH:
                waiting.extend((key, item, files, depth + 1) for key, item in inside)
