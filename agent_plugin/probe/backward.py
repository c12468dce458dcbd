"""Counts backward passes and notes where they begin.

On an accelerator, autograd runs them on a thread of its own, whose stack has none of the script's lines.
"""

import sys
from _thread import get_ident
from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import torch_compat
from .channel import Channel
from .frames import Place, walk
from .history import History
from .shared_counts import BACKWARDS
from .steps import Steps
from .wrapping import Finish, observe


class BackwardPasses:
    """The calls of `backward` and `autograd.grad` that are not inside another one."""

    def __init__(self, channel: Channel, steps: Steps) -> None:
        self._channel = channel
        self._steps = steps
        self.count: int | None = None  # of `backward` alone; None while it is not wrapped
        self.latest: tuple[Place, ...] = ()  # the stack of the latest `backward`
        self.stacks: History[tuple[Place, ...]] = History(())
        self.on_backward: Callable[[tuple[Any, ...]], Finish | None] | None = None  # the `Meter`'s

    def watch(self, autograd: ModuleType) -> None:
        """Wraps the call into the autograd engine.

        `backward` itself cannot be wrapped, since TorchScript and torch.compile recognise it by its identity.
        """
        observe(autograd.graph, torch_compat.RUN_BACKWARD, self._beginning, self._channel)
        setattr(autograd, torch_compat.RUN_BACKWARD, getattr(autograd.graph, torch_compat.RUN_BACKWARD))
        self.count = 0

    def _beginning(
        self, roots: Any = (), *_: object, accumulate_grad: bool = False, **__: object
    ) -> Finish | None:
        if torch_compat.in_backward():  # as with reentrant activation checkpointing
            return None
        stack = tuple(walk(sys._getframe(2)))  # without this function and the wrapper
        self.stacks.set(stack)
        if accumulate_grad:
            self.latest = self.stacks.latest
            self.count = self._steps.shared[BACKWARDS] = (self.count or 0) + 1
            self._steps.backward_began(get_ident())
            if self.on_backward:
                return self.on_backward(roots)
        return None
