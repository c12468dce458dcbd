"""Opens whatever a user names as a log: an elasticboard log, or dumps and text logs."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from elasticboard.events import Event
from elasticboard.log import Batch, JobEntry, Log, LogError, Source, open_log, safe_name
from elasticboard.log.directory import DirectoryLog

if TYPE_CHECKING:
    from elasticboard.importers import Progress

Sources = Source | Sequence[Source]

_FILE_ENDINGS = (".log", ".txt", ".out", ".err", ".gz", ".json", ".pkl")
BAR_FROM = 20 << 20  # bytes; less is read before a bar could be seen


@contextlib.contextmanager
def _progress_bar() -> Iterator["Progress"]:
    with contextlib.ExitStack() as stack:

        @functools.cache
        def bar(total: int) -> "Progress":
            from tqdm import tqdm

            shown = stack.enter_context(
                tqdm(desc="Reading", total=total, unit="B", unit_scale=True, leave=False)
            )

            def move(done: int, _: int) -> None:
                shown.update(done - shown.n)

            return move

        def report(done: int, total: int) -> None:
            if total >= BAR_FROM and (sys.stderr.isatty() or "ipykernel" in sys.modules):
                bar(total)(done, total)

        yield report


@functools.lru_cache(maxsize=1)
def _read(paths: tuple[Path, ...], _version: object) -> list[Event]:
    """Imports the files. The result is cached, since `serve` opens its source more than once."""
    from elasticboard import importers  # compiling its patterns would be a quarter of every command's time

    try:
        with _progress_bar() as progress:
            return importers.read(paths, progress)
    except importers.Unreadable as error:
        raise LogError(str(error)) from None


def _version(paths: Sequence[Path]) -> object:
    """Returns a value that is equal while the files are unchanged.

    A folder's own time does not tell, so for one it is never equal.
    """
    if not all(map(os.path.isfile, paths)):
        return object()
    return tuple((status.st_ino, status.st_size, status.st_mtime_ns) for status in map(os.stat, paths))


class _Once:
    """A reader that returns all its events at the first poll."""

    def __init__(self, events: list[Event]) -> None:
        self._events = events

    def poll(self) -> Batch:
        events, self._events = self._events, []
        return Batch(list(events))


class ImportedLog:
    """A read-only log of one job, made from dumps or text logs."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._events = _read(tuple(paths), _version(paths))
        self._root = Path(os.path.commonpath([os.path.abspath(path) for path in paths]))

    @property
    def source(self) -> str:
        return str(self._root)

    location = source

    def jobs(self) -> list[JobEntry]:
        return [JobEntry(safe_name(self._root.name or "files"), self._events[0].time)]

    def reader(self, job: str) -> _Once:
        return _Once(self._events)

    def read_clock(self, job: str) -> None:
        """Returns None: no process keeps a clock here."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise LogError(f"{self.source} holds dumps or text logs, which can only be read.")

    writer = commands = send = claim = release = write_clock = remove = _refuse


def _is_foreign(log: Log) -> bool:
    """Whether the path should be imported rather than opened as a log.

    A log of ours need not exist yet, but a name like a file's is then a mistake.
    """
    if not isinstance(log, DirectoryLog):
        return False
    try:
        return not log.jobs() and log.source.endswith(_FILE_ENDINGS)
    except LogError:
        return True


def open_source(source: Sources | None = None) -> Log:
    """Opens the default log, a log by its folder or URL, or else files and folders to import.

    `-` is stdin.
    """
    named = [source] if isinstance(source, str | os.PathLike) else list(source or ())
    named = ["/dev/stdin" if item == "-" else item for item in named if item]
    if len(named) < 2:
        log = open_log(*named)
        if not named or not _is_foreign(log):
            return log
    return ImportedLog([Path(item).expanduser() for item in named])


def open_sources(sources: Sources | None = None) -> list[Log]:
    """Opens each log of ours on its own, and all dumps and text logs together as one more."""
    named = [sources] if isinstance(sources, str | os.PathLike) else [item for item in sources or () if item]
    if len(named) < 2:
        return [open_source(named)]
    logs = [(item, open_log(item)) for item in named]
    foreign = [item for item, log in logs if item == "-" or _is_foreign(log)]
    ours = {log.source: log for item, log in logs if item not in foreign}
    return [*ours.values(), *([open_source(foreign)] if foreign else [])]
