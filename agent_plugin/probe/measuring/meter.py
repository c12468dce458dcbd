"""Records named numbers at the rank's steps, and tells those who measure when to do so.

To add a measurement, give `patches.py` a `Patch` with `measures=True`, which `--no-metrics` leaves out, and
attach to `probe.meter` there:

    meter.on_step.append(lambda step, now: meter.record("queue_length", len(queue), step))

The value then reaches the node's detectors (`monitor/measuring/detectors.py`), the rules
(`state/measurements.py`), `job.metrics()` and the charts. A listener that raises costs one observation.
"""

from collections.abc import Callable
from time import monotonic, sleep
from typing import Any

from .. import torch_compat
from ..channel import Channel, is_from_signal_handler
from ..progress import Progress
from ..wrapping import Finish
from .device_copies import DeviceCopies, Receiver
from .shared_values import Kind, SharedValues

LAST_VALUES_WITHIN = 0.5  # seconds; a GPU that hangs must not hold the exit up


class Meter:
    """Steps here are the process's own count, as in `Steps.count`. Readers turn them into the job's."""

    def __init__(self, channel: Channel, progress: Progress) -> None:
        self._channel = channel
        self._steps = progress.steps
        self._graphs = progress.graphs
        self._backward_passes = progress.backward_passes
        self._values: SharedValues | None = None
        self.copies = DeviceCopies()
        # Each is called once a step has been counted, with its number and the monotonic time.
        self.on_step: list[Callable[[int, float], object]] = []
        # Each is called after an optimizer's `step`, also one that GradScaler has skipped, with the optimizer
        # and the number of the step that the call is part of. That comes before `on_step` under Transformers
        # and Lightning, and after it otherwise.
        self.on_optimizer: list[Callable[[Any, int], object]] = []
        # Each is called as a `backward()` begins, with the tensors that it begins at, which it must not keep.
        # It may return a function that is called with the pass's result and exception when that ends.
        self.on_backward: list[Callable[[tuple[Any, ...]], Finish | None]] = []
        # Each is called on the probe's own thread, about four times a second.
        self.on_tick: list[Callable[[], object]] = []

    @property
    def is_on(self) -> bool:
        """Whether this process is a rank whose values reach the monitor."""
        return self._values is not None

    @property
    def step_under_way(self) -> int:
        return self._steps.count + 1

    @property
    def is_capturing(self) -> bool:
        """Whether a CUDA graph is being captured, during which nothing may be launched on a GPU."""
        return self._graphs.capturing.latest

    def record(
        self, name: str, value: Any, step: int | None = None, kind: Kind = "curve", time: float = 0.0
    ) -> None:
        """Records a number or a tensor of one element, by default at the present step and monotonic time.

        A curve is thinned for the log, and should have at most one value a step. Where its name begins with
        `phase/`, thinning takes means; otherwise it keeps single values and spikes.
        """
        if (values := self._values) is None:
            return
        at, now = self._steps.count + 1 if step is None else step, time or monotonic()
        if isinstance(value, (float, int)):
            values.write(name, kind, at, now, value)
        else:
            self.read(value, lambda numbers: values.write(name, kind, at, now, numbers[0]))

    def read(self, tensor: Any, receiver: Receiver) -> bool:
        """Gives the elements of a small tensor to `receiver`, and returns False if they cannot be had.

        For a tensor on the CPU that happens at once. One on a GPU is copied asynchronously, and `receiver`
        is called later, on any thread. A DTensor counts only if it is replicated.
        """
        tensor = torch_compat.readable(tensor)
        if tensor is None:
            return False
        if tensor.is_cpu:
            receiver([tensor.item()] if tensor.numel() == 1 else tensor.detach().reshape(-1).tolist())
            return True
        return not self.is_capturing and self.copies.begin(tensor, receiver)

    def connect(self) -> int:
        """Begins to record, and returns a descriptor for the monitor, which the caller closes."""
        self._values = SharedValues()
        self._steps.on_step = self._stepped
        self._steps.on_update = self._updated
        self._backward_passes.on_backward = self._backward_beginning
        return self._values.descriptor

    def after_fork(self) -> None:
        self._values, self.copies = None, DeviceCopies()
        self._steps.on_step = self._steps.on_update = self._backward_passes.on_backward = None

    def poll(self) -> None:
        """Takes in what has arrived from the GPU. The probe calls it with each tick."""
        with self._channel.harmless("a value on the GPU"):
            self.copies.deliver()

    def wait_for_copies(self) -> None:
        """Gives the GPU a moment to deliver the last values, once the script has ended."""
        deadline = monotonic() + LAST_VALUES_WITHIN
        while self.copies.busy and monotonic() < deadline:
            sleep(LAST_VALUES_WITHIN / 50)
            self.poll()

    def tick(self) -> None:
        self.poll()
        for listener in self.on_tick:
            with self._channel.harmless("a measurement"):
                listener()

    def _failed(self, error: Exception) -> None:
        """Does what `Channel.harmless` does, which would cost each listener a microsecond."""
        if is_from_signal_handler(error):
            raise error
        self._channel.complain("a measurement", error)

    def _stepped(self, step: int, now: float) -> None:
        if self.copies.busy:  # so that a SIGKILL costs no more than the steps that the GPU has yet to do
            self.poll()
        for listener in self.on_step:
            try:
                listener(step, now)
            except Exception as error:
                self._failed(error)

    def _updated(self, optimizer: object, step: int) -> None:
        for listener in self.on_optimizer:
            try:
                listener(optimizer, step)
            except Exception as error:
                self._failed(error)

    def _backward_beginning(self, roots: tuple[Any, ...]) -> Finish | None:
        finishes = []
        for listener in self.on_backward:
            try:
                if finish := listener(roots):
                    finishes.append(finish)
            except Exception as error:
                self._failed(error)
        if len(finishes) < 2:
            return finishes[0] if finishes else None
        return lambda result, error: [finish(result, error) for finish in finishes]
