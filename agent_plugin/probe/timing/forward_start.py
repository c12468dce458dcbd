"""Notices the first call of a model, at no cost to any later one.

The usual means would not do. A hook on a module is pickled with it, and a global hook shows in tracebacks
and makes torch.compile warn. A change to the class `Module` discards Python's caches for every subclass.
So this replaces two of torch's global variables until the model is called, and puts them back before any of
the model's code runs or is compiled.
"""

import sys
from _thread import get_ident
from collections.abc import Callable
from types import FrameType

from ..channel import Channel, is_from_signal_handler
from . import torch_names

MOST_OTHER_CALLS = 64  # of transforms, or from other threads, before the search is given up for this batch


class _TorchStandIn:
    """Stands for `torch` in the file of `nn.Module`, whose `_call_impl` begins by reading `torch._C`."""

    def __init__(self, on_call: Callable[[FrameType], None]) -> None:
        self._on_call = on_call

    def __getattr__(self, name: str) -> object:
        if name == "_C" and sys._getframe(1).f_code.co_name == torch_names.MODULE_CALL:
            self._on_call(sys._getframe(1))
        return getattr(sys.modules["torch"], name)


class ForwardStart:
    """After `expect`, calls `on_start` once, with the frame in which that thread calls its model."""

    def __init__(self, channel: Channel, on_start: Callable[[FrameType], None]) -> None:
        self._channel = channel
        self._on_start = on_start
        self._stand_in = _TorchStandIn(self._module_called)
        self._thread = 0  # the one that is expected to call the model, or 0
        self._other_calls = 0
        self._set_compiler: Callable[[object], object] | None = None  # Dynamo's own function

    def expect(self) -> None:
        if self._thread:
            return
        self._thread, self._other_calls = get_ident(), 0
        if dynamo := sys.modules.get(torch_names.EVAL_FRAME):
            self._set_compiler = self._set_compiler or getattr(dynamo, torch_names.SET_COMPILER)
            setattr(dynamo, torch_names.SET_COMPILER, self._setting_compiler)
            if torch_names.in_compiled_code():
                return
        self._watch_modules(True)

    def cancel(self) -> None:
        if not self._thread:
            return
        self._thread = 0
        self._watch_modules(False)
        if self._set_compiler:
            setattr(sys.modules[torch_names.EVAL_FRAME], torch_names.SET_COMPILER, self._set_compiler)

    def _watch_modules(self, watch: bool) -> None:
        vars(sys.modules[torch_names.MODULE])["torch"] = self._stand_in if watch else sys.modules["torch"]

    def _module_called(self, frame: FrameType) -> None:
        if get_ident() == self._thread and torch_names.is_model_call(frame):
            self._start(frame)
            return
        self._other_calls += 1
        if self._other_calls > MOST_OTHER_CALLS:
            self.cancel()

    def _setting_compiler(self, compiler: object) -> object:
        """Runs whenever Dynamo is switched on or off. It must never trace the stand-in, or guard on it."""
        at_edge = sys._getframe(1).f_code.co_name == torch_names.COMPILED_ENTRY
        if compiler is None:
            if at_edge and get_ident() == self._thread:
                self._watch_modules(True)
        elif at_edge and get_ident() == self._thread:
            self._start(sys._getframe(1))
        else:
            self._watch_modules(False)
        assert self._set_compiler
        return self._set_compiler(compiler)

    def _start(self, frame: FrameType) -> None:
        self.cancel()
        try:
            self._on_start(frame)
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            self._channel.complain("the phases of a step", error)
