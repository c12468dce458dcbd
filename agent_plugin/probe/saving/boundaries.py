"""Follows where the training thread is within a step.

A step's boundary is the moment at which the next one begins: the first forward pass of a trainable module,
or failing that the first backward pass or optimizer call. Only then is it certain that the scheduler, the
scaler and whatever else follows the optimizer have had their turn, also at the end of an epoch. Under the
Trainer or Lightning it is the end of their own step.
"""

import contextlib
import sys
from _thread import get_ident
from _weakref import ref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

from .. import torch_compat
from ..channel import Channel
from ..steps import Steps
from ..wrapping import Finish, observe, observed

RETIRED_AFTER = 16  # steps without a call, after which an optimizer is no longer part of a step
FIRST_BOUNDARY = 2  # steps; only the first one shows which optimizers belong to a step


class _Stepped(NamedTuple):
    optimizer: Callable[[], Any]  # a weak reference
    step: int  # the latest that it took part in


class _Followed(NamedTuple):
    step: int  # the latest after which it was called
    in_a_row: int  # steps


def _generators() -> list[tuple[Callable[[], Any], Callable[[Any], object]]]:
    """Returns the getter and setter of each global random generator on the host that is in use."""
    names = (
        ("torch", "get_rng_state", "set_rng_state"),
        ("random", "getstate", "setstate"),
        ("numpy.random", "get_state", "set_state"),
    )
    modules = ((sys.modules.get(module), get, put) for module, get, put in names)
    return [
        (getattr(module, get), getattr(module, put)) for module, get, put in modules if hasattr(module, put)
    ]


class Boundaries:
    """Calls `at_boundary` between two steps, and `before_change` where training can be stopped short.

    Both run on the training thread. Forward passes are seen only while `wanted` says so, since that slows
    every module's call.
    """

    def __init__(
        self,
        channel: Channel,
        steps: Steps,
        wanted: Callable[[], bool],
        at_boundary: Callable[[], None],
        before_change: Callable[[], None],
    ) -> None:
        self._channel = channel
        self._steps = steps
        self._wanted = wanted
        self._at_boundary = at_boundary
        self._before_change = before_change
        self._registered_at = steps.count
        self._stepped: dict[int, _Stepped] = {}  # by the optimizer's id
        self._awaited: set[int] = set()  # those that have yet to be called in this step
        self._count = steps.count
        self._followers: dict[int, _Followed] = {}  # schedulers, scalers and averaged models, by id
        self._in_follower = False
        self._random: list[tuple[Callable[[Any], object], Any]] = []
        self._unwatch_modules: Callable[[], None] | None = None
        self.began = False  # whether the next step has begun
        self.in_optimizer = 0  # calls that have not returned; one that has raised stays counted
        self.in_backward = False
        self.ran_ahead = False  # a scheduler or the like has been called in the unfinished step
        self.backward_failed = False  # the latest backward pass has raised
        self.uses_scaler = False
        self.on_step: Callable[[], None] | None = None  # is told of each step's first optimizer call

    @property
    def optimizers(self) -> list[Any]:
        found = (item.optimizer() for item in list(self._stepped.values()))
        return [optimizer for optimizer in found if optimizer is not None]

    @property
    def is_early(self) -> bool:
        return self._steps.count < self._registered_at + FIRST_BOUNDARY

    @property
    def is_complete(self) -> bool:
        """Whether all optimizers have made the latest step."""
        return not self._awaited and not self.is_early

    @property
    def followers_are_done(self) -> bool:
        """Whether the schedulers, scalers and averaged models have all been called since the latest step."""
        scheduled = any("initial_lr" in group for item in self.optimizers for group in item.param_groups)
        called = list(self._followers.values())
        return all(item.step == self._steps.count for item in called) and (bool(called) or not scheduled)

    def parts(self) -> dict[str, Callable[[ModuleType], None]]:
        """Returns what to patch, by the name of the module."""
        return {
            "torch.optim.optimizer": self._watch_optimizers,
            "torch.autograd": self._watch_backward,
            "torch.optim.lr_scheduler": lambda module: self._watch_followers(module, "step"),
            "torch.optim.swa_utils": lambda module: self._watch_followers(module, "update_parameters"),
            "torch.amp.grad_scaler": lambda module: self._watch_followers(module, "update"),
        }

    def _watch_optimizers(self, module: ModuleType) -> None:
        def before(*_: object) -> None:
            if not self.in_optimizer:
                with self._channel.harmless("a step's boundary"):
                    self.in_backward = False  # another thread must not take training to be held up any more
                    self._begin()
                    self._before_change()
            self.in_optimizer += 1

        def after(*_: object) -> None:
            self.in_optimizer = max(0, self.in_optimizer - 1)

        module.register_optimizer_step_pre_hook(torch_compat.outside_graphs(before))
        module.register_optimizer_step_post_hook(torch_compat.outside_graphs(after))
        self._steps.on_optimizer = self._optimizer_stepped
        self._steps.on_framework_step = self._at_boundary

    def _watch_backward(self, autograd: ModuleType) -> None:
        def finish(_: object, error: BaseException | None) -> None:
            self.in_backward, self.backward_failed = False, error is not None

        def beginning(*_: object, accumulate_grad: bool = False, **__: object) -> Finish | None:
            if not accumulate_grad or torch_compat.in_backward():
                return None
            self._begin()
            self.in_backward = True
            return finish

        observe(autograd, torch_compat.RUN_BACKWARD, beginning, self._channel)

    def _watch_followers(self, module: ModuleType, method: str) -> None:
        def finish(*_: object) -> None:
            self._in_follower = False

        def calling(follower: object, *_: object, **__: object) -> Finish | None:
            if self._in_follower or not self._stepped:  # a part of another one, or its constructor
                return None
            self._in_follower = True
            count, before = self._steps.count, self._followers.get(id(follower))
            in_a_row = before.in_a_row + count - before.step if before and count - before.step <= 1 else 1
            self._followers[id(follower)] = _Followed(count, in_a_row)
            self.ran_ahead |= self.began
            self.uses_scaler |= method == "update"
            return finish

        for kind in list(vars(module).values()):
            if isinstance(kind, type) and kind.__module__ == module.__name__ and method in vars(kind):
                original = getattr(kind, method)
                observe(kind, method, calling, self._channel)
                torch_compat.trace_as(original, getattr(kind, method))

    def _optimizer_stepped(self, optimizer: object) -> None:
        count = self._steps.count
        if count != self._count:
            self._count = count
            recent = self._stepped.items()
            self._stepped = {key: item for key, item in recent if count - item.step <= RETIRED_AFTER}
            self._awaited = set(self._stepped)
            if self.on_step:
                self.on_step()
        self._stepped[id(optimizer)] = _Stepped(ref(optimizer), count)
        self._awaited.discard(id(optimizer))
        self.began = self.ran_ahead = False
        if not self._awaited and self._steps.framework_step is None:
            self._random = [(put, get()) for get, put in _generators()]
            if self._wanted():
                self.watch_modules()

    def watch_modules(self) -> None:
        """Sees every module's call, until the next boundary at which that is not wanted any more."""
        if self._unwatch_modules:
            return
        kind = sys.modules["torch"].nn.Module
        original = kind.__call__
        self._unwatch_modules = lambda: setattr(kind, "__call__", original)
        wrapper = observed(original, self._module_called, self._channel, "a step's boundary")
        torch_compat.trace_as(original, wrapper)
        kind.__call__ = wrapper

    def _module_called(self, module: Any, /, *_: object, **__: object) -> None:
        if get_ident() != self._steps.thread:
            return
        trains = module.training and sys.modules["torch"].is_grad_enabled()
        if trains and not self.began and any(item.requires_grad for item in module.parameters()):
            self.forward_begins()
        if not self.in_optimizer:
            self._before_change()

    def forward_begins(self) -> None:
        """Counts a forward pass as the next step's start, unless a scheduler or the like is still due."""
        count = self._steps.count
        regular = min(2, count - self._registered_at - 1)
        if not any(item.step == count - 1 and item.in_a_row >= regular for item in self._followers.values()):
            self._begin()

    def _begin(self) -> None:
        """Notes that the next step begins, unless it has."""
        if self.began or not self.is_complete or self._steps.framework_step is not None:
            return
        self.began = True
        self._at_boundary()
        if self._unwatch_modules and not self._wanted():
            self._unwatch_modules()
            self._unwatch_modules = None

    @contextlib.contextmanager
    def random_state_of_the_step(self) -> Iterator[None]:
        """Sets the host's generators back to the latest step's end, before the next batch drew from them."""
        present = [(put, get()) for get, put in _generators()]
        for put, state in self._random if self._steps.framework_step is None else ():
            put(state)
        try:
            yield
        finally:
            for put, state in present:
                put(state)
