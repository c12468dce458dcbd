"""Marks the moments at which the training thread goes from one phase of a step to the next.

This is the part that runs on that thread, so it only notes times, and for quick steps only in some of them.
`splitting.py` makes sense of the marks, on the probe's thread.
"""

import sys
from _thread import get_ident
from collections import deque
from collections.abc import Callable
from time import monotonic
from types import FrameType, ModuleType
from typing import Any, Literal, NamedTuple

from .. import torch_compat
from ..channel import Channel, is_from_signal_handler
from ..checkpoints import Checkpoints
from ..frames import Place, walk
from ..messages import Clock
from ..progress import Progress
from ..wrapping import Finish, observe
from . import torch_names
from .collector import CollectorClock
from .forward_start import ForwardStart
from .gpu_clock import GpuClock

TIME_SHARE = 0.0004  # of the training thread's time that may go into marks
CLOSE_LOOK_FACTOR = 12  # times that share, during the few seconds of a close look
HOST_MARK_SECONDS = 20e-6  # that a mark costs with all that leads to it, on cold caches
GPU_MARK_SECONDS = 30e-6  # the same with a CUDA event; an estimate
MOST_MARKS = 2_000  # in one step; one with more is not timed
MOST_UNREAD = 256  # steps that wait for the GPU or for the probe's thread
GOLDEN_RATIO = 0.6180339887  # its multiples are spread evenly, and never fall into step with a period

# "gap": after a step, an optimizer or a backward pass. "loaded": after a DataLoader has given a batch.
Stage = Literal["gap", "data", "loaded", "forward", "backward", "waiting", "optimizer"]
# The stage that begins; the time; and the seconds so far in saves and in garbage collection.
Mark = tuple[Stage, float, float, float]


class Totals(NamedTuple):
    """A rank's counts at the end of a step."""

    step: int
    time: float
    training: float  # these two as in `StepTimes`
    saves: float


class MarkedStep:
    """The marks of one step."""

    def __init__(self, earlier: Totals, began: Totals) -> None:
        self.earlier = earlier  # at the end of the last step that was timed
        self.began = began
        self.marks: list[Mark] = []
        self.events: list[object] = []  # on a GPU, one for each mark
        self.gpu_seconds: list[float] | None = None  # since the first mark, once the events have been read
        self.backward_passes = 0
        self.input_size = 0  # elements, in all of its batches
        self.without_gradients = False  # the model was first called under `no_grad`
        self.compilations = torch_names.compilations()  # before it
        self.is_disturbed = False  # by a compilation, or by an errand of the probe's such as a profile


class PhaseTimer:
    def __init__(self, channel: Channel, progress: Progress, checkpoints: Checkpoints) -> None:
        self._channel = channel
        self._progress = progress
        self._steps = progress.steps
        self._graphs = progress.graphs
        self._checkpoints = checkpoints
        self._forward_start = ForwardStart(channel, self._forward_began)
        self.collector = CollectorClock()
        self._gpu: GpuClock | None = None
        self._knows_device = self._on_other_device = False
        self._step: MarkedStep | None = None  # while one is timed
        self._stage: Stage = "gap"
        self._in_optimizer = False  # a closure's passes are made in there, as under Lightning
        self._last_timed: Totals | None = None
        self._next_timed = 0  # the count of steps after which the next one is timed
        self._timed = 0  # steps
        self._on_gpu: deque[MarkedStep] = deque()
        self.finished: deque[MarkedStep] = deque(maxlen=MOST_UNREAD)
        self.close_look_until = 0.0  # by the monotonic clock
        self.forward_stack: tuple[Place, ...] = ()  # at a recent first call of the model
        self.forward_stack_wanted = True

    @property
    def is_timing_a_step(self) -> bool:
        return self._step is not None

    def watch_loaders(self, dataloader: ModuleType) -> None:
        observe(dataloader.DataLoader, "__iter__", self._loading, self._channel)
        observe(getattr(dataloader, torch_names.LOADER_ITERATOR), "__next__", self._loading, self._channel)

    def watch_waits(self, _c10d: ModuleType) -> None:
        observe(torch_compat.native().Work, "wait", self._waiting, self._channel)

    def watch_buffer_broadcasts(self, ddp: ModuleType) -> None:
        """Sees DDP's broadcast before a forward pass, where the ranks of a model with BatchNorm meet."""
        observe(ddp.DistributedDataParallel, torch_names.DDP_BROADCAST, self._waiting, self._channel)

    def watch_optimizers(self, optimizer: ModuleType) -> None:
        began = torch_compat.outside_graphs(lambda: self._guarded(self._optimizer_began))

        def hook(*_: object) -> None:
            if self._step:
                began()

        optimizer.register_optimizer_step_pre_hook(hook)

    def _guarded(self, note: Callable[[], None]) -> None:
        try:
            note()
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            self.stop()
            self._channel.complain("the phases of a step", error)

    def stop(self) -> None:
        """Gives up on the present step, which then counts as one of those that are not timed."""
        self._step = None
        self._forward_start.cancel()
        self.collector.stop()

    def after_fork(self) -> None:
        self.stop()
        self.finished.clear()

    def look_closely(self, seconds: float) -> None:
        self.close_look_until, self._next_timed = monotonic() + seconds, 0

    def _mark(self, stage: Stage) -> None:
        if not (step := self._step):
            return
        if len(step.marks) >= MOST_MARKS or self._graphs.is_capturing:
            self.stop()
            return
        if self._gpu:
            step.events.append(self._gpu.record())
        self._stage = stage
        step.marks.append((stage, monotonic(), self._steps.times.saves, self.collector.total[0]))

    def _is_timing(self) -> bool:
        """Whether the calling thread's step is timed. What it does inside a save belongs to the save."""
        return bool(self._step) and get_ident() == self._steps.thread and not self._checkpoints.blocked_since

    def _await_forward(self, stage: Stage) -> None:
        self._mark(stage)
        if self._step:
            self._forward_start.expect()

    def step_ended(self, _step: int, _now: float) -> None:
        if self._step or self._on_gpu or self._steps.count >= self._next_timed:
            self._guarded(self._turn_over)

    def _turn_over(self) -> None:
        """Closes the step that has ended, and opens the next one if it is to be timed."""
        steps, times = self._steps, self._steps.times
        now = Totals(steps.count, times.last_step, times.training, times.saves)
        if self._graphs.is_capturing or torch_compat.in_backward():
            self.stop()
            return
        self._mark("gap")
        if self._step and not times.had_evaluation:
            self._close(self._step, now)
        self._read_gpu()
        if steps.count < self._next_timed or len(self._on_gpu) >= MOST_UNREAD:
            self.stop()
            return
        self._last_timed = self._last_timed or now
        self._step, self._in_optimizer = MarkedStep(self._last_timed, now), False
        self.collector.start()
        self._await_forward("gap")

    def _close(self, step: MarkedStep, now: Totals) -> None:
        step.is_disturbed |= torch_names.compilations() > step.compilations or bool(self._steps.errands)
        (self._on_gpu if self._gpu else self.finished).append(step)
        self._last_timed = now
        self._timed += 1
        cost = len(step.marks) * (GPU_MARK_SECONDS if self._gpu else HOST_MARK_SECONDS)
        share = TIME_SHARE * (CLOSE_LOOK_FACTOR if now.time < self.close_look_until else 1)
        step_seconds = (now.time - step.earlier.time) / max(1, now.step - step.earlier.step)
        to_skip = max(0.0, cost / (share * max(step_seconds, cost)) - 1)
        # The gaps vary around that mean, so that work which is done every n-th step is timed in its turn.
        self._next_timed = now.step + round(to_skip * 2 * (self._timed * GOLDEN_RATIO % 1))

    def _read_gpu(self) -> None:
        while self._gpu and self._on_gpu and (seconds := self._gpu.read(self._on_gpu[0].events)):
            step = self._on_gpu.popleft()
            step.gpu_seconds, step.events = seconds, []
            self.finished.append(step)

    def _loading(self, *_: object) -> Finish | None:
        if not self._is_timing() or self._stage in ("data", "backward"):
            return None
        if self._stage == "forward":  # a second loader, or the next batch before the backward pass
            return self._interrupt("data")
        self._forward_start.cancel()  # a transform may be a module too
        self._mark("data")
        return lambda _, error: self._await_forward("gap" if error else "loaded")

    def _waiting(self, *_: object, **__: object) -> Finish | None:
        if not self._is_timing() or self._stage == "waiting":
            return None
        if self._gpu and not self._gpu.is_on_own_stream():
            return None
        return self._interrupt("waiting")

    def _interrupt(self, stage: Stage) -> Finish:
        interrupted = self._stage
        self._mark(stage)
        return lambda *_: self._mark(interrupted)

    def _forward_began(self, frame: FrameType) -> None:
        if not (step := self._step):
            return
        self._mark("forward")
        step.input_size += torch_names.input_size(frame)
        step.without_gradients |= not sys.modules["torch"].is_grad_enabled()
        if self.forward_stack_wanted:
            self.forward_stack_wanted = False
            self.forward_stack = tuple(walk(frame))

    def backward_began(self, outputs: tuple[Any, ...]) -> Finish | None:
        """Takes the tensors from which a call of `backward` starts, and returns what to call at its end."""
        if not self._knows_device:
            self._choose_clock(outputs[0])
        if not (step := self._step) or not self._is_timing():
            return None
        self._forward_start.cancel()
        step.backward_passes += 1
        self._mark("backward")
        # DDP waits for the other ranks in a callback that follows the last gradient. Ours comes just before.
        hook = None
        if self._progress.groups:
            hook = torch_names.after_last_gradient(outputs[0], lambda: self._guarded(self._gradients_done))

        def finish(*_: object) -> None:
            if hook:
                hook.remove()
            self._await_forward("optimizer" if self._in_optimizer else "gap")

        return finish

    @property
    def clock(self) -> Clock:
        if self._gpu:
            return "gpu"
        return "launch" if self._progress.asynchronous or self._on_other_device else "host"

    def _choose_clock(self, loss: object) -> None:
        if self._graphs.is_capturing:
            return
        self._knows_device = True
        self._on_other_device = not getattr(loss, "is_cpu", True)
        if getattr(loss, "is_cuda", False):
            self.stop()  # its marks so far have no events
            self._gpu = GpuClock(getattr(loss, "device", None))

    def _gradients_done(self) -> None:
        self._mark("waiting")

    def _optimizer_began(self) -> None:
        if self._is_timing() and self._stage != "backward" and not self._in_optimizer:
            self._in_optimizer = True
            self._mark("optimizer")

    def optimizer_ended(self, _optimizer: object, _step: int) -> None:
        """Takes the end of an optimizer's call that was not the end of the step."""
        if self._step and self._in_optimizer:
            self._in_optimizer = False
            self._guarded(lambda: self._await_forward("gap"))
