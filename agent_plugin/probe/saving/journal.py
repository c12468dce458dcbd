"""Keeps what a save function replaces or deletes, so that the agent can undo a save that goes wrong.

The worker notes each path before it changes, in a file that outlives a SIGKILL. What was there gets a second,
hidden name by a hard link, which costs no copy.
"""

import contextlib
import json
import os
import sys
from _thread import get_ident
from collections.abc import Callable, Iterator
from io import FileIO
from os.path import isdir, isfile, islink, join, lexists, realpath, split
from typing import Any

from ..frames import absolute

_MARK = ".elasticboard-"  # in the hidden names
_NOT_FILES = ("/dev/null", "/dev/std", "/dev/fd/", "/dev/pts/", "/dev/tty", "/proc/", "/sys/")
_NO_DESCRIPTOR = (None, -1)  # as a `dir_fd`


def _hidden(path: str, label: str) -> str:
    folder, name = split(path)
    return join(folder, f".{name}{_MARK}{label}")


def _is_tree(path: str) -> bool:
    return isdir(path) and not islink(path)


def _link(source: str, target: str) -> None:
    """Makes a hard link to a file, or a copy of a folder with hard links to its files."""
    if not _is_tree(source):
        os.link(source, target, follow_symlinks=False)
        return
    os.mkdir(target)
    for name in os.listdir(source):
        _link(join(source, name), join(target, name))


def _remove(path: str) -> None:
    """Deletes a file or a folder. Another rank's agent may be doing the same."""
    with contextlib.suppress(FileNotFoundError):
        if not _is_tree(path):
            os.remove(path)
            return
        for name in os.listdir(path):
            _remove(join(path, name))
        os.rmdir(path)


def _entries(journal: str) -> list[tuple[str, str]]:
    """Returns each path with the hidden name of what was there before, which is empty if nothing was."""
    try:
        with FileIO(journal) as file:
            lines = file.readall().split(b"\n")[:-1]
    except FileNotFoundError:
        return []
    return [(path, earlier) for path, earlier in map(json.loads, lines)]


def undo(journal: str) -> None:
    """Puts every path back as it was before the save. Its worker must have left the function, or be dead."""
    for path, earlier in reversed(_entries(journal)):
        if not earlier:
            _remove(path)
        elif lexists(earlier):
            if _is_tree(path) or _is_tree(earlier):
                _remove(path)
            with contextlib.suppress(FileNotFoundError):
                os.replace(earlier, path)
            _remove(earlier)  # a rename does nothing where both names are of one file
    _remove(journal)


def keep(journal: str) -> None:
    """Deletes what a save that has succeeded has replaced."""
    for _, earlier in _entries(journal):
        if earlier:
            _remove(earlier)
    _remove(journal)


class Journal:
    """Follows the files that a call of the save function changes, on its thread and on new ones."""

    def __init__(self, file: str, token: str) -> None:
        """Begins a journal. All ranks have one `token`, so the writers of a path share its hidden name."""
        self._file = file
        self._token = token
        self._ignored = set(sys._current_frames()) - {get_ident()}  # threads
        self._noted: set[str] = set()
        self._written: dict[str, None] = {}

    @property
    def written(self) -> list[str]:
        """The files and folders that the function has written or moved, and that are still there."""
        return [path for path in self._written if lexists(path)]

    @contextlib.contextmanager
    def _own_work(self) -> Iterator[None]:
        self._ignored.add(get_ident())
        try:
            yield
        finally:
            self._ignored.discard(get_ident())

    def _follows(self, path: str) -> bool:
        passed_over = path.startswith(_NOT_FILES) or "__pycache__" in path or _MARK in path
        return get_ident() not in self._ignored and not passed_over

    def _append(self, path: str, earlier: str) -> None:
        with FileIO(self._file, "a") as file:
            file.write(json.dumps([path, earlier]).encode() + b"\n")

    def _delete_leftovers(self, path: str) -> None:
        """Deletes the hidden names that a node has left beside this path by dying in an earlier save."""
        folder, name = split(path)
        for other in os.listdir(folder):
            if other.startswith(f".{name}{_MARK}") and self._token not in other:
                _remove(join(folder, other))

    def _preserve(self, path: str) -> bool:
        """Notes a path as it is, unless that has been done. Returns whether it has a hidden name now."""
        if path in self._noted:
            return False
        self._noted.add(path)
        earlier = _hidden(path, self._token)
        if not lexists(path) and not lexists(earlier):
            self._append(path, "")
            return False
        partial = _hidden(path, f"{self._token}-{os.getpid()}-twin")
        self._append(path, earlier)
        try:
            self._delete_leftovers(path)
            if _is_tree(path):  # an incomplete copy must never be put back
                self._append(partial, "")
                _link(path, partial)
                os.rename(partial, earlier)
            else:
                _link(path, earlier)
        except OSError:  # another rank was first, or the file system has no hard links
            _remove(partial)
            return False
        return True

    def _truncating(self, path: str) -> None:
        """Puts an empty file in the place of one that is about to be overwritten, which keeps its bytes."""
        is_new = path not in self._noted
        linked = self._preserve(path)
        if not is_new or not isfile(path):
            return
        mode, earlier = os.stat(path).st_mode & 0o7777, _hidden(path, self._token)
        if linked:
            os.remove(path)
        elif not lexists(earlier):
            os.rename(path, earlier)
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT, mode))

    def audit(self, event: str, args: tuple[Any, ...]) -> None:
        """Handles an audit event, which Python raises before the operation happens."""
        if event == "open":
            self._opening(args[0], args[2])
        elif event == "os.rename" and args[2] in _NO_DESCRIPTOR and args[3] in _NO_DESCRIPTOR:
            self._changing(args[0])
            self._changing(args[1], writes=True)
        elif event in ("os.remove", "shutil.rmtree") and args[-1] in _NO_DESCRIPTOR:
            self._changing(args[0])
        elif event == "os.symlink" and args[2] in _NO_DESCRIPTOR:
            self._changing(args[1])
        elif event == "os.mkdir" and args[2] in _NO_DESCRIPTOR and not lexists(args[0]):
            self._changing(args[0])

    def _changing(self, target: Any, writes: bool = False) -> None:
        folder, name = split(absolute(os.fsdecode(target)))
        path = join(realpath(folder), name)
        if self._follows(path):
            with self._own_work():
                self._preserve(path)
            if writes:
                self._written[path] = None

    def _opening(self, target: Any, flags: int) -> None:
        if isinstance(target, int) or flags & os.O_APPEND or not flags & (os.O_WRONLY | os.O_RDWR):
            return
        path = realpath(os.fsdecode(target))
        if not self._follows(path) or (lexists(path) and not isfile(path)):
            return
        self._written[path] = None
        with self._own_work():
            if flags & os.O_TRUNC:
                self._truncating(path)
            elif not lexists(path):
                self._preserve(path)

    @contextlib.contextmanager
    def staged(self, target: Any) -> Iterator[Any]:
        """Yields a hidden name to write in place of a path, and renames it when the block has succeeded.

        The earlier file then stays whole even if the node dies meanwhile, when nobody could undo anything.
        """
        path = realpath(os.fsdecode(target)) if isinstance(target, str | bytes | os.PathLike) else ""
        if not path or not self._follows(path) or (lexists(path) and not isfile(path)):
            yield target
            return
        self._written[path] = None
        if path in self._noted:  # the function has made it, and may hold it open
            yield target
            return
        stage = _hidden(path, f"{self._token}-{os.urandom(4).hex()}")
        with self._own_work():
            self._append(stage, "")
        yield stage
        with self._own_work():
            if isfile(path):
                os.chmod(stage, os.stat(path).st_mode & 0o7777)
            self._preserve(path)
            os.replace(stage, path)

    def staging_writer(self, open_writer: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps the context manager through which `torch.save` writes."""

        @contextlib.contextmanager
        def staging(target: Any) -> Iterator[Any]:
            with self.staged(target) as stage, open_writer(stage) as writer:
                yield writer

        return staging

    def staging_call(self, write: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a native function whose second argument is the path that it writes."""

        def staging(data: object, target: Any, *args: Any, **kwargs: Any) -> Any:
            with self.staged(target) as stage:
                return write(data, stage, *args, **kwargs)

        return staging
