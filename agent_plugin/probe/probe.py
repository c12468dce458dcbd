"""Puts the probe's parts together and runs its thread."""

import atexit
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from . import contract, launchers, snapshot, torch_compat
from .channel import Channel, Message
from .checkpoints import Checkpoints
from .frames import Ownership, in_torch, is_ours, walk
from .imports import AfterImport
from .progress import Progress, master_address
from .signals import CrashReport, answer_stack_requests, yield_stack_signal
from .stand_ins import stand_in
from .thread import HiddenThread

TICK = 0.23  # seconds, on average. Waking up is most of a tick's 0.4 ms, so this sets the probe's cost
_GOLDEN = 0.6180339887
_AUDITED = frozenset(("open", "os.rename", "os.kill", "os.killpg", "sys.excepthook"))
_WAITING_NAMES = frozenset(("wait", "item", "cpu", "tolist", "synchronize"))

current: "Probe | None" = None


def until_next_tick(now: float) -> float:
    """Uneven, so that samples do not fall into step with the training loop.

    All ranks tick at the same instants: they delay one step together instead of one each, and wake the
    monitor once.
    """
    slot = int(now / TICK)
    instants = ((number + number * _GOLDEN % 1) * TICK for number in range(slot, slot + 3))
    return next(instant for instant in instants if instant > now + TICK / 16) - now


def _audit(event: str, args: tuple[Any, ...]) -> None:
    """Runs for every `id()` and import. As a hook, a bound method would cost four times as much."""
    if event in _AUDITED and current:
        current.audit(event, args)


class Probe:
    """Lives in every Python process below a worker, but only a rank connects and starts the thread."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._channel = Channel()
        self._ownership = Ownership(os.path.dirname(os.__file__), "")
        self._progress = Progress(self._channel, self._ownership, self._joining)
        self._checkpoints = Checkpoints(self._channel, self._ownership, self._progress)
        self.thread: HiddenThread | None = None
        self._crash_report: CrashReport | None = None
        self._main_frame: FrameType | None = None
        self._launched_world = ""
        self._script_told = False
        self._exit_told = False
        self._audited = False
        self._watched = os.environ.get(contract.WATCH_VARIABLE) == folder
        self._spawn_index: int | None = None

    def install(self) -> None:
        global current
        current = self
        hooks: dict[str, Callable[[ModuleType], None]] = {
            "torch.serialization": self._checkpoints.watch_serialization,
            "torch.distributed.checkpoint.state_dict_saver": self._checkpoints.watch_dcp_saver,
            "torch.distributed.checkpoint.state_dict_loader": self._checkpoints.watch_dcp_loader,
            "safetensors.torch": self._checkpoints.watch_safetensors,
            "torch.optim.optimizer": self._progress.watch_optimizers,
            torch_compat.C10D: self._progress.watch_groups,
            torch_compat.DYNAMO: torch_compat.hide_from_dynamo,
        }
        if self._watched:
            hooks[torch_compat.SPAWN] = functools.partial(torch_compat.on_spawned, self._spawned)
            launchers.note_fates(self._folder)
        AfterImport({name: self._channel.harmless(name)(hook) for name, hook in hooks.items()}).install()
        yield_stack_signal()
        atexit.register(self._at_exit)  # registered first, so it runs last
        os.register_at_fork(after_in_child=self._after_fork)
        worker = os.environ.get(contract.WORKER_VARIABLE)
        if launchers.may_be_rank() if self._watched else os.environ.get(contract.CLAIMED_VARIABLE) != worker:
            self.claim()
        elif worker:
            answer_stack_requests(contract.stack_file(self._folder, worker))

    def claim(self) -> None:
        """This process is the rank: the worker itself, or the child that calls init_process_group."""
        worker = f"pid-{os.getpid()}" if self._watched else os.environ.get(contract.WORKER_VARIABLE)
        if self._channel.open or not worker or not self._channel.connect(f"{self._folder}/{contract.SOCKET}"):
            return
        os.environ[contract.CLAIMED_VARIABLE] = worker
        hello: Message = {"type": "hello", "worker": worker, "pid": os.getpid()}
        if self._watched:
            os.environ[contract.WORKER_VARIABLE] = worker
            os.environ[contract.CLAIMED_VARIABLE] = launchers.identity()
            launchers.await_fate(self._folder)
            hello |= {"placement": launchers.placement(), "spawn_index": self._spawn_index}
        self._progress.launcher_address = master_address()
        self._launched_world = os.environ.get("WORLD_SIZE", "")
        answer_stack_requests(contract.stack_file(self._folder, worker))
        self._crash_report = CrashReport(contract.crash_file(self._folder, worker))
        self._channel.send(hello | {"stdlib": self._ownership.stdlib})
        if not self._audited:
            self._audited = True
            sys.addaudithook(_audit)
            self._progress.watch_printed_errors()
            sys.exit = self._telling(sys.exit, last_words=False)
            os._exit = self._telling(os._exit, last_words=True)
        self.thread = HiddenThread(self._run)

    def _spawned(self, index: int) -> None:
        """torch.multiprocessing is about to call the user's function in this process."""
        with self._channel.harmless("a spawned process"):
            self._spawn_index = index
            self.claim()

    def _joining(self, init: Message, method: str) -> None:
        self.claim()
        init["launcher_address"] = self._progress.launcher_address
        if self._watched:
            os.environ[contract.CLAIMED_VARIABLE] = launchers.identity()  # the script may have set RANK
            call = {
                "rank": init["rank"],
                "world_size": init["world_size"],
                "address": init["address"] or method,
            }
            self._channel.send({"type": "joining", "placement": launchers.placement(), **call})

    def _after_fork(self) -> None:
        self._channel.forget()
        self._spawn_index, self._script_told = None, False
        self.thread = None
        self._progress.thread = threading.get_ident()
        if self._crash_report:
            self._crash_report.disarm()

    def _run(self) -> None:
        told_world, rest = False, 0.0
        while self._channel.open:
            with self._channel.harmless("this rank's progress"):
                for request in self._channel.requests(rest + until_next_tick(time.time() + rest)):
                    self._send_snapshot("request", request)
                if self._channel.open:
                    self._channel.send(tick := self._tick())
                    rest = TICK if tick["importing"] else 0.0  # such a stack is deep, and says little
                    self._checkpoints.poll()
                init = self._progress.init
                if init and init["done"] and not told_world:
                    told_world = True
                    if self._launched_world not in ("", str(init["world_size"])):
                        self._send_snapshot("request")
                continue
            time.sleep(TICK)

    def _find_script(self) -> None:
        main = sys.modules.get("__main__")
        if getattr(main, "__name__", "") == "__mp_main__":  # spawned: the script has no frame on the stack
            return self._tell_script(getattr(main, "__file__", "<string>"))
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        while frame and not (
            frame.f_globals is getattr(main, "__dict__", None) and frame.f_code.co_name == "<module>"
        ):
            frame = frame.f_back
        if frame and not is_ours(file := frame.f_code.co_filename):
            self._main_frame = frame  # it keeps only globals alive, and tells the line of an early exit
            self._tell_script(file)
        return None

    def _tell_script(self, file: str) -> None:
        self._script_told = True
        self._ownership.main = "" if file.startswith("<") else os.path.dirname(os.path.abspath(file))
        self._channel.send({"type": "script", "folder": self._ownership.main})

    def _tick(self) -> Message:
        if not self._script_told:
            self._find_script()
        progress = self._progress
        frame = sys._current_frames().get(progress.thread or 0)
        places = [place for place in walk(frame) if not is_ours(place[0])]
        may_wait = frame is not None and not _WAITING_NAMES.isdisjoint(frame.f_code.co_names)
        del frame
        enqueued, completed = progress.collectives()
        top, _, function = places[0] if places else ("", 0, "")
        return {
            "type": "tick",
            "step": progress.steps,
            "enqueued": enqueued,
            "completed": completed,
            "calls": progress.calls,
            "forwards": progress.forwards,
            "stack": hash(tuple(places)),
            "where": next((place for place in places if self._ownership.is_user(place[0])), None),
            "waiting": top.endswith("distributed_c10d.py")
            or function == "_wait_batch_p2p"
            or (enqueued > completed and (may_wait or in_torch(top)) and "/utils/data/" not in top),
            "importing": any(place[0].startswith("<frozen importlib") for place in places),
            "dropped": self._channel.dropped,
        }

    def _send_snapshot(self, reason: str, request: int = 0) -> None:
        self._channel.send(self._tick())
        evidence = snapshot.take(self._progress, self._ownership)
        self._channel.send({"type": "snapshot", "request": request, "reason": reason, "snapshot": evidence})
        self._channel.flush(patience=0.5)

    def audit(self, event: str, args: tuple[Any, ...]) -> None:
        if not self._channel.open:
            return
        with self._channel.harmless(event):
            if event == "open":
                self._checkpoints.opened(args[0], args[2])
            elif event == "os.rename":
                self._checkpoints.renamed(args[0], args[1])
            elif event == "sys.excepthook":  # fires whichever hook the script has installed
                self._tell_error(args[2])
            elif args[1] and args[0] in (0, os.getpid()):
                self._tell_ending(signal=int(args[1]))

    def _tell_error(self, error: BaseException) -> None:
        self._exit_told = True
        self._channel.send(
            {"type": "event", "event": {"kind": "worker_raised", "error": self._ownership.error(error)}}
        )
        self._send_snapshot("crash")

    def _tell_ending(self, signal: int = 0, code: int | None = None) -> None:
        self._channel.send(self._tick())
        frames = self._ownership.frames(walk(sys._getframe()))
        self._channel.send({"type": "ending", "frames": frames, "signal": signal, "code": code})

    def _telling(self, leave: Callable[..., object], last_words: bool) -> Any:
        def wrapper(*args: object, **kwargs: object) -> object:
            if self._channel.open and (last_words or threading.current_thread() is threading.main_thread()):
                with self._channel.harmless("an exit"):
                    handled = sys.exception()
                    if isinstance(handled, Exception) and args and args[0]:  # printed, then sys.exit(1)
                        self._tell_error(handled)
                    status = args[0] if args else None
                    self._tell_ending(
                        code=int(status) & 0xFF if isinstance(status, int) else int(status is not None)
                    )
                    if last_words and not self._exit_told:
                        self._send_snapshot("exit")
            return leave(*args, **kwargs)

        return stand_in(leave, wrapper)

    def _at_exit(self) -> None:
        if not self._channel.open:
            return
        with self._channel.harmless("the exit"):
            self._checkpoints.poll(final=True)
            if not self._exit_told:
                last = (
                    [self._progress.left_at]
                    if self._progress.left_at
                    else self._ownership.frames(walk(self._main_frame))
                )
                self._channel.send({"type": "ending", "frames": last, "fallback": True})
                self._send_snapshot("exit")
        # A daemon thread that is inside torch when the interpreter ends can abort the process.
        self._channel.wake()
        if self.thread:
            self.thread.join(2)
        if self._crash_report:
            self._crash_report.disarm()
