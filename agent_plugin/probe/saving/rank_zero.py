"""Lets any surviving rank call a save function that was written for rank 0, by making it look like rank 0."""

import contextlib
import os
import re
import sys
from _thread import get_ident
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

from .. import torch_compat
from ..frames import Ownership
from .swapping import swapped

CALL_DEPTH = 3  # levels of the script's own functions below the save function that are looked at
_RANK = re.compile(r"_*((global|world|ddp|dist|my)_)?rank|_*process_index", re.I)
_LOCAL_RANK = re.compile(r"_*(ddp_)?local_(rank|process_index)|gpu_id", re.I)
_IS_FIRST = re.compile(
    r"_*(is_)?(main|master|chief|leader|primary|(global_|rank_?)(0|zero))(_process|_proc|_rank)?", re.I
)
_NUMBERED = re.compile(r"(?:(?<![a-z])([a-z]+)[-_=.]?|(?<![a-z0-9]))(\d+)(?![a-z0-9])", re.I)
_RANK_WORDS = ("rank", "shard", "worker", "proc", "process", "gpu", "node", "r")
_COUNTER_WORDS = ("epoch", "ep", "step", "iter", "seed", "fold", "run", "v", "version", "trial", "exp", "of")


class NeedsPeers(RuntimeError):
    """The save function has called a collective, and it runs on one rank alone."""


def is_per_rank(path: str, rank: int, step: int) -> bool:
    """Whether a file's name, or its folder's, has the number of this rank or of rank 0 in it."""
    folder, name = path.split(os.sep)[-2:]
    for part in (folder, name):
        for word, digits in _NUMBERED.findall(part):
            if int(digits) not in (0, rank):
                continue
            plain = digits == str(int(digits)) and int(digits) != step and word.lower() not in _COUNTER_WORDS
            if word.lower() in _RANK_WORDS or (plain and (part is name or part == digits)):
                return True
    return False


def _names(code: CodeType) -> set[str]:
    """Returns the global names and the attributes that this code uses."""
    nested = (_names(item) for item in code.co_consts if isinstance(item, CodeType))
    return set(code.co_names).union(*nested)


class _Variables:
    """Changes the variables by which a function can tell that it is not on rank 0."""

    def __init__(self, rank: int, ownership: Ownership, undo: contextlib.ExitStack) -> None:
        self._rank = rank
        self._local_rank = os.environ.get("LOCAL_RANK", "")
        self._ownership = ownership
        self._undo = undo
        self._seen: set[int] = set()
        self._used: set[str] = set()
        self._objects: list[object] = []  # whose attributes the functions may read

    def _change(self, name: str, value: object, assign: Callable[[object], object]) -> None:
        is_rank = type(value) is int and value == self._rank and _RANK.fullmatch(name)
        is_local_rank = type(value) is int and str(value) == self._local_rank and _LOCAL_RANK.fullmatch(name)
        if is_rank or is_local_rank or (value is False and _IS_FIRST.fullmatch(name)):
            assign(True if value is False else 0)
            self._undo.callback(assign, value)

    def _follow(self, value: object, depth: int) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, partial):
            for part in (value.func, *value.args, *value.keywords.values()):
                self._follow(part, depth)
            self._change_bound_arguments(value)
        elif isinstance(value, MethodType):
            self._follow(value.__func__, depth)
            self._follow(value.__self__, depth)
        elif isinstance(value, FunctionType):
            if depth and self._ownership.is_user(value.__code__.co_filename):
                self._follow_function(value, depth - 1)
        elif not isinstance(value, ModuleType) or self._ownership.is_user(vars(value).get("__file__") or "<"):
            self._objects.append(value)

    def _change_each(self, values: dict[str, Any]) -> None:
        for name, value in list(values.items()):
            self._change(name, value, partial(values.__setitem__, name))

    def _change_tuple(
        self, names: Sequence[str], values: tuple[Any, ...], assign: Callable[[tuple[Any, ...]], object]
    ) -> None:
        """Changes the first of these values, which have these names."""
        named = dict(zip(names, values, strict=False))
        self._change_each(named)
        self._undo.callback(assign, values)
        assign((*named.values(), *values[len(named) :]))

    def _change_bound_arguments(self, bound: Any) -> None:
        """Changes the rank in `partial(save, model, rank)` and in `partial(save, rank=rank)`."""
        self._change_each(bound.keywords)
        if code := getattr(bound.func, "__code__", None):
            names = code.co_varnames[isinstance(bound.func, MethodType) : code.co_argcount]
            self._change_tuple(
                names,
                bound.args,
                lambda args: bound.__setstate__((bound.func, args, bound.keywords, vars(bound))),
            )

    def _follow_function(self, function: FunctionType, depth: int) -> None:
        code = function.__code__
        used = _names(code)
        self._used |= used
        self._change_each(function.__kwdefaults__ or {})
        if defaults := function.__defaults__:
            names = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
            self._change_tuple(names, defaults, partial(setattr, function, "__defaults__"))
        for name in used & function.__globals__.keys():
            value = function.__globals__[name]
            self._change(name, value, partial(function.__globals__.__setitem__, name))
            self._follow(value, depth)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it is not set yet
                value = cell.cell_contents
                self._change(name, value, partial(setattr, cell, "cell_contents"))
                self._follow(value, depth)

    def change_for(self, function: Callable[..., object]) -> None:
        self._follow(function, CALL_DEPTH)
        for _ in range(CALL_DEPTH):  # such as `self.args.rank`, or a method that the function calls
            for item in list(self._objects):
                attributes = getattr(item, "__dict__", None)
                if type(attributes) is not dict:
                    continue
                for name in self._used & attributes.keys():
                    self._change(name, attributes[name], partial(attributes.__setitem__, name))
                    self._follow(attributes[name], 1)
                for name in self._used & vars(type(item)).keys():
                    member = vars(type(item))[name]
                    self._follow(member.fget if isinstance(member, property) else member, 1)


@contextlib.contextmanager
def as_only_rank(function: Callable[..., object], rank: int, ownership: Ownership) -> Iterator[None]:
    """Makes the calling thread rank 0, for which a barrier returns at once.

    Raises NeedsPeers if the block has called any other collective, even where it caught that.
    """
    thread, refused = get_ident(), []

    def on_this_thread(replacement: Callable[[], object]) -> Callable[[Any], object]:
        def replace(original: Any) -> object:
            return lambda *args, **kwargs: (
                replacement() if get_ident() == thread else original(*args, **kwargs)
            )

        return replace

    def refuse(name: str) -> NoReturn:
        refused.append(name)
        raise NeedsPeers(name)

    done = SimpleNamespace(wait=lambda *_: True)
    distributed, group = sys.modules["torch.distributed"], torch_compat.native().ProcessGroup
    with contextlib.ExitStack() as undo:
        if rank:
            _Variables(rank, ownership, undo).change_for(function)
        for name in ("RANK", "LOCAL_RANK"):
            if name in os.environ:
                undo.callback(os.environ.__setitem__, name, os.environ[name])
                os.environ[name] = "0"
        undo.enter_context(swapped(distributed, "get_rank", on_this_thread(lambda: 0)))
        for owner in (distributed, group):  # the script may have destroyed the group, or imported the names
            for name in ("barrier", "monitored_barrier"):
                undo.enter_context(swapped(owner, name, on_this_thread(lambda: done)))
        undo.enter_context(swapped(group, "rank", on_this_thread(lambda: 0)))
        for name in filter(torch_compat.COLLECTIVE_METHODS.match, dir(group)):
            undo.enter_context(swapped(group, name, on_this_thread(partial(refuse, name))))
        try:
            yield
        finally:
            if refused:  # torch.distributed.checkpoint wraps what it catches
                raise NeedsPeers(refused[0])
