"""Notices when this rank's own gradient stops being finite, before DDP's reduction spreads that to all.

It sums the gradient of one small parameter near the model's input, which a NaN reaches from nearly anywhere.
"""

import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from .. import torch_compat
from ..measuring.meter import Meter
from ..steps import Steps
from .streak import BadStreak
from .tensors import HostCopy

CANDIDATES = 4  # of the model's first parameters; the smallest is watched
LARGEST = 1 << 20  # elements
KEPT = 1_024  # sums that wait for the next fingerprint


class Sums(NamedTuple):
    """The sums of some backward passes, on their way to the host."""

    steps: list[int]
    copy: HostCopy


class LocalGradient:
    """Keeps one sum for each backward pass on the device, until a fingerprint takes them along."""

    def __init__(self, meter: Meter, steps: Steps) -> None:
        self._meter = meter
        self._steps = steps
        self._handle: Any = None
        self._watched = 0  # the parameter's id
        self._sums: deque[tuple[int, Any]] = deque(maxlen=KEPT)
        self._streak = BadStreak()

    def watch(self, parameters: Sequence[Any]) -> None:
        """Watches one of these parameters, which DDP must reduce, or none."""
        chosen = min(parameters[:CANDIDATES], key=lambda parameter: parameter.numel(), default=None)
        if chosen is None or chosen.numel() > LARGEST or torch_compat.compiles_backward():
            chosen = None
        if id(chosen) == self._watched:
            return
        if self._handle:
            self._handle.remove()
        self._handle, self._watched = None, id(chosen)
        self._sums.clear()
        if chosen is not None:  # unlike a hook on the tensor, one on its node is not seen by `torch.save`
            node = sys.modules["torch"].autograd.graph.get_gradient_edge(chosen).node
            self._handle = node.register_prehook(self._arrived)

    def _arrived(self, gradients: tuple[Any, ...]) -> None:
        gradient, torch = gradients[0], sys.modules["torch"]
        if (
            type(gradient) is torch.Tensor
            and gradient.layout is torch.strided
            and not self._meter.is_capturing
        ):
            with suppress(RuntimeError):  # such as a full GPU, which the script is about to notice itself
                plain = gradient.detach() if gradient.requires_grad else gradient
                self._sums.append((self._steps.count + 1, plain.sum(dtype=torch.float32)))

    def collect(self) -> Sums | None:
        """Begins to copy the sums since the last call."""
        if not (pairs := [self._sums.popleft() for _ in range(len(self._sums))]):
            return None
        steps, sums = zip(*pairs, strict=True)
        return Sums(list(steps), HostCopy(self._meter, [sys.modules["torch"].stack(sums)]))

    def not_finite_since(self, sums: Sums | None) -> int:
        """Returns the step from which each step has had a gradient that is not finite, or 0."""
        for step, total in zip(sums.steps, sums.copy.values, strict=False) if sums else ():
            self._streak.add(step, total)
        return self._streak.since if self._handle else 0
