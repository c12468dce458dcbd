"""The curves that need no change to the script: loss, learning rate, gradient norm, step time, GPU memory."""

import sys
from collections.abc import Callable
from math import isfinite
from types import ModuleType
from typing import Any

from .. import torch_compat
from ..channel import Channel
from ..steps import Steps
from ..wrapping import Finish, observe
from .device_copies import DEVICE_TYPES
from .meter import Meter

MOST_OF_A_KIND = 8  # losses, learning rates and norms of one step; some scripts have one for each parameter
GPU_MEMORY_EVERY = 1.0  # seconds, roughly; asking the allocator takes tens of microseconds


def _names(first: str) -> list[str]:
    return [first, *(f"{first}/{index}" for index in range(1, MOST_OF_A_KIND))]


LOSSES, LEARNING_RATES, NORMS, SHARD_NORMS = map(_names, ("loss", "lr", "grad_norm", "shard_grad_norm"))


class _Total:
    """A sum that waits for the optimizer's call, which tells the step that it belongs to.

    One that is no longer finite is recorded at once, since the script may raise or hang before that call.
    """

    def __init__(self, meter: Meter, name: str, expected_step: int) -> None:
        self._meter = meter
        self._name = name
        self._expected_step = expected_step
        self._sum = 0.0
        self._first: float | None = None
        self._divisor = 1.0
        self._is_settled = False  # it has been recorded, or a part of it could not be read

    def add(self, value: Any) -> None:
        if type(value) is float:
            self._take([value])
        elif not self._meter.read(value, self._take):
            self.give_up()

    def divide_by(self, scale: Any) -> None:
        if not self._meter.read(scale, self._take_divisor):
            self.give_up()

    def give_up(self) -> None:
        self._is_settled = True

    def _take_divisor(self, numbers: list[float]) -> None:
        self._divisor = numbers[0]

    def _take(self, numbers: list[float]) -> None:
        self._sum += numbers[0]
        if self._first is None:
            self._first = self._sum
        if not isfinite(self._sum):
            self._record(self._name, self._expected_step)

    def _record(self, name: str, step: int, first_only: bool = False) -> None:
        if not self._is_settled and self._first is not None and self._divisor:  # a scale can shrink to 0
            self._is_settled = True
            self._meter.record(name, (self._first if first_only else self._sum) / self._divisor, step)

    def close(self, name: str, step: int, first_only: bool = False) -> None:
        if self._meter.copies.busy:
            self._meter.copies.after_all(lambda: self._record(name, step, first_only))
        else:
            self._record(name, step, first_only)


class Curves:
    """Attaches to the meter, and takes the values that every training script has."""

    def __init__(self, meter: Meter, steps: Steps, channel: Channel) -> None:
        self._meter = meter
        self._steps = steps
        self._channel = channel
        self._loss: _Total | None = None  # of the backward passes since the last call of an optimizer
        self._norms: list[tuple[list[str], _Total]] = []  # since that call too, with the names of their kind
        self._step = 0  # that the next four are about
        self._loss_count = self._group_count = self._norm_count = 0
        self._first_rate: object = None
        self._last_step_at = 0.0
        self._last_step = 0
        self._gpu: Any = None  # the device of the latest loss, if that is a GPU
        self._memory_stride = 1  # steps

    def attach(self) -> None:
        self._meter.on_backward.append(self._backward_beginning)
        self._meter.on_optimizer.append(self._optimizer_called)
        self._meter.on_step.append(self._stepped)

    @property
    def script_step(self) -> int:
        """The step that a value of the script's is about: the last one, unless the next has a loss by now."""
        return max(self._steps.count + (self._loss is not None), self._step)

    def watch_clipping(self, clip_grad: ModuleType) -> None:
        """Wraps what `clip_grad_norm_` calls, so it does not matter how the script has imported that."""

        def clipping(
            _parameters: Any = None, _most: Any = None, total_norm: Any = None, *_: Any, **__: Any
        ) -> None:
            self._note_norm(total_norm)

        self._observe_outside_graphs(clip_grad, torch_compat.CLIP_WITH_NORM, clipping)

    def watch_fsdp_clipping(self, fsdp: ModuleType) -> None:
        def clipping(*_: object, **__: object) -> Finish:
            known = len(self._norms)

            def finish(norm: Any, error: BaseException | None) -> None:
                if not error and len(self._norms) == known:  # else it has left the work to torch's function
                    self._note_norm(norm)

            return finish

        self._observe_outside_graphs(fsdp.FullyShardedDataParallel, "clip_grad_norm_", clipping)

    def _observe_outside_graphs(self, owner: object, name: str, observer: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        observe(owner, name, observer, self._channel)
        torch_compat.trace_as(original, getattr(owner, name))

    def _backward_beginning(self, roots: tuple[Any, ...]) -> None:
        for root in () if self._meter.is_capturing else roots:
            loss = torch_compat.readable(root)
            if loss is None or loss.numel() != 1:  # such as the activations of a pipeline's stage
                continue
            if self._loss is None:
                self._loss = _Total(self._meter, LOSSES[0], self._steps.count + 1)
            if loss.is_cpu:
                self._loss.add(float(loss.item().real))
            elif loss.device.type in DEVICE_TYPES:
                self._gpu = loss.device
                self._loss.add(loss)
            else:
                self._loss.give_up()

    def _note_norm(self, norm: Any) -> None:
        if not self._meter.is_on or len(self._norms) >= MOST_OF_A_KIND:
            return
        shard = torch_compat.partial_part(norm)  # making it whole would take a collective
        names = NORMS if shard is None else SHARD_NORMS
        total = _Total(self._meter, names[len(self._norms)], self._steps.count + 1)
        total.add(norm if shard is None else shard)
        self._norms.append((names, total))

    def _close_totals(self, step: int, optimizer: object = None) -> None:
        if step != self._step:
            self._step = step
            self._loss_count = self._group_count = self._norm_count = 0
        loss, self._loss = self._loss, None
        if loss and self._loss_count < MOST_OF_A_KIND:
            if self._steps.scaler and (scale := torch_compat.loss_scale(self._steps.scaler)) is not None:
                loss.divide_by(scale)
            # L-BFGS tries several points within a step, and returns the loss at the first.
            loss.close(LOSSES[self._loss_count], step, first_only=type(optimizer).__name__ == "LBFGS")
            self._loss_count += 1
        if self._norms:
            norms, self._norms = self._norms, []
            for names, norm in norms[: MOST_OF_A_KIND - self._norm_count]:
                norm.close(names[self._norm_count], step)
                self._norm_count += 1

    def _optimizer_called(self, optimizer: Any, step: int) -> None:
        self._close_totals(step, optimizer)
        for group in optimizer.param_groups[: MOST_OF_A_KIND - self._group_count]:
            rate, index = group.get("lr"), self._group_count
            self._group_count += 1
            if not index:
                self._first_rate = rate if type(rate) is float else None
            elif type(rate) is float and rate == self._first_rate:
                continue  # most scripts have a second group only for its weight decay
            if rate is not None:
                self._meter.record(LEARNING_RATES[index], rate, step)

    def _stepped(self, step: int, now: float) -> None:
        if self._loss and self._steps.framework_step is not None:  # its optimizer is none of torch's
            self._close_totals(step)
        if self._last_step_at:
            seconds = (now - self._last_step_at) / (step - self._last_step)
            self._meter.record("step_time", seconds, step)
            if (
                self._gpu is not None
                and step // self._memory_stride != self._last_step // self._memory_stride
            ):
                self._memory_stride = 1 << int(GPU_MEMORY_EVERY / 2 / max(seconds, 1e-4)).bit_length()
                self._record_gpu_memory(step)
        self._last_step, self._last_step_at = step, now

    def _record_gpu_memory(self, step: int) -> None:
        """The device has a tensor on it, so this initialises nothing."""
        if not self._meter.is_capturing:
            statistics = getattr(sys.modules["torch"], self._gpu.type).memory_stats_as_nested_dict(self._gpu)
            if allocated := statistics.get("allocated_bytes", {}).get("all"):
                self._meter.record("gpu_memory", allocated["current"], step)
                self._meter.record("gpu_memory_peak", allocated["peak"], step)
