"""Reads other threads' stacks without ever holding their frames while they run.

A frame that the probe holds keeps its variables alive after its function has returned, so a file would be
flushed later than the script expects. Each reading here is therefore a row of builtin calls with no
Python code in between, which no other thread can interrupt.
"""

import functools
import gc
import re
import sys
from codecs import unicode_escape_decode
from collections import deque
from collections.abc import Callable, Iterator
from itertools import compress, repeat, starmap, takewhile
from operator import attrgetter, methodcaller
from types import FrameType
from typing import Any

from .frames import Place, is_ours

_FRAME = re.compile(r"file .(.*)., line (-?\d+), code (.*)>", re.S)


def _without_pause(*calls: Callable[[], object]) -> None:
    """Makes the calls in turn, with the garbage collector off.

    Before Python 3.12 any allocation can start a collection. One that frees a `threading.local` inside
    `sys._current_frames` waits for a lock that this function holds, for ever.
    """
    pause_collector = sys.version_info < (3, 12) and gc.isenabled()
    if pause_collector:
        calls = (gc.disable, *calls, gc.enable)
    try:
        deque(map(methodcaller("__call__"), calls), maxlen=0)
    except BaseException:
        if pause_collector:
            gc.enable()
        raise


def _entry(table: Callable[[], dict[int, Any]], thread: int) -> Iterator[Any]:
    """Returns an iterator over the thread's entry, if it has one. The table is read when that is consumed."""
    return filter(None, map(methodcaller("get", thread), starmap(table, [()])))


@functools.lru_cache(maxsize=4096)
def _place(description: str) -> Place:
    match = _FRAME.fullmatch(description)
    if not match:
        return "<unknown>", 0, ""
    file = unicode_escape_decode(match[1].encode("ascii", "backslashreplace"))[0]
    return file, max(int(match[2]), 0), match[3]


def stack_of(thread: int) -> list[Place]:
    """Returns a thread's stack without the probe's own frames, innermost first."""
    frames: list[FrameType] = []
    descriptions: list[str] = []
    _without_pause(
        functools.partial(frames.extend, _entry(sys._current_frames, thread)),
        # Each frame that is appended is visited in its turn.
        functools.partial(frames.extend, takewhile(bool, map(attrgetter("f_back"), frames))),
        # Not `f_code`: reading it runs audit hooks, which are Python code.
        functools.partial(descriptions.extend, map(repr, frames)),
        frames.clear,
    )
    places = (_place(text.partition(", ")[2]) for text in descriptions)
    return [place for place in places if not is_ours(place[0])]


def variable(thread: int, endings: tuple[str, ...], scope: str, name: str, kinds: set[type]) -> list[object]:
    """Returns a variable such as `self.path` from each frame whose `repr` has one of these endings.

    `scope` is `f_locals` or `f_globals`. Only values of these kinds are kept, and no property is run.
    """
    frames: list[FrameType] = []
    values: list[object] = []
    kept: list[object] = []
    root, *attributes = name.split(".")
    chosen = compress(frames, map(methodcaller("endswith", endings), map(repr, frames)))
    found = map(methodcaller("get", root), map(attrgetter(scope), chosen))
    for attribute in attributes:
        found = map(methodcaller("get", attribute), map(getattr, found, repeat("__dict__"), repeat({})))
    try:
        _without_pause(
            functools.partial(frames.extend, _entry(sys._current_frames, thread)),
            functools.partial(frames.extend, takewhile(bool, map(attrgetter("f_back"), frames))),
            functools.partial(values.extend, found),
            functools.partial(kept.extend, compress(values, map(kinds.__contains__, map(type, values)))),
            values.clear,
            frames.clear,
        )
    finally:
        frames.clear()
    return kept


def threads() -> list[int]:
    """Returns the ids of the threads that run Python code."""
    ids: list[list[int]] = []
    _without_pause(functools.partial(ids.extend, map(list, starmap(sys._current_frames, [()]))))
    return ids[0]


def _read(table: Callable[[], dict[int, Any]], thread: int) -> Any:
    found: list[Any] = []
    _without_pause(functools.partial(found.extend, _entry(table, thread)))
    return found[0] if found else None


def handled_exception(thread: int) -> BaseException | None:
    """Returns the exception that a thread is handling. The caller must drop it at once."""
    handled = _read(sys._current_exceptions, thread)
    error: BaseException | None = handled[1] if isinstance(handled, tuple) else handled  # until Python 3.12
    return error


def blocked_frame(thread: int) -> FrameType | None:
    """Returns the innermost frame of a thread known to be blocked. The caller must drop it at once."""
    frame: FrameType | None = _read(sys._current_frames, thread)
    return frame
