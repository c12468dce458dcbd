"""Notes saves and loads: torch.save and torch.load, torch.distributed.checkpoint, safetensors."""

import io
import itertools
import os
from _thread import get_ident
from collections import deque
from collections.abc import Callable
from time import monotonic, time
from types import ModuleType
from typing import Any, NamedTuple

from .channel import Channel
from .contents import content, step_in
from .frames import Ownership, calling_file, in_torch
from .messages import EventFields
from .paths import folder_size, inode_of, is_open, modified, on_one_device, path_of, pattern_of, size_of
from .progress import Progress
from .wrapping import Finish, observe

# A dataset may call torch.load for every sample. Past the burst, one load in this many seconds is reported.
# Every save is: the monitor thins those, and keeps the newest.
LOAD_BURST = 200  # loads
LOAD_REFILL = 5.0  # seconds until one more load may be reported
REMEMBERED = 256  # paths whose renames and deletions are followed
BUFFER_LIFETIME = 30.0  # seconds in which a file that is opened for writing is taken to be the buffer's
SERIES_GAP = 5.0  # seconds between a background thread's saves of one checkpoint, at most
_NOT_CHECKPOINTS = (".log", ".txt", ".json", ".jsonl", ".csv", ".yaml", ".yml", ".lock", ".py", ".png")

# Picks one argument of a call.
Argument = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class _Operation(NamedTuple):
    id: int
    op: str
    path: str
    began: float


class Load(NamedTuple):
    """Training state that the script has loaded before its first step."""

    path: str  # without symbolic links; for a distributed checkpoint, that of its `.metadata`
    content: str
    step: int | None  # what it has under a key such as `step`
    modified: float  # the file's time of change, in seconds since the epoch


class _BufferWrite(NamedTuple):
    """A buffer that the script is writing to a file."""

    operation: _Operation
    size: int
    blocking_since: float | None  # by the wall clock, if it holds training up


class _Series(NamedTuple):
    """The files of one checkpoint that a background thread has written, while the steps went on."""

    thread: int
    step: int
    patterns: set[str]


class _Buffer(NamedTuple):
    """A save into memory, which the script may yet write to a file."""

    size: int
    time: float
    facts: EventFields  # about what was saved


def _argument(index: int, name: str) -> Argument:
    return lambda args, kwargs: args[index] if len(args) > index else kwargs.get(name)


def _dcp_target(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    storage = kwargs.get("storage_writer") or kwargs.get("storage_reader") or (args[1:2] or [None])[0]
    return kwargs.get("checkpoint_id") or getattr(storage, "path", None)


def _facts(item: object) -> EventFields:
    return {"content": content(item), "own_step": step_in(item)}


class Checkpoints:
    def __init__(self, channel: Channel, ownership: Ownership, progress: Progress) -> None:
        self._channel = channel
        self._ownership = ownership
        self._progress = progress
        self._ids = itertools.count(1)
        self._loads_allowed = float(LOAD_BURST), monotonic()
        self._buffers: dict[int, _Buffer] = {}  # by thread
        self._by_hand: dict[int, _BufferWrite] = {}
        self._saved: dict[
            str, tuple[int, EventFields]
        ] = {}  # the id and the facts of each recent path's save
        self._patterns: set[str] = set()  # of the paths that were saved or loaded, and of their folders
        self._series = _Series(0, 0, set())
        self.attempt = ""  # names the save that the agent has ordered, while its function runs
        self.resumed: deque[Load] = deque(maxlen=REMEMBERED)
        self.blocked_since = 0.0  # when the training thread entered the save that it is in

    def watch_serialization(self, module: ModuleType) -> None:
        self._watch_save(module, "save", "torch.save", _argument(0, "obj"), _argument(1, "f"))
        self._watch_load(module, "load", "torch.load", _argument(0, "f"))

    def watch_dcp_saver(self, module: ModuleType) -> None:
        for name in ("save", "async_save", "save_state_dict"):
            if hasattr(module, name):
                self._watch_save(module, name, f"dcp.{name}", _argument(0, "state_dict"), _dcp_target)

    def watch_dcp_loader(self, module: ModuleType) -> None:
        for name in ("load", "load_state_dict"):
            if hasattr(module, name):
                self._watch_load(module, name, f"dcp.{name}", _dcp_target)

    def watch_safetensors(self, module: ModuleType) -> None:
        self._watch_save(
            module, "save_file", "safetensors", _argument(0, "tensors"), _argument(1, "filename")
        )
        self._watch_load(module, "load_file", "safetensors", _argument(0, "filename"))

    def _is_the_scripts_call(self) -> bool:
        """Whether the script has made this call.

        torch also makes it, to pickle a tensor or to write one part of a larger checkpoint.
        """
        return self._channel.open and not in_torch(calling_file())

    def _watch_save(self, module: ModuleType, name: str, api: str, saved: Argument, target: Argument) -> None:
        def saving(*args: Any, **kwargs: Any) -> Finish | None:
            if not self._is_the_scripts_call():
                return None
            file, facts = target(args, kwargs), _facts(saved(args, kwargs))
            if isinstance(file, io.BytesIO):
                return self._timed(self._to_buffer(file, facts))
            return self._timed(self._to_file(api, path_of(file), facts))

        observe(module, name, saving, self._channel)

    def note_folder_save(self, api: str, folder: str) -> Finish | None:
        """Notes a framework's call that writes a whole checkpoint folder, with saves and plain writes."""
        if not self._channel.open:
            return None
        operation = self._begin("save", api, path_of(folder), {"content": "folder"})

        def finish(_: object, error: BaseException | None) -> None:
            self._end(
                operation, error, {"size": None if self._progress.rank else folder_size(operation.path)}
            )

        return self._timed(finish)

    def _to_buffer(self, buffer: io.BytesIO, facts: EventFields) -> Finish:
        def finish(_: object, error: BaseException | None) -> None:
            if not error:
                self._buffers[get_ident()] = _Buffer(buffer.tell(), monotonic(), facts)

        return finish

    def _to_file(self, api: str, path: str, facts: EventFields) -> Finish:
        operation = self._begin("save", api, path, facts)

        def finish(result: Any, error: BaseException | None) -> None:
            upload = getattr(result, "upload_completion", result)
            if hasattr(upload, "add_done_callback"):
                upload.add_done_callback(lambda done: self._end(operation, done.exception()))
            else:
                self._end(operation, error)

        return finish

    def _timed(self, finish: Finish) -> Finish:
        """Adds the time for which a save holds training up to the account of saves."""
        steps = self._progress.steps
        if self.blocked_since or get_ident() != steps.thread:
            return finish
        self.blocked_since = monotonic()

        def finish_timed(result: object, error: BaseException | None) -> None:
            began, self.blocked_since = self.blocked_since, 0.0
            steps.times.add_save(began, monotonic() - began)
            finish(result, error)

        return finish_timed

    def _watch_load(self, module: ModuleType, name: str, api: str, target: Argument) -> None:
        def loading(*args: Any, **kwargs: Any) -> Finish | None:
            if not self._is_the_scripts_call():
                return None
            path = path_of(target(args, kwargs))
            operation = self._begin_load(api, path, least=1)
            in_place = _argument(0, "state_dict")(args, kwargs) if api.startswith("dcp.") else None

            def finish(result: object, error: BaseException | None) -> None:
                facts = {} if error else _facts(in_place or result)
                resumes = not self._progress.steps.count and facts.get("content") != "other"
                if (
                    not error
                    and not self._progress.steps.count
                    and (resumes or facts["own_step"] is not None)
                ):
                    file = os.path.join(path, ".metadata") if path and api.startswith("dcp.") else path
                    real = file and os.path.realpath(file)
                    self.resumed.append(Load(real, facts["content"], facts["own_step"], modified(file)))
                told = operation or ((error or resumes) and self._begin_load(api, path, least=1 - LOAD_BURST))
                if told:
                    self._end(told, error, facts)
                else:
                    self._channel.dropped += 1

            return finish

        observe(module, name, loading, self._channel)

    def _begin_load(self, api: str, path: str, least: int) -> _Operation | None:
        """Notes the start of a load, or returns None if the rate limit leaves fewer than `least` loads."""
        (allowed, then), now = self._loads_allowed, monotonic()
        allowed = min(LOAD_BURST, allowed + (now - then) / LOAD_REFILL)
        if allowed < least:
            return None
        self._loads_allowed = allowed - 1, now
        return self._begin("load", api, path, {"size": self._size(path)})

    def _size(self, path: str) -> int | None:
        return size_of(path, self._progress.rank)

    def _begin(self, op: str, api: str, path: str, facts: EventFields) -> _Operation:
        operation = _Operation(next(self._ids), op, path, monotonic())
        fields: EventFields = {
            "id": operation.id,
            "op": op,
            "api": api,
            "path": path,
            "where": self._ownership.here(),
        }
        if op == "save" and self.attempt:
            fields["attempt"] = self.attempt
        elif op == "save" and get_ident() != self._progress.steps.thread:
            fields |= {"step": self._step_of_series(path), "background": True}
        self._channel.send_event("checkpoint_began", {"step": self._progress.steps.count, **fields, **facts})
        if op == "save" and path:
            self._remember(path, operation.id, facts)
        elif path:
            self._remember_pattern(path)
        return operation

    def _step_of_series(self, path: str) -> int:
        steps, series = self._progress.steps, self._series
        follows = (
            series.thread == get_ident() and monotonic() - steps.times.background_save_ended < SERIES_GAP
        )
        if not follows or pattern_of(path) in series.patterns:
            series = self._series = _Series(get_ident(), steps.count, set())
        series.patterns.add(pattern_of(path))
        return series.step

    def _remember(self, path: str, id: int, facts: EventFields) -> None:
        self._saved.pop(path, None)
        self._saved[path] = id, facts
        if len(self._saved) > REMEMBERED:
            self._saved.pop(next(iter(self._saved)), None)
        self._remember_pattern(path)

    def _remember_pattern(self, path: str) -> None:
        if len(self._patterns) > 2 * REMEMBERED:
            self._patterns.clear()
        self._patterns |= {pattern_of(path), pattern_of(path.rpartition(os.sep)[0])}

    def _end(
        self, operation: _Operation, error: BaseException | None, facts: EventFields | None = None
    ) -> None:
        fields: EventFields = {
            "id": operation.id,
            "op": operation.op,
            "path": operation.path,
            "outcome": "failed" if error else "ok",
            "duration": round(monotonic() - operation.began, 4),
            "size": self._size(operation.path),
            "inode": inode_of(operation.path),
            "error": f"{type(error).__name__}: {str(error)[:300]}" if error else "",
        }
        if operation.op == "save" and get_ident() != self._progress.steps.thread:
            self._progress.steps.times.background_save_ended = monotonic()
        self._channel.send_event("checkpoint_ended", fields | (facts or {}))

    @property
    def expects_file(self) -> bool:
        """Whether the script has something saved that it may be about to write out."""
        return bool(self._buffers)

    def copying(self, source: object) -> None:
        """Notes that a saved file is being copied, so that `opened` counts the copy as a save too."""
        path = path_of(source)
        if saved := self._saved.get(path):
            self._buffers[get_ident()] = _Buffer(self._size(path) or 0, monotonic(), saved[1])

    def opened(self, target: object, flags: int) -> None:
        """Notes a file that is opened for writing as a save, if the thread has just saved into memory.

        Lightning and many scripts save into a buffer, and then write the bytes to a file themselves.
        """
        if flags & os.O_APPEND or not flags & (os.O_WRONLY | os.O_RDWR):
            return
        path = path_of(target)
        if not path or path.endswith(_NOT_CHECKPOINTS) or "__pycache__" in path or path.startswith("/dev/"):
            return
        buffer = self._buffers.pop(get_ident(), None)
        if buffer and monotonic() - buffer.time < BUFFER_LIFETIME:
            self.poll()
            operation = self._begin("save", "torch.save", path, buffer.facts | {"size": buffer.size})
            blocking = get_ident() == self._progress.steps.thread and not self.blocked_since
            self._by_hand[operation.id] = _BufferWrite(operation, buffer.size, time() if blocking else None)

    def _end_by_hand(self, id: int) -> None:
        if not (written := self._by_hand.pop(id, None)):
            return
        began = written.operation.began
        if written.blocking_since:  # the file's own time tells when the writing ended
            took = modified(written.operation.path) - written.blocking_since
            self._progress.steps.times.add_save(began, max(0.0, min(took, monotonic() - began)))
        self._end(written.operation, None)

    def renamed(self, source: object, destination: object) -> None:
        if not self._saved:
            return
        old, new = path_of(source), path_of(destination)
        for path, (id, facts) in list(self._saved.items()):
            if path == old or path.startswith(old + os.sep):
                self._end_by_hand(id)
                if path == old and not on_one_device(old, new):  # it fails, and `shutil.move` then copies
                    continue
                moved = new + path[len(old) :]
                self._saved.pop(path, None)
                self._remember(moved, id, facts)
                step = self._progress.steps.count
                self._channel.send_event("checkpoint_moved", {"id": id, "path": moved, "step": step})

    def removed(self, target: object) -> None:
        """Tells of a deleted file or folder that is named like a checkpoint of this process, or holds one."""
        if not self._patterns or not (path := path_of(target)) or not inode_of(path):
            return
        inside = path + os.sep
        if pattern_of(path) in self._patterns or any(saved.startswith(inside) for saved in list(self._saved)):
            step = self._progress.steps.count
            self._channel.send_event(
                "checkpoint_removed", {"path": path, "step": step, "attempt": self.attempt}
            )

    def poll(self, final: bool = False) -> None:
        """Ends the saves whose files the script has closed. No hook reports that, so it has to be polled."""
        for operation, size, _ in list(self._by_hand.values()):
            whole = (self._size(operation.path) or 0) >= size
            settled = monotonic() - operation.began > 1  # the note comes before the opening
            if (whole or (settled and not final)) and not is_open(operation.path):
                self._end_by_hand(operation.id)
