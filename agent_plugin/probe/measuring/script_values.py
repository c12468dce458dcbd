"""Records the values that the script gives to `eb.log`."""

import re
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from .. import torch_compat
from ..channel import Channel
from .curves import Curves
from .meter import Meter

MOST_NAMES = 100  # a script that puts the step into a name would otherwise fill the log
IN_SCRIPT = "elasticboard.in_script"
# The names that the probe measures by itself. The script's own values of these get a prefix.
OURS = re.compile(r"(loss|lr|(shard_)?grad_norm)(/\d+)?|step_time|memory|gpu_memory(_peak)?|phase/.*")
PREFIX = "script/"


class ScriptValues:
    """Takes values that `elasticboard.in_script` has checked."""

    def __init__(self, meter: Meter, curves: Curves, channel: Channel) -> None:
        self._meter = meter
        self._curves = curves
        self._channel = channel
        self._names: dict[str, str] = {}  # the script's, and the log's
        self._left: dict[str, tuple[int | None, Any]] = {}  # by compiled code: steps and values
        self._left_prefix = ""

    def attach(self, in_script: ModuleType) -> None:
        """Begins to look for the values of compiled code, once the script has imported elasticboard."""
        self._left, self._left_prefix = vars(in_script.left_by_compiled_code), in_script.LEFT_PREFIX
        self._meter.on_backward.append(self._backward_beginning)
        self._meter.on_step.append(self._stepped)

    def _stepped(self, step: int, _: float) -> None:
        if self._left:
            self.take_compiled(step)

    def _backward_beginning(self, _: object) -> None:
        if self._left:
            self.take_compiled(self._meter.step_under_way)

    def log(self, values: Mapping[str, Any], step: int | None) -> None:
        if self._meter.is_on:
            with self._channel.harmless("a value of eb.log"):
                for name, value in values.items():
                    self._record(name, value, step, self._curves.script_step)

    def take_compiled(self, counted: int) -> None:
        """Records what compiled code has left, which cannot call the probe without breaking its graph."""
        while self._left:
            name, (step, value) = self._left.popitem()
            self._record(name.removeprefix(self._left_prefix), value, step, counted)

    def _record(self, name: str, value: Any, own_step: int | None, counted: int) -> None:
        if name not in self._names:
            if len(self._names) >= MOST_NAMES:
                self._channel.warn(
                    "further names of eb.log", f"it keeps {MOST_NAMES}, and {name!r} is one more"
                )
                return
            self._names[name] = PREFIX + name if OURS.fullmatch(name) else name
        if not isinstance(value, (float, int)) and torch_compat.readable(value) is None:
            self._channel.warn(f"{name!r} of eb.log", "its value is sharded or not computed yet")
        elif own_step is None:
            self._meter.record(self._names[name], value, counted, "script")
        else:
            self._meter.record(self._names[name], value, own_step, "script_step")
