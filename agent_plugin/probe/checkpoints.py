"""Notes saves and loads: torch.save and torch.load, torch.distributed.checkpoint, safetensors."""

import contextlib
import functools
import io
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from .channel import Channel, Message
from .frames import Ownership, in_torch, walk
from .progress import Progress

# A dataset may call torch.load for every sample. Past the burst, one in this many seconds is reported.
BURST = 200
REFILL = 5.0
BUFFER_LIFETIME = 30.0  # seconds in which a file that is opened for writing is taken to be the buffer's
_NOT_CHECKPOINTS = (".log", ".txt", ".json", ".jsonl", ".csv", ".yaml", ".yml", ".lock", ".py", ".png")

Target = Callable[[tuple[Any, ...], dict[str, Any]], object]


@dataclass
class _Operation:
    id: int
    op: str
    path: str
    began: float
    expected: int | None = None  # bytes, where a buffer is being written out


def _argument(index: int, name: str) -> Target:
    return lambda args, kwargs: args[index] if len(args) > index else kwargs.get(name)


def _dcp_target(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    storage = kwargs.get("storage_writer") or kwargs.get("storage_reader") or (args[1:2] or [None])[0]
    return kwargs.get("checkpoint_id") or getattr(storage, "path", None)


def _path(target: object) -> str:
    name = target if isinstance(target, str | bytes | os.PathLike) else getattr(target, "name", None)
    if not isinstance(name, str | bytes | os.PathLike):
        return ""
    path = os.fsdecode(name)
    if "://" in path:  # without credentials and signatures
        scheme, _, rest = path.partition("://")
        return f"{scheme}://{rest.partition('?')[0].rpartition('@')[2]}"
    return os.path.abspath(path)


def _size(path: str, rank: int) -> int | None:
    """Of a distributed checkpoint, this rank's part: listing the folder would cost every rank all files."""
    try:
        if not os.path.isdir(path):
            return os.stat(path).st_size
    except (OSError, ValueError):
        return None
    total = 0
    with contextlib.suppress(OSError):
        for part in itertools.count():
            total += os.stat(f"{path}/__{rank}_{part}.distcp").st_size
    return total or None


def _is_open(path: str) -> bool:
    real = os.path.realpath(path)
    with contextlib.suppress(OSError):
        for descriptor in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/self/fd/{descriptor}") == real:
                    return True
    return False


class Checkpoints:
    def __init__(self, channel: Channel, ownership: Ownership, progress: Progress) -> None:
        self._channel = channel
        self._ownership = ownership
        self._progress = progress
        self._ids = itertools.count(1)
        self._allowance = {op: (float(BURST), time.monotonic()) for op in ("save", "load")}
        self._buffers: dict[int, tuple[int, float]] = {}  # by thread: the size and time of a save to memory
        self._by_hand: dict[int, _Operation] = {}  # buffers that the script is writing out itself
        self._saved: dict[str, int] = {}  # the latest paths, to follow a rename

    def watch_serialization(self, module: ModuleType) -> None:
        self._wrap(module, "save", "save", "torch.save", _argument(1, "f"))
        self._wrap(module, "load", "load", "torch.load", _argument(0, "f"))

    def watch_dcp_saver(self, module: ModuleType) -> None:
        for name in ("save", "async_save", "save_state_dict"):
            self._wrap(module, name, "save", f"dcp.{name}", _dcp_target)

    def watch_dcp_loader(self, module: ModuleType) -> None:
        for name in ("load", "load_state_dict"):
            self._wrap(module, name, "load", f"dcp.{name}", _dcp_target)

    def watch_safetensors(self, module: ModuleType) -> None:
        self._wrap(module, "save_file", "save", "safetensors", _argument(1, "filename"))
        self._wrap(module, "load_file", "load", "safetensors", _argument(0, "filename"))

    def _wrap(self, module: ModuleType, name: str, op: str, api: str, find_target: Target) -> None:
        if not (function := getattr(module, name, None)):
            return

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            # torch calls these itself, to pickle a tensor or to write one part of a larger checkpoint.
            if not self._channel.open or in_torch(sys._getframe(1).f_code.co_filename):
                return function(*args, **kwargs)
            operation = target = None
            with self._channel.harmless(api):
                target = find_target(args, kwargs)
                if not (op == "save" and isinstance(target, io.BytesIO)):
                    path = _path(target)
                    operation = self._begin(op, api, path, self._size(path) if op == "load" else None)
            try:
                result = function(*args, **kwargs)
            except BaseException as error:
                with self._channel.harmless(api):
                    self._end(operation or self._begin(op, api, _path(target), None, force=True), error)
                raise
            with self._channel.harmless(api):
                self._finish(operation, op, target, result)
            return result

        setattr(module, name, wrapper)

    def _finish(self, operation: _Operation | None, op: str, target: object, result: object) -> None:
        upload = getattr(result, "upload_completion", result) if op == "save" else None
        if op == "save" and isinstance(target, io.BytesIO):
            self._buffers[threading.get_ident()] = target.tell(), time.monotonic()
        elif operation and hasattr(upload, "add_done_callback"):
            upload.add_done_callback(lambda done: self._end(operation, done.exception()))
        else:
            self._end(operation, None)

    def _size(self, path: str) -> int | None:
        return _size(path, int((self._progress.init or {}).get("rank", 0)))  # type: ignore[call-overload]

    def _begin(
        self, op: str, api: str, path: str, size: int | None, force: bool = False
    ) -> _Operation | None:
        allowance, then = self._allowance[op]
        now = time.monotonic()
        allowance = min(BURST, allowance + (now - then) / REFILL)
        if allowance < (1 - BURST if force else 1):
            self._channel.dropped += 1
            return None
        self._allowance[op] = allowance - 1, now
        operation = _Operation(next(self._ids), op, path, now)
        where = self._ownership.where(walk(sys._getframe()))
        fields = {
            "op": op,
            "api": api,
            "path": path,
            "step": self._progress.steps,
            "size": size,
            "where": where,
        }
        self._send("checkpoint_began", operation.id, fields)
        if op == "save" and path:
            self._saved[path] = operation.id
            if len(self._saved) > 64:
                self._saved.pop(next(iter(self._saved)), None)
        return operation

    def _end(self, operation: _Operation | None, error: BaseException | None) -> None:
        if operation is None:
            return
        inode = 0
        with contextlib.suppress(OSError, ValueError):
            inode = os.stat(operation.path).st_ino
        fields: Message = {
            "op": operation.op,
            "path": operation.path,
            "outcome": "failed" if error else "ok",
            "duration": round(time.monotonic() - operation.began, 4),
            "size": self._size(operation.path),
            "inode": inode,
            "error": f"{type(error).__name__}: {str(error)[:300]}" if error else "",
        }
        self._send("checkpoint_ended", operation.id, fields)

    def _send(self, kind: str, id: int, fields: Message) -> None:
        self._channel.send({"type": "event", "event": {"kind": kind, "id": id, **fields}})

    def opened(self, target: object, flags: int) -> None:
        """Lightning, and many scripts, save into memory and then write the bytes to a file themselves."""
        if not self._buffers or flags & os.O_APPEND or not flags & (os.O_WRONLY | os.O_RDWR):
            return
        path = _path(target)
        if not path or path.endswith(_NOT_CHECKPOINTS) or "__pycache__" in path or path.startswith("/dev/"):
            return
        size, when = self._buffers.pop(threading.get_ident(), (0, float("-inf")))
        if time.monotonic() - when < BUFFER_LIFETIME:
            self.poll()
            if operation := self._begin("save", "torch.save", path, size):
                operation.expected = size
                self._by_hand[operation.id] = operation

    def renamed(self, source: object, destination: object) -> None:
        if not self._saved:
            return
        old, new = _path(source), _path(destination)
        for path, id in list(self._saved.items()):
            if path == old or path.startswith(old + os.sep):
                self._end(self._by_hand.pop(id, None), None)
                moved = new + path[len(old) :]
                self._saved[moved] = self._saved.pop(path)
                self._send("checkpoint_moved", id, {"path": moved})

    def poll(self, final: bool = False) -> None:
        """Nothing tells when a file is closed, so this looks."""
        for operation in list(self._by_hand.values()):
            whole = (self._size(operation.path) or 0) >= (operation.expected or 0)
            settled = final or time.monotonic() - operation.began > 1  # the note comes before the opening
            if (whole or (settled and not final)) and not _is_open(operation.path):
                self._end(self._by_hand.pop(operation.id, None), None)
