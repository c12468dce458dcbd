"""Counts this process's steps, and finds the script's own number for them."""

import contextlib
import sys
from _thread import get_ident, get_native_id
from _weakref import proxy
from collections import deque
from collections.abc import Callable
from operator import attrgetter, methodcaller
from time import monotonic
from types import ModuleType
from typing import Any

from . import setup, torch_compat
from .channel import Channel, is_from_signal_handler
from .frames import Place, walk
from .history import History
from .save_plan import save_plan
from .shared_counts import SKIPPED, STEPS, Counts
from .step_times import StepTimes
from .wrapping import Finish, observe

MOST_OPTIMIZERS = 4_096  # that are remembered; an optimizer in the backward pass has one for each parameter
EVALUATED_KEPT = 4  # of the modules that were last put into eval mode
FRAMEWORK_SILENT = 256  # optimizer steps without one of the framework's, after which its loop has ended


class Steps:
    """Counts steps: those of the optimizers, those that GradScaler skips, or a framework's own."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.count = 0
        self.counts = History(0)  # `count` over time
        self.shared = Counts()  # has copies of `count` and `skipped`
        self.skipped = self.skipped_in_a_row = 0
        self.times = StepTimes()
        self.thread = get_ident()  # the one that trains
        self.native_thread = 0  # the kernel's id for it; 0 stands for the main thread
        self.main_thread = self.thread
        self.stack: tuple[Place, ...] = ()  # at a recent step or graph replay
        self.stack_wanted = True  # each tick sets it, so that quick steps do not all pay for a stack
        self._evaluated: deque[Any] = deque(maxlen=EVALUATED_KEPT)  # weak proxies
        self._backward_thread = self.thread  # the one that has begun the latest backward pass
        self._backwards = 0
        self._backwards_at_update = 0
        self._known: set[int] = set()  # ids of the optimizers that have stepped
        self._stepped: set[int] = set()  # those of the latest step
        self._updates = 0  # calls of any optimizer's `step` that changed weights
        self._in_dummy_step = False
        self._skipping = False  # an optimizer was skipped, and that is not counted yet
        self.framework_step: int | None = None  # set while a framework's loop runs
        self._unconfirmed = 0  # optimizer steps since the framework's last
        self.on_optimizer: Callable[[object], None] | None = None  # is told of each call that is counted
        self.scaler: object = None  # the GradScaler whose `step` is under way
        self.on_step: Callable[[int, float], None] | None = None  # `Meter` sets this and the next
        self.on_update: Callable[[object, int], None] | None = None
        self.on_framework_step: Callable[[], None] | None = None  # once the framework's callbacks have run
        # What the probe's thread has the training thread do after each step, until it is removed.
        self.errands: dict[str, Callable[[], None]] = {}

    def watch_optimizers(self, optimizer: ModuleType) -> None:
        def hook(stepped: Any, *_: object) -> None:
            try:
                self._optimizer_stepped(stepped)
            except Exception as error:
                if is_from_signal_handler(error):
                    raise
                self._channel.complain("optimizer steps", error)

        optimizer.register_optimizer_step_post_hook(torch_compat.outside_graphs(hook))

    def watch_grad_scaler(self, grad_scaler: ModuleType) -> None:
        observe(grad_scaler.GradScaler, "step", self._scaler_stepping, self._channel)

    def watch_dummy_steps(self, state_dict: ModuleType) -> None:
        """Leaves out the step by which torch.distributed.checkpoint creates an optimizer's state."""

        def finish(*_: object) -> None:
            self._in_dummy_step = False

        def creating_state(*_: object, **__: object) -> Finish:
            self._in_dummy_step = True
            return finish

        observe(state_dict, torch_compat.DUMMY_STEP, creating_state, self._channel)

    def watch_evaluation(self, module: ModuleType) -> None:
        original = module.Module.eval
        observe(module.Module, "eval", self._evaluating, self._channel)
        torch_compat.trace_as(original, module.Module.eval)

    def backward_began(self, thread: int) -> None:
        self._backward_thread = thread
        self._backwards += 1

    def _continues_step(self) -> bool:
        """Whether this call of an optimizer is a further part of the step that has just been counted."""
        same_gradients = 0 < self._backwards == self._backwards_at_update
        self._backwards_at_update = self._backwards
        return same_gradients and torch_compat.is_deepspeed_step()

    def _evaluating(self, module: object = None, *_: object) -> None:
        if get_ident() == self.thread and module is not None:
            self.times.note_evaluation()
            self._evaluated.append(proxy(module))

    @property
    def in_eval_mode(self) -> bool:
        """Whether a model has been put into eval mode since the last step, and is still in it."""
        if not self.times.evaluating:
            return False
        for module in self._evaluated.copy():
            # One run of builtin calls, so that this thread never keeps the module alive.
            modes = map(methodcaller("get", "training"), map(attrgetter("__dict__"), [module]))
            with contextlib.suppress(ReferenceError):
                if not any(modes):
                    return True
        return False

    def note_stack(self) -> None:
        """Notes where the calling thread makes a step, if a tick has asked for that."""
        if self.stack_wanted:
            self.stack_wanted = False
            self.stack = tuple(walk(sys._getframe(1)))
            if get_ident() == self.thread:
                self.native_thread = get_native_id()

    def return_to_main_thread(self) -> None:
        """Takes the main thread for the one that trains, until another makes a step."""
        self.thread, self.native_thread = self.main_thread, 0

    def _optimizer_stepped(self, optimizer: Any) -> None:
        if self._in_dummy_step or torch_compat.is_inner_step(optimizer) or self._continues_step():
            return
        self._updates += 1
        self._note_optimizer(optimizer, skipped=torch_compat.fused_step_overflowed(optimizer))
        first = self._updates == 1 and self.framework_step is None
        if first and (step := torch_compat.step_in_state(optimizer)) is not None:
            self._tell_number(step + self.skipped, "optimizer")
        if self._updates == 1 and (plan := save_plan(optimizer)):
            self._channel.send(plan)
        if self._updates == 1:
            with self._channel.harmless("the versions and settings"):
                self._channel.send(setup.describe(optimizer))

    def _scaler_stepping(
        self, scaler: object, optimizer: object = None, *__: object, **___: object
    ) -> Finish:
        updates, self.scaler = self._updates, scaler

        def finish(_: object, error: BaseException | None) -> None:
            countable = isinstance(optimizer, sys.modules["torch"].optim.Optimizer)
            if not error and self._updates == updates and countable:
                self._note_optimizer(optimizer, skipped=True)
            self.scaler = None

        return finish

    def _note_optimizer(self, optimizer: object, skipped: bool) -> None:
        """Counts a step when the same optimizer is called again, since several may share one step."""
        key = id(optimizer)
        takes_over = key not in self._known and self.count > 1  # as after unfreezing a layer
        begins_step = not self._stepped or key in self._stepped or takes_over
        if len(self._known) > MOST_OPTIMIZERS:
            self._known.clear()
        self._known.add(key)
        if self.framework_step is not None and self._unconfirmed < FRAMEWORK_SILENT:
            self._unconfirmed += begins_step
            self._skipping |= skipped
        elif begins_step:
            self.framework_step = None
            self._advance(1, skipped)
        if begins_step:
            self._stepped.clear()
        self._stepped.add(key)
        if self.on_update:
            self.on_update(optimizer, self.count if self.framework_step is None else self.count + 1)
        if self.on_optimizer:
            self.on_optimizer(optimizer)

    def _advance(self, steps: int, skipped: bool) -> None:
        now = monotonic()
        self.times.add(now)
        self.count += steps
        self.skipped += steps if skipped else 0
        self.shared[STEPS], self.shared[SKIPPED] = self.count, self.skipped
        self.counts.set(self.count)
        self.skipped_in_a_row = self.skipped_in_a_row + steps if skipped else 0
        # An optimizer that steps inside the backward pass may run on autograd's thread.
        self.thread = self._backward_thread if torch_compat.in_backward() else get_ident()
        self._evaluated.clear()
        self.note_stack()
        if self.errands:
            for errand in list(self.errands.values()):
                with self._channel.harmless("what was asked for"):
                    errand()
        if self.on_step:
            self.on_step(self.count, now)

    def _tell_number(self, step: int, source: str) -> None:
        self._channel.send_event("step_numbered", {"counted": self.count, "step": step, "source": source})

    def framework_began(self, step: int, source: str) -> None:
        """Switches to a framework's own count of steps, which begins at `step`."""
        self.framework_step, self._unconfirmed = step, 0
        self._tell_number(step, source)

    def framework_stepped(self, step: int) -> Finish | None:
        """Counts the step if it is a new one. Returns what to call after the framework's callbacks."""
        if self.framework_step is None or step <= self.framework_step:
            return None
        self._advance(step - self.framework_step, self._skipping)
        self.framework_step, self._unconfirmed, self._skipping = step, 0, False
        return self._framework_step_ended

    def _framework_step_ended(self, _: object, error: BaseException | None) -> None:
        if self.on_framework_step and not error:
            self.on_framework_step()

    def framework_ended(self) -> None:
        self.framework_step = None
        self._stepped.clear()
