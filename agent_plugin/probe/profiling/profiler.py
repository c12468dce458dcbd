"""Starts torch.profiler at the end of one step, and stops it at the end of a later one.

A profiler belongs to the thread that has started it, so both happen on the training thread. Stopping it and
writing the trace hold the GIL, so no other thread could take that pause off the training thread either.
"""

import contextlib
import sys
from _thread import allocate_lock, get_ident
from collections.abc import Iterator
from io import FileIO
from os import getpid, sysconf
from time import monotonic, sleep
from types import ModuleType
from typing import Any

from .. import contract, messages, torch_compat
from ..channel import Channel, is_from_signal_handler
from ..gpus import initialised_cuda
from ..progress import Progress
from ..requests import ProfileOrder
from ..wrapping import observe, observed
from .main_thread import MainThreadCall
from .quiet import quietly

# The profiler keeps every event in memory, and needs several times as much to write them. Nothing tells how
# many it has, so time and the process's memory bound a recording.
LONGEST = 30.0  # seconds after which no further step is recorded
MOST_MEMORY = 64 << 20  # bytes of growth after which no further step is recorded; about 100 MB of trace
HANDOVER_PATIENCE = 30.0  # seconds for which a profiler on another thread waits for this one to end

_SCRIPT_PROFILES = "the script is running a profiler of its own"


def _resident_bytes() -> int:
    with FileIO("/proc/self/statm") as file:
        return int(file.read().split()[1]) * sysconf("SC_PAGE_SIZE")


def _return_free_memory() -> None:
    """Has glibc give back the hundreds of megabytes that writing a trace may have taken."""
    if trim := getattr(sys.modules["ctypes"].CDLL(None), "malloc_trim", None):
        trim(0)


class _Recording:
    """A profiler that is running."""

    def __init__(self, profile: Any, first_step: int) -> None:
        self.profile = profile
        self.first_step = first_step  # the process's count when it began
        self.thread = get_ident()
        self.began = monotonic()
        self.memory = _resident_bytes()
        self.cut = ""  # why it has to end before all its steps are recorded
        self.originals: dict[str, object] = {}  # of the functions that are wrapped meanwhile


class Profiler:
    """Takes one order at a time from the monitor, and tells it of each stage."""

    def __init__(self, channel: Channel, progress: Progress, folder: str) -> None:
        self._channel = channel
        self._progress = progress
        self._folder = folder
        self._order: ProfileOrder | None = None
        self._claiming = allocate_lock()  # is held from an order's start to its end, or while it is given up
        self._recording: _Recording | None = None
        self._scripts: set[int] = set()  # ids of the script's profilers that are started, if only to wait
        self._interruption: MainThreadCall | None = None
        self._switching = False  # the profiler that is being started or stopped is ours
        self.can_record = False  # the script's own profilers are being watched

    @property
    def busy(self) -> bool:
        """Whether the rank's steps are slower for being recorded."""
        return self._switching or self._recording is not None

    def watch_script(self, module: ModuleType) -> None:
        """Follows the script's own profilers: a process can have only one, and the script's comes first."""

        def starting(profile: object, *_: object) -> None:
            if not self._switching:
                self._scripts.add(id(profile))
                self._give_way()

        observe(module.profile, "start", starting, self._channel)
        observe(module.profile, "stop", lambda profile: self._scripts.discard(id(profile)), self._channel)
        self.can_record = True

    def obey(self, order: ProfileOrder) -> None:
        """Takes an order, on the probe's thread."""
        if self._order:
            self._tell(order, "failed", detail="it is being profiled already")
        elif "profiler" in contract.switched_off():
            self._tell(order, "failed", detail=f"{contract.OFF_VARIABLE} has switched the profiler off")
        else:
            self._order = order
            self._progress.steps.errands["profile"] = self._stepped

    def poll(self) -> None:
        """Gives up an order for which no step comes, and ends a recording that has overrun."""
        if not (order := self._order):
            return
        if recording := self._recording:
            last_step = max(recording.began, self._progress.steps.times.last_step)
            if monotonic() - last_step > order["longest_step"]:
                recording.cut = f"no step came for {order['longest_step']:.0f} s"
            elif _resident_bytes() - recording.memory > order["room"]:
                recording.cut = "the trace grew too large"
            if recording.cut:
                self._interrupt(recording)
        elif monotonic() > order["deadline"] and self._claiming.acquire(blocking=False):
            self._end(order, "failed", detail="it made no optimizer step in time")

    def before_exit(self) -> None:
        """Writes what has been recorded, as the script ends."""
        if self._recording and self._recording.thread == get_ident():
            self._stop("the script ended")

    def after_fork(self) -> None:
        """Keeps a child, such as a DataLoader's worker, from recording for as long as it lives."""
        if self._recording and self._recording.thread == get_ident():
            torch_compat.stop_recording_functions()
        self._progress.steps.errands.pop("profile", None)
        self._order, self._recording, self._claiming = None, None, allocate_lock()

    def _stepped(self) -> None:
        order = self._order
        if not order or self._progress.graphs.is_capturing:
            return
        if recording := self._recording:
            if recording.thread == get_ident() and not torch_compat.in_backward():
                self._count_step(order, recording)
        elif monotonic() <= order["deadline"] and self._claiming.acquire(blocking=False):
            self._start(order)

    def _count_step(self, order: ProfileOrder, recording: _Recording) -> None:
        if self._progress.steps.count - recording.first_step >= order["steps"]:
            self._stop("")
        elif recording.cut:
            self._stop(recording.cut)
        elif monotonic() - recording.began > LONGEST:
            self._stop(f"a recording lasts no longer than {LONGEST:.0f} s")
        elif _resident_bytes() - recording.memory > min(MOST_MEMORY, order["room"]):
            self._stop("the trace grew too large")

    def _obstacle(self) -> str:
        if not self.can_record:
            return "this version of torch's profiler is not supported"
        if self._scripts or torch_compat.is_profiling():
            return _SCRIPT_PROFILES
        if torch_compat.in_backward():  # autograd would put the thread's state back, without the profiler
            return "its optimizer steps inside the backward pass"
        return ""

    def _start(self, order: ProfileOrder) -> None:
        if obstacle := self._obstacle():
            self._end(order, "failed", detail=obstacle)
            return
        with self._pausing(order, "starting"):
            module = sys.modules["torch.profiler"]
            activities = module.supported_activities()
            if not initialised_cuda():  # recording would initialise it
                activities.discard(module.ProfilerActivity.CUDA)
            with quietly(self._file("stderr")):
                profile = module.profile(activities=activities)
                profile.start()
                self._recording = _Recording(profile, self._progress.steps.count)
            self._wrap_other_starts(self._recording)
            self._tell(order, "recording")

    @contextlib.contextmanager
    def _pausing(self, order: ProfileOrder, stage: messages.ProfileStage) -> Iterator[None]:
        """Tells of a stage in which the rank stands still. An error in it fails only the order."""
        self._switching = True
        self._tell(order, stage)
        try:
            yield
        except Exception as error:
            if not self._recording:  # one that has begun is stopped as usual
                self._end(order, "failed", detail=f"torch.profiler raised {error!r}")
            if is_from_signal_handler(error):
                raise
        finally:
            self._switching = False

    def _wrap_other_starts(self, recording: _Recording) -> None:
        """Learns in time of the script's `torch.autograd.profiler.profile` or `emit_nvtx`."""
        module = sys.modules["torch.autograd.profiler"]
        for name in torch_compat.PROFILER_STARTS:
            original = recording.originals[name] = getattr(module, name)
            setattr(module, name, observed(original, self._give_way, self._channel, name))

    def _give_way(self, *_: object, **__: object) -> None:
        """Ends the recording, since the script is about to start a profiler."""
        if not (recording := self._recording):
            return
        recording.cut = "the script started a profiler of its own"
        if recording.thread == get_ident():
            self._stop(recording.cut)
            return
        deadline = monotonic() + HANDOVER_PATIENCE
        while self.busy and monotonic() < deadline:
            sleep(0.01)

    def _interrupt(self, recording: _Recording) -> None:
        """Ends a recording in the middle of a step, or a long evaluation would fill the memory."""

        def stop() -> None:
            with self._channel.harmless("a profile"):
                current = self._recording
                is_safe = not (torch_compat.in_backward() or self._progress.graphs.is_capturing)
                if current and current.cut and current.thread == get_ident() and is_safe:
                    self._stop(current.cut)

        if recording.thread == self._progress.steps.main_thread:
            self._interruption = self._interruption or MainThreadCall(torch_compat.outside_graphs(stop))
            self._interruption.request()

    def _stop(self, why_early: str) -> None:
        order, recording = self._order, self._recording
        if not order or not recording or self._switching:
            return
        steps = self._progress.steps.count - recording.first_step
        with self._pausing(order, "writing"):
            self._recording = None
            vars(sys.modules["torch.autograd.profiler"]).update(recording.originals)
            with quietly(self._file("stderr")):
                recording.profile.stop()
                recording.profile.export_chrome_trace(path := self._file(f"{order['command']}.json"))
            recording.profile = None
            _return_free_memory()
            self._end(order, "written", steps, path, why_early)

    def _file(self, name: str) -> str:
        return f"{self._folder}/{getpid()}.{name}"

    def _end(
        self,
        order: ProfileOrder,
        stage: messages.ProfileStage,
        steps: int = 0,
        path: str = "",
        detail: str = "",
    ) -> None:
        self._progress.steps.errands.pop("profile", None)
        self._order = None
        self._claiming.release()
        self._tell(order, stage, steps, path, detail)

    def _tell(
        self,
        order: ProfileOrder,
        stage: messages.ProfileStage,
        steps: int = 0,
        path: str = "",
        detail: str = "",
    ) -> None:
        self._channel.send(
            messages.Profiling(
                type="profiling", command=order["command"], stage=stage, steps=steps, path=path, detail=detail
            )
        )
