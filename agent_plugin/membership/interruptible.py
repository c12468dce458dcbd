"""Waits for a call that may never return, in a way that a signal or a check can end."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from torch.distributed.elastic.rendezvous import RendezvousError

from elasticboard.system.stopwatch import Stopwatch

T = TypeVar("T")

STEP = 0.1  # seconds


def call_interruptibly(call: Callable[[], T], check: Callable[[], object]) -> T:
    """Runs `call` in a thread. `check` runs here meanwhile, and gives up by raising."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(call())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name="elasticboard-rendezvous", daemon=True).start()
    while not wait([result], STEP).done:
        check()
    return result.result()


def try_within(call: Callable[[], T], seconds: float) -> T | None:
    """Returns the result of a best-effort call, or None if it fails or takes longer than `seconds`."""
    waited = Stopwatch()

    def check() -> None:
        if waited.elapsed > seconds:
            raise TimeoutError

    try:
        return call_interruptibly(call, check)
    except (OSError, RuntimeError, RendezvousError):
        return None
