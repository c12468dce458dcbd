"""Runs calls that may never return, such as a look-up of a name or a write to a dead mount."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")


class _Pending(Future[T]):
    """A future whose time-out is the builtin TimeoutError, as every future's is from Python 3.11 on."""

    def result(self, timeout: float | None = None) -> T:
        if not wait([self], timeout).done:
            raise TimeoutError
        return super().result()


def in_background(call: Callable[[], T]) -> Future[T]:
    """Starts a call in a thread that, unlike an executor's, is not waited for at the exit."""
    future: Future[T] = _Pending()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="elasticboard-doctor", daemon=True).start()
    return future
