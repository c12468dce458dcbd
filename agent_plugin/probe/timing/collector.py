"""Measures the time that Python's garbage collector takes."""

import contextlib
import gc
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import accumulate, cycle
from operator import mul
from time import monotonic


def _summing_callback(total: "deque[float]") -> Callable[..., object]:
    """Returns a callback for `gc.callbacks` that keeps the sum of all collections' seconds in `total`.

    It is made of builtins alone. Python code would let a signal handler run inside the callback, where an
    exception such as KeyboardInterrupt is printed and then ignored.
    """
    signed_times = map(mul, cycle((-1, 1)), iter(monotonic, None))
    sums = map(total.append, accumulate(signed_times))
    advance = property(partial(next, sums))
    # The collector calls `callback("start", info)`, which then reads the attribute of that name.
    return partial(getattr, type("Edges", (), {"start": advance, "stop": advance})())


class CollectorClock:
    """Counts only between `start` and `stop`, since a step may have hundreds of small collections."""

    def __init__(self) -> None:
        self.total = deque([0.0], maxlen=1)  # seconds; below zero while another thread collects
        self._callback = _summing_callback(self.total)

    def start(self) -> None:
        if self.total[0] < 0:  # it was stopped in the middle of a collection
            self.total.append(0.0)
            self._callback = _summing_callback(self.total)
        if self._callback not in gc.callbacks:
            gc.callbacks.insert(0, self._callback)

    def stop(self) -> None:
        with contextlib.suppress(ValueError):  # the script has emptied the list
            gc.callbacks.remove(self._callback)
