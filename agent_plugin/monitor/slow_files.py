"""Accesses the user's files with a time-out, since a hung mount may be the very reason why the job hangs."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from elasticboard.log.mounts import mount_of

T = TypeVar("T")

PATIENCE = 1.0  # seconds; below the 2.5 s after which a node without a pulse counts as silent

_stuck: dict[str, Future[Any]] = {}  # the call that has not returned, by its mount point


def _mount_point(path: str) -> str:
    mount = mount_of(path)
    return mount.point if mount else "/"


def without_hanging(
    path: str, call: Callable[[], T], default: T, late: Callable[[], object] | None = None
) -> T:
    """Returns the result of a call that touches `path`, or `default` if its file system does not answer.

    Until that call returns, others on the same mount get their default at once. `late` runs when it does.
    """
    if _stuck and (blocker := _stuck.get(_mount_point(path))):
        result = blocker
    else:
        result = Future()
        threading.Thread(target=_run, args=(call, result), name="elasticboard-files", daemon=True).start()
        if wait([result], PATIENCE).done:
            value: T = result.result()
            return value
        point = _mount_point(path)
        _stuck[point] = result
        result.add_done_callback(lambda _: _stuck.pop(point, None))
    if late:
        result.add_done_callback(lambda _: late())
    return default


def _run(call: Callable[[], T], result: Future[T]) -> None:
    try:
        result.set_result(call())
    except Exception as error:  # the caller's to handle
        result.set_exception(error)
