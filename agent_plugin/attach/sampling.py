"""Samples one rank from outside, and turns the samples into the ticks and answers that a probe sends."""

import contextlib
import os
import re
import time

import msgspec
import psutil

from agent_plugin.attach import calls, processes, ptrace
from agent_plugin.monitor import outside, spy
from agent_plugin.monitor.evidence import MAX_CHILDREN
from agent_plugin.monitor.messages import Answer
from agent_plugin.monitor.pace import Pace
from agent_plugin.monitor.tick import Tick
from agent_plugin.monitor.worker import Worker
from agent_plugin.probe.frames import Ownership, Place
from agent_plugin.probe.host_calls import host_call
from agent_plugin.probe.snapshot import MAX_THREADS
from elasticboard.events import Call, Frame, Stack, user_frame
from elasticboard.events.evidence import GPU_WAIT

_STDLIB = re.compile(r"(.*/lib(?:64)?/python3\.\d+t?)/(?!site-packages/|dist-packages/)")


class SampledRank(Worker):
    """A rank whose state comes from py-spy.

    With no counters to read, progress is any sign that it has entered or left a communication.
    """

    def __init__(self, python: processes.Python, round: int, rank: int, script: str) -> None:
        super().__init__(f"pid-{python.pid}", round, rank, Pace(time.monotonic()), pid=python.pid)
        self.process = self._target = python.process
        self.unreadable = ""  # why the latest sample failed
        self._placement = python.placement
        self._on_gpu = processes.uses_gpu(python.pid)
        self._threads: list[spy.Thread] = []
        self._call: Call | None = None
        self._mark: object = None
        self._moves = 1
        self._folder = ""
        with contextlib.suppress(psutil.Error):
            self._folder = python.process.cwd()
        main = os.path.dirname(os.path.join(self._folder, script)) if script.endswith(".py") else self._folder
        self.ownership = Ownership(self.ownership.stdlib, os.path.normpath(main))

    @property
    def alive(self) -> bool:
        return outside.is_alive(self._target)

    @property
    def seen(self) -> bool:
        """Whether the latest sample could be read."""
        return bool(self._threads) and not self.unreadable

    def _dump(self, pid: int) -> list[spy.Thread]:
        threads = ptrace.dump(pid)
        for frame in (frame for thread in threads for frame in thread.frames):
            if not frame.filename.startswith("<"):
                frame.filename = os.path.join(self._folder, frame.filename)
            if stdlib := _STDLIB.match(frame.filename):
                self.ownership.stdlib = stdlib[1]
        return threads

    def _training_thread_first(self, threads: list[spy.Thread]) -> list[spy.Thread]:
        """Returns the threads with the main one first, unless that only waits for one that communicates."""
        if threads[0].frames[0].filename.endswith("/threading.py"):
            return sorted(threads, key=lambda thread: not calls.communication(thread, on_gpu=False))
        return threads

    def sample(self) -> None:
        """Reads the rank's stacks, and adds a tick that is made from them."""
        try:
            self._threads, self.unreadable = self._training_thread_first(self._dump(self.pid)), ""
        except spy.Unreadable as error:
            self.unreadable = str(error)
            return
        thread = self._threads[0]
        places = _places(thread)
        stopped = self.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        self._call = None if stopped else calls.communication(thread, self._on_gpu)
        own = [place for place in places if self.ownership.is_user(place[0])]
        mark = self._mark_of(thread, own)
        if mark != self._mark:
            self._moves += 1
        self._mark = mark
        tick = Tick(
            completed=self._moves,
            calls=self._moves,
            stack=hash(tuple(places)),
            user_frames=tuple(own),
            host_call=host_call(places, self.ownership),
            waiting=self._call is not None,
            importing=False,
        )
        self.pace.add(tick, time.monotonic())

    def _mark_of(self, thread: spy.Thread, own: list[Place]) -> object:
        """Returns a value that stays equal while the thread is in one and the same call.

        It differs between the calls that successive steps make at one line.
        """
        if not (call := self._call):
            return None
        if call.op in calls.FORMING:  # these poll; an error rests on init's arguments, which may be misread
            return call, own, calls.init_call(thread, self._placement)
        variables = hash(tuple(local for frame in thread.frames for local in frame.locals or ()))
        polls = self._on_gpu and call.op not in ("backward", GPU_WAIT)
        return call, own, variables, 0 if polls else processes.wakeups(self.pid, thread.os_thread_id)

    def _frames(self, places: list[Place]) -> tuple[Frame, ...]:
        return tuple(Frame(**frame) for frame in self.ownership.frames(places))

    def _children(self) -> tuple[Stack, ...]:
        stacks = []
        for child in outside.children(self._target)[:MAX_CHILDREN]:
            with contextlib.suppress(spy.Unreadable, psutil.Error):
                # Lightning's other ranks are children of the first.
                if processes.is_python(child) and not processes.Python.of(child).has_process_group:
                    places = _places(self._dump(child.pid)[0])
                    if not places[0][0].endswith("resource_tracker.py"):
                        stacks.append(Stack(self._frames(places), pid=child.pid))
        return tuple(stacks)

    def answer(self, with_children: bool) -> Answer:
        """Returns the latest sample, as a probe would send it."""
        stacks = tuple(
            Stack(self._frames(_places(thread)), thread.thread_name or "")
            for thread in self._threads[: MAX_THREADS + 1]
        )
        init = calls.init_call(self._threads[0], self._placement)
        return Answer(
            via="py-spy",
            stacks=stacks,
            children=self._children() if with_children else (),
            init=msgspec.structs.replace(init, where=user_frame(stacks[0].frames)) if init else None,
            inside=self._call,
        )


def _places(thread: spy.Thread) -> list[Place]:
    return [frame.place for frame in thread.frames]
