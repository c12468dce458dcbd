"""Carries out the agent's orders: stops the training thread between two steps, and calls the save function.

Orders arrive on the probe's thread. Each says how long it holds, so an agent that falls silent cannot stop
training for good.
"""

import os
import re
import sys
from _thread import get_ident, start_new_thread
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic, sleep
from types import FrameType, ModuleType

from .. import contract, torch_compat
from ..channel import Channel
from ..checkpoints import Checkpoints
from ..frames import Ownership
from ..messages import SaveStage, Saving
from ..progress import Progress
from ..requests import LastSave, SaveOrder
from . import numbering
from .boundaries import Boundaries
from .calling import MAX_FILES, Called, call
from .journal import Journal
from .rank_zero import as_only_rank, is_per_rank
from .replica import DDP_MODULE, Replica
from .sigterm import DeferredSigterm

POLL = 0.005  # seconds between a waiting thread's checks for orders
REST_TIMEOUT = 3.0  # seconds for a survivor's training thread to come to a halt by itself
EXIT_PATIENCE = 30.0  # seconds for which an exit or a SIGTERM is put off; the nodes decide within 15
HANDLER_HEAD_START = 1.0  # seconds for the signal that follows a save to reach the script's own handler
_PEER_TROUBLE = re.compile(r"gloo|by peer|Timed out waiting|Broken pipe", re.I)


def _is_from_a_peer(error: BaseException | None) -> bool:
    """Whether an exception, or one that led to it, may only say that a peer is gone or late."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, RuntimeError) and _PEER_TROUBLE.search(str(error)):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


def _frames_of(error: BaseException | None) -> Iterator[FrameType]:
    for link in (error, error and error.__context__):
        entry = link.__traceback__ if link else None
        while entry:
            yield entry.tb_frame
            entry = entry.tb_next


class Saver:
    """This rank's part in the saves that are made just in time."""

    def __init__(
        self,
        channel: Channel,
        ownership: Ownership,
        progress: Progress,
        checkpoints: Checkpoints,
        folder: str,
    ) -> None:
        self._channel = channel
        self._ownership = ownership
        self._progress = progress
        self._steps = progress.steps
        self._checkpoints = checkpoints
        self._folder = folder
        self._boundaries = Boundaries(
            channel, self._steps, self._has_order, self._at_boundary, self._before_change
        )
        self._replica = Replica(channel, progress, self._boundaries)
        self._sigterm = DeferredSigterm(self._tell_sigterm)
        self._function: Callable[[int], object] | None = None
        self._given_start: int | None = None
        self._told: tuple[str | None] | None = None  # the `Replica.doubt` that the monitor knows of
        self._order: SaveOrder | None = None  # the one in force
        self._until = 0.0  # when it expires
        self._job: Callable[[], None] | None = None  # for the thread that is parked
        self._parked = False
        self._frozen = False  # the state must not change any more
        self._error: BaseException | None = None  # that the script is ending with
        self.journal: Journal | None = None  # while the function runs

    # For the script's threads.

    def register(
        self,
        function: Callable[[int], object],
        step: int | None,
        when_imported: Callable[[str, Callable[[ModuleType], None]], None],
    ) -> None:
        if not self._function:
            for name, apply in (self._boundaries.parts() | {DDP_MODULE: self._replica.watch}).items():
                when_imported(name, apply)
        self._function = function
        self._given_start = None if step is None else step - self._steps.count
        if self._channel.open:
            self._sigterm.install()
            self._tell_function()

    def after_fork(self) -> None:
        self._order, self._told, self.journal, self._frozen = None, None, None, False
        self._sigterm.after_fork()

    def _tell_function(self) -> None:
        """Tells the monitor of the function, and why this rank could not save alone, when that is news."""
        doubt = self._replica.doubt
        if self._function and (doubt,) != self._told:
            self._told = (doubt,)
            # An optimizer's count is not read here, since that may wait for the GPU.
            may_lack_step = doubt is not None and not torch_compat.steps_in_state(self._boundaries.optimizers)
            self._tell("registered", trouble=doubt or "", start=self._start(None) if may_lack_step else None)

    def _tell_sigterm(self) -> bool:
        self._tell("terminated")
        return self._channel.open

    def before_exit(self, error: BaseException) -> None:
        """Keeps a rank that fails only because of a peer from exiting, since it may be the one to save."""
        self._tell_function()
        if self._replica.doubt != "" or self._error or get_ident() != self._steps.thread or self._parked:
            return
        if self._sigterm.received_at or _is_from_a_peer(error):
            self._error, self._frozen = error, True
            self._until = max(self._until, monotonic() + EXIT_PATIENCE)
            self._tell("exiting")
            self._park()

    def _at_boundary(self) -> None:
        while self._is_ordered("hold"):
            sleep(POLL)
        order = self._order
        if order and self._is_ordered("meet") and self._steps.count >= order["step"]:
            self._park(partial(self._guarded, self._meet, order))

    def _before_change(self) -> None:
        if self._frozen and not self._parked and not self._replica.passing_doubt():
            self._park()

    def _has_order(self) -> bool:
        return self._order is not None and monotonic() < self._until

    def _is_ordered(self, stage: SaveStage) -> bool:
        order = self._order
        return order is not None and order["stage"] == stage and monotonic() < self._until

    def _park(self, first: Callable[[], None] | None = None) -> None:
        """Holds the calling thread, and runs the agent's orders until it releases it or falls silent."""
        self._parked = True
        try:
            if first:
                first()
            while monotonic() < self._until and self._channel.open:
                job, self._job = self._job, None
                if job:
                    job()
                else:
                    sleep(POLL)
        finally:
            self._parked = self._frozen = False

    # For the probe's thread.

    def poll(self) -> None:
        """At each tick, reports the save function, and delivers a deferred SIGTERM if the agent is silent."""
        self._tell_function()
        received_at = self._sigterm.received_at
        if received_at and monotonic() > max(received_at + EXIT_PATIENCE, self._until):  # the agent is silent
            self._sigterm.deliver()

    def obey(self, order: SaveOrder) -> None:
        stage = order["stage"]
        if stage == "release":
            self._order, self._frozen = None, False
            self._until = monotonic() + EXIT_PATIENCE if self._error else 0.0
        elif stage in ("end", "fail"):
            self._end(order)
        elif not self._function:
            self._tell(stage, order, trouble="it has not called eb.on_save")
        else:
            self._until, self._order = max(self._until, monotonic() + order["seconds"]), order
            self._begin(order)

    def _begin(self, order: SaveOrder) -> None:
        stage = order["stage"]
        if stage == "hold":  # the count is read only now that no later boundary can be passed
            self._tell(stage, order)
        elif stage == "offer":
            self._frozen = not self._replica.doubt
            start_new_thread(self._guarded, (self._offer, order))
        elif stage == "call" and not self._parked:
            self._tell(stage, order, trouble="it had given up waiting for the other ranks")
        elif stage == "call":
            self._job = partial(self._guarded, self._call_together, order)
        elif stage == "rescue" and self._parked:
            self._job = partial(self._guarded, self._call_alone, order)
        elif stage == "rescue":
            start_new_thread(self._guarded, (self._call_alone, order))

    def _end(self, order: SaveOrder) -> None:
        """Prepares for the signal that stops this worker. A parked rank stays so, unless it has a duty.

        After `fail`, a SIGTERM that was put off ends it first, so that the log shows that as the cause.
        """
        if self._error:
            self._until = 0.0
        elif self._sigterm.is_the_scripts:
            self._until = monotonic() + HANDLER_HEAD_START
        self._order, self._frozen = None, False
        self._sigterm.give_up()
        self._tell("end", order)
        if order["stage"] == "fail" and self._sigterm.received_at:
            self._sigterm.deliver()

    # The orders' work.

    def _guarded(self, work: Callable[[SaveOrder], None], order: SaveOrder) -> None:
        try:
            work(order)
        except Exception as error:  # the agent must not wait for an answer that never comes
            self._tell(order["stage"], order, trouble=f"the probe failed with {error!r}")

    def _tell(
        self,
        stage: SaveStage,
        order: SaveOrder | None = None,
        trouble: str = "",
        start: numbering.Start | None = None,
        called: Called | None = None,
    ) -> None:
        loaded = {load.path: load.modified for load in list(self._checkpoints.resumed)[-MAX_FILES:]}
        message = Saving(
            type="saving",
            stage=stage,
            token=order["token"] if order else "",
            count=self._steps.count,
            trouble=trouble,
            survivor_saves=self._replica.doubt == "",
            start=start.step if start else 0,
            certainty=start.certainty if start else 0,
            duration=called.duration if called else 0.0,
            files=called.files if called else loaded if start else {},
        )
        self._channel.send(message)

    def _start(self, last: LastSave | None) -> numbering.Start:
        steps = self._steps
        if steps.framework_step is not None:
            return numbering.Start(numbering.CERTAIN, steps.framework_step - steps.count)
        if self._given_start is not None:
            return numbering.Start(numbering.CERTAIN, self._given_start)
        made = max(map(int, torch_compat.steps_in_state(self._boundaries.optimizers)), default=None)
        carried = None if made is None else max(0, made - (steps.count - steps.skipped))
        loads = list(self._checkpoints.resumed)
        start = numbering.start_of(loads, carried, self._boundaries.uses_scaler, last)
        is_in_doubt = bool(loads) and start.certainty < numbering.READ
        if is_in_doubt and self._function and numbering.ignores_step(self._function):
            return numbering.Start(numbering.UNNEEDED, 0)
        return start

    def _meet(self, order: SaveOrder) -> None:
        self._tell("meet", order, self._replica.divergence(), self._start(order["last"]))

    def _training_frames(self) -> list[FrameType]:
        frames = list(_frames_of(self._error))
        frame = sys._current_frames().get(self._steps.thread)
        while frame:
            frames.append(frame)
            frame = frame.f_back
        return frames

    def _offer(self, order: SaveOrder) -> None:
        """Stops training, and tells the agent whether this rank could save alone."""
        replica = self._replica
        doubt = replica.passing_doubt() if replica.doubt is None else replica.lasting_doubt()
        doubt = doubt or self._halt()
        if doubt := doubt or self._replica.damage(self._training_frames()):
            self._tell("offer", order, trouble=doubt)
        else:
            self._tell("offer", order, start=self._start(order["last"]))

    def _halt(self) -> str:
        """Waits until the state stands still at a finished step. Returns why it does not, or nothing."""
        boundaries, deadline = self._boundaries, monotonic() + REST_TIMEOUT
        boundaries.watch_modules()
        while not self._parked and monotonic() < deadline:
            if boundaries.in_backward and not self._replica.passing_doubt():
                break  # the next optimizer call parks it
            sleep(POLL)
        if doubt := self._replica.passing_doubt():
            return doubt
        waits = any(frame.f_globals.get("__name__") == torch_compat.C10D for frame in self._training_frames())
        if self._parked or boundaries.began or waits:
            return ""
        return "it is busy between two steps, and may be changing its state"

    def _call(self, function: Callable[[], object], order: SaveOrder) -> Called:
        worker = os.environ[contract.WORKER_VARIABLE]
        self.journal = Journal(contract.journal_file(self._folder, worker, order["token"]), order["token"])
        self._checkpoints.attempt = order["token"]
        try:
            with self._boundaries.random_state_of_the_step():
                return call(function, self.journal)
        finally:
            self.journal, self._checkpoints.attempt = None, ""

    def _call_together(self, order: SaveOrder) -> None:
        assert self._function
        called = self._call(partial(self._function, order["step"]), order)
        self._tell("call", order, called.trouble, called=called)

    def _call_alone(self, order: SaveOrder) -> None:
        function, rank, step = self._function, self._progress.rank, order["step"]
        assert function

        def as_rank_0() -> object:
            with as_only_rank(function, rank, self._ownership):
                return function(step)

        self._replica.rewind_buffers()
        before = self._replica.mark()
        called = self._call(as_rank_0, order)
        trouble = called.trouble
        if not trouble and self._replica.mark() != before:
            trouble = "training changed the state while it was being saved"
        if not trouble and (own := [path for path in called.files if is_per_rank(path, rank, step)]):
            trouble = f"{own[0]} seems to be one of a file for each rank, and the others would be missing"
        if not trouble and rank and not called.files:
            trouble = "the save function wrote no file there; it may be meant for rank 0 alone"
        self._tell("rescue", order, trouble, called=called)
