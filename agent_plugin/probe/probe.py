"""Puts the probe's parts together and runs its thread."""

import atexit
import contextlib
import functools
import os
import sys
from _thread import get_ident
from collections.abc import Callable
from os import fstat, getpid, readlink
from stat import S_ISREG
from time import monotonic, sleep
from types import ModuleType
from typing import Any

from . import contract, frameworks, gpu_times, launchers, messages, snapshot, torch_compat
from .channel import Channel, Message
from .checkpoints import Checkpoints
from .crashes import CrashReport
from .endings import Endings
from .fingerprints.fingerprinter import Fingerprinter
from .frames import Ownership, absolute, is_ours
from .gpus import GpuFinder
from .holders import HolderSearch
from .imports import AfterImport
from .measuring.curves import Curves
from .measuring.meter import Meter
from .measuring.script_values import ScriptValues
from .output import Output
from .patches import PATCHES, Apply
from .profiling.profiler import Profiler
from .progress import UNRECORDED_STEPS, Progress, master_address
from .requests import Request, Variables
from .saving.saver import Saver
from .shared_counts import Counts, shared_counts
from .signals import StackRequests
from .thread import HiddenThread, filter_fork_warning
from .ticks import TICK, take_tick, until_next_tick
from .timing.reporting import PhaseReporter
from .timing.timer import PhaseTimer
from .wrapping import observe

MEND_EVERY = 1.0  # seconds between checks that the probe's files are still there
_AUDITED = frozenset(
    (
        "open",
        "os.rename",
        "os.remove",
        "os.mkdir",
        "os.symlink",
        "shutil.rmtree",
        "shutil.copyfile",
        "os.kill",
        "os.killpg",
        "sys.excepthook",
    )
)


def _output_file(descriptor: int) -> tuple[str, int] | None:
    """Returns the path and the size of stdout or stderr, if that is a regular file."""
    with contextlib.suppress(OSError):
        if S_ISREG((status := fstat(descriptor)).st_mode):
            return readlink(f"/proc/self/fd/{descriptor}"), status.st_size
    return None


class Probe:
    """Observes one process. Every Python below a worker has one, but only a rank's is started."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._watched = os.environ.get(contract.WATCH_VARIABLE) == folder
        self._ownership = Ownership(os.path.dirname(os.__file__), "")
        self.channel: Channel = Channel()
        self.after_import: AfterImport = AfterImport(self.channel)
        self.progress: Progress = Progress(self.channel, self._ownership, self._joining)
        self.checkpoints: Checkpoints = Checkpoints(self.channel, self._ownership, self.progress)
        self.endings: Endings = Endings(self.channel, self._ownership, self.progress, self._send_snapshot)
        self.meter: Meter = Meter(self.channel, self.progress)
        self.curves: Curves = Curves(self.meter, self.progress.steps, self.channel)
        self.script_values: ScriptValues = ScriptValues(self.meter, self.curves, self.channel)
        self.fingerprinter: Fingerprinter = Fingerprinter(
            self.channel, self._ownership, self.progress, self.meter
        )
        self.timer: PhaseTimer = PhaseTimer(self.channel, self.progress, self.checkpoints)
        self.phases: PhaseReporter = PhaseReporter(
            self.channel, self._ownership, self.progress.steps, self.meter, self.timer
        )
        self.stack_requests: StackRequests = StackRequests()
        self.crash_report: CrashReport = CrashReport(self.channel)
        self.profiler: Profiler = Profiler(self.channel, self.progress, folder)
        self.output: Output = Output(folder)
        off = contract.switched_off()
        self._measures = contract.METRICS not in off
        self._patches = [
            patch for patch in PATCHES if patch.name not in off and (self._measures or not patch.measures)
        ]
        self.thread: HiddenThread | None = None
        self._saver: Saver | None = None
        self._has_thread = self._was_rank = self._script_told = self._recorder_checked = False
        self._launched_world = ""
        self._spawn_index: int | None = None

    def install(self) -> None:
        torch_compat.leave_recorders_alone()
        self._patch("start")
        for patch in self._patches:
            for name in patch.parts.keys() - {"start", "rank", "init"}:
                self._when_imported(name, functools.partial(self._apply, patch.name, patch.parts[name]))
        atexit.register(self._at_exit)  # registered first, so it runs last
        os.register_at_fork(after_in_child=self._after_fork)
        worker = os.environ.get(contract.WORKER_VARIABLE)
        unclaimed = (
            launchers.may_be_rank() if self._watched else os.environ.get(contract.CLAIMED_VARIABLE) != worker
        )
        if unclaimed or os.environ.get(contract.RANK_PID_VARIABLE) == str(getpid()):
            self.claim()
        elif worker:
            self._open_files(worker, rank=False)

    def _when_imported(self, name: str, apply: Callable[[ModuleType], None]) -> None:
        if name in sys.modules:
            apply(sys.modules[name])
        else:
            self.after_import.add(name, apply)

    def _patch(self, moment: str) -> None:
        for patch in self._patches:
            if moment in patch.parts:
                self._apply(patch.name, patch.parts[moment], sys)

    def _apply(self, name: str, apply: Apply, module: ModuleType) -> None:
        with self.channel.harmless(name):
            apply(self, module)

    def claim(self) -> None:
        """Offers this process as the rank: it is the worker itself, or a child that joins a group."""
        worker = f"pid-{getpid()}" if self._watched else os.environ.get(contract.WORKER_VARIABLE)
        if self.channel.open or not worker or not self._connect(worker):
            return
        os.environ[contract.CLAIMED_VARIABLE] = worker
        os.environ[contract.RANK_PID_VARIABLE] = str(getpid())
        if self._watched:
            os.environ[contract.WORKER_VARIABLE] = worker
            os.environ[contract.CLAIMED_VARIABLE] = launchers.identity()
            launchers.create_exit_files(self._folder)
        self.progress.launcher_address = master_address()
        self._launched_world = os.environ.get("WORLD_SIZE", "")
        self._open_files(worker, rank=True)
        # A scheduler's task with neither variable may well be a launcher, so it waits until it joins a group.
        if not self._watched or self._spawn_index is not None or {"RANK", "LOCAL_RANK"} & os.environ.keys():
            self._keep_output()
        if not self._was_rank:  # a forked child has inherited these patches, but no thread
            self._was_rank = True
            self._patch("rank")
        elif self._has_thread:
            self.start_thread()

    def _keep_output(self) -> None:
        if self.channel.open:
            with self.channel.harmless("the output"):
                self.output.divert()

    def watch_run_path(self, torchrun: ModuleType) -> None:
        """Under --run-path a worker is a process of `multiprocessing`, whose streams the agent cannot set."""
        if not self._watched:
            observe(torchrun, "run_script_path", lambda *_: self.output.divert(), self.channel)

    def _connect(self, worker: str) -> bool:
        hello: messages.Hello = {
            "type": "hello",
            "worker": worker,
            "pid": getpid(),
            "stdlib": self._ownership.stdlib,
            "placement": launchers.placement() if self._watched else {},
            "spawn_index": self._spawn_index,
            "stderr_file": _output_file(2),
            "stdout_file": _output_file(1),
        }
        descriptors = []
        with contextlib.suppress(OSError, AttributeError):  # the ticks have the count too, a little later
            self.progress.steps.shared, descriptor = shared_counts()
            descriptors.append(descriptor)
            if self._measures:
                descriptors.append(self.meter.connect())
        try:
            return self.channel.connect(f"{self._folder}/{contract.SOCKET}", hello, descriptors)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _open_files(self, worker: str, rank: bool) -> None:
        with contextlib.suppress(OSError):  # the monitor has gone, or this process runs as another user
            self.stack_requests.answer(contract.stack_file(self._folder, worker))
            if rank:
                self.crash_report.arm(contract.crash_file(self._folder, getpid()))

    def start_thread(self) -> None:
        self._has_thread = True
        self.thread = HiddenThread(self._run)

    def mute_fork_warning(self) -> None:
        def before_fork() -> None:
            with self.channel.harmless("a fork"):
                filter_fork_warning(self.thread is not None and self.channel.open)

        if sys.version_info >= (3, 12):
            os.register_at_fork(before=before_fork)

    def hold_gloo_aborts(self) -> None:
        self.progress.on_group = self.crash_report.creating_group

    def allow_saves(self) -> None:
        if not self._watched:
            self._saver = Saver(self.channel, self._ownership, self.progress, self.checkpoints, self._folder)
            self.endings.before_failing = self._saver.before_exit

    def on_save(self, save: Any, step: int | None, is_trainer: bool) -> None:
        """Takes what the script has given to `elasticboard.on_save`."""

        def patch(name: str, apply: Callable[[ModuleType], None]) -> None:
            self._when_imported(
                name, functools.partial(self._apply, "on_save", lambda _, module: apply(module))
            )

        if self._saver:
            function = functools.partial(frameworks.save_trainer, save) if is_trainer else save
            self._saver.register(function, step, patch)

    def watch_launcher(self) -> None:
        if self._watched:
            launchers.record_exits(self._folder, self.channel)

    def watch_spawn(self, spawn: ModuleType) -> None:
        def spawned(_function: object, index: int, *_: object) -> None:
            self._spawn_index = index
            self.claim()

        if self._watched:
            observe(spawn, torch_compat.SPAWN_ENTRY, spawned, self.channel)

    def _joining(self, init: messages.InitCall, method: str) -> None:
        """Tells the monitor that the script calls init_process_group."""
        self._patch("init")
        # A child in a world of its own, such as an evaluation, is not what the launcher has numbered.
        if init["world_size"] != 1 or os.environ.get("WORLD_SIZE", "1") == "1":
            self.claim()
            self._keep_output()
        init["launcher_address"] = self.progress.launcher_address
        if self._watched and self.channel.open:
            os.environ[contract.CLAIMED_VARIABLE] = launchers.identity()  # the script may have set RANK
        self.channel.send(
            messages.Joining(
                type="joining",
                rank=init["rank"],
                world_size=init["world_size"],
                address=init["address"] or method,
                placement=launchers.placement(),
            )
        )

    def _after_fork(self) -> None:
        self._spawn_index, self._script_told, self.thread = None, False, None
        self.progress.steps.main_thread = get_ident()
        self.progress.steps.return_to_main_thread()
        self.progress.thread_failures.forget()
        self.progress.steps.shared = Counts()
        with self.channel.harmless("a forked process"):
            self.channel.forget()
            self.endings.reset()
            self.profiler.after_fork()
            self.meter.after_fork()
            self.phases.after_fork()
            if self._saver:
                self._saver.after_fork()
            self.crash_report.disarm()

    def _run(self) -> None:
        told_world, rest, mended = False, 0.0, monotonic()
        gpus = GpuFinder()
        self._tell_gpus(gpus)
        while self.channel.open:
            with self.channel.harmless("this rank's progress"):
                for request in self.phases.wait_for_requests(rest + until_next_tick(monotonic() + rest)):
                    self._answer(request)
                if self.channel.open:
                    rest = TICK if self._send_tick()["importing"] else 0.0  # such a stack is deep
                    self.checkpoints.poll()
                    self.profiler.poll()
                    self.meter.tick()
                    if self._saver:
                        self._saver.poll()
                if monotonic() - mended > MEND_EVERY:
                    mended = monotonic()
                    self.stack_requests.mend()
                    self.crash_report.mend()
                    self._check_recorder()
                    self._tell_gpus(gpus)
                init = self.progress.init
                if init and init["done"] and not told_world:
                    told_world = True
                    if self._launched_world not in ("", str(init["world_size"])):
                        self._send_snapshot("request")
                continue
            sleep(TICK)
        with self.channel.harmless("the exit"):
            self.phases.end_close_look()
            self.crash_report.disarm()  # no monitor reads its file any more

    def _answer(self, request: Request) -> None:
        if request["type"] == "snapshot":
            self._send_snapshot("request", request["id"], request["variables"])
            return
        if request["type"] == "holders":
            if "holders" not in contract.switched_off():
                HolderSearch(self.channel, self._ownership, self.progress.steps).begin()
            return
        if request["type"] == "profile":
            self.profiler.obey(request)
            return
        if request["type"] == "close_look":
            self.phases.look_closely(request["seconds"], request["samples"])
            return
        if request["type"] == "save":
            if self._saver:
                self._saver.obey(request)
            return
        with self.channel.harmless("the times of collectives"):
            if times := gpu_times.read(self.progress, request["since"]):
                self.channel.send(times)
                self.channel.flush(patience=0.5)

    def _tell_gpus(self, finder: GpuFinder) -> None:
        with self.channel.harmless("this rank's GPU"):
            if news := finder.news(has_stepped=self.progress.steps.count > 0):
                self.channel.send(news)

    def _check_recorder(self) -> None:
        """Warns, on rank 0, if the first steps have left nothing in any recorder."""
        progress = self.progress
        if self._recorder_checked or progress.rank or progress.steps.count < UNRECORDED_STEPS:
            return
        self._recorder_checked = True
        if progress.is_unrecorded():
            reason = (
                f"torch has recorded none in {progress.steps.count} steps, so only stacks can explain a hang"
            )
            self.channel.warn("collectives", reason)

    def _tell_script(self) -> None:
        """Sends the script's folder, whose code is the user's even where it is installed."""
        file = vars(sys.modules.get("__main__", sys)).get("__file__")
        if isinstance(file, str) and not is_ours(file):
            self._script_told = True
            self._ownership.main = "" if file.startswith("<") else absolute(file).rpartition(os.sep)[0]
            self.channel.send(messages.Script(type="script", folder=self._ownership.main))

    def _send_tick(self) -> Message:
        if not self._script_told:
            self._tell_script()
        tick = take_tick(self.progress, self._ownership, self.checkpoints.blocked_since)
        if self.profiler.busy:  # being recorded does not make a rank slow
            tick = {**tick, "paused": True}
        self.channel.send({**tick, "dropped": self.channel.dropped})
        return tick

    def _send_snapshot(self, reason: str, request: int = 0, wanted: Variables | None = None) -> None:
        self.meter.poll()
        self._send_tick()
        own_thread = self.thread.ident if self.thread else 0
        evidence = snapshot.take(self.progress, self._ownership, own_thread, wanted)
        self.channel.send(
            messages.Evidence(type="snapshot", request=request, reason=reason, snapshot=evidence)
        )
        self.channel.flush(patience=0.5)

    def audit_hook(self) -> Callable[[str, tuple[Any, ...]], None]:
        """Returns the audit hook. It runs for every `id()`, and would cost four times as much as a method."""

        def hook(event: str, args: tuple[Any, ...]) -> None:
            if event not in _AUDITED or not self.channel.open:
                return
            if journal := self._saver and self._saver.journal:
                with self.channel.harmless("the files of a save"):
                    journal.audit(event, args)
            if event != "open" or self.checkpoints.expects_file:
                with self.channel.harmless(event):
                    self._audit(event, args)

        return hook

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            self.checkpoints.opened(args[0], args[2])
        elif event == "os.rename":
            self.checkpoints.renamed(args[0], args[1])
        elif event == "shutil.copyfile":
            self.checkpoints.copying(args[0])
        elif event in ("os.remove", "shutil.rmtree"):
            if args[1:] in ((), (None,), (-1,)):  # not relative to a descriptor, as inside rmtree
                self.checkpoints.removed(args[0])
        elif event == "sys.excepthook":  # fires whichever hook the script has installed
            self.endings.uncaught(args[2])
        elif event in ("os.kill", "os.killpg") and args[1] and args[0] in (0, getpid()):
            self._send_tick()
            self.endings.signalled_itself(int(args[1]))

    def _at_exit(self) -> None:
        with self.channel.harmless("a profile"):
            self.profiler.before_exit()
        if self.channel.open:
            with self.channel.harmless("the exit"):
                self.checkpoints.poll(final=True)
                self.script_values.take_compiled(self.curves.script_step)
                self.meter.wait_for_copies()
                self.endings.script_ended()
        # A daemon thread that is inside torch when the interpreter ends can abort the process.
        self.channel.wake()
        if self.thread:
            self.thread.join(2)
        with self.channel.harmless("the phases of a step"):
            self.phases.before_exit()
        with self.channel.harmless("the exit"):
            self.channel.close()
            self.crash_report.disarm()
            self.output.catch_up()
