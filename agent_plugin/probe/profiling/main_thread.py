"""Has the main thread call a function between two of its bytecodes, as it would a signal handler."""

import sys
from collections.abc import Callable
from typing import Any


class MainThreadCall:
    """Uses the interpreter's queue of pending calls, which takes none of the script's signals."""

    def __init__(self, function: Callable[[], None]) -> None:
        def call(_: object) -> int:
            self._queued = False
            function()
            return 0

        ctypes: Any = sys.modules["ctypes"]  # torch has imported it
        signature = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
        self._callback = signature(call)  # it must outlive the call, so this object is never dropped
        add_signature = ctypes.PYFUNCTYPE(ctypes.c_int, signature, ctypes.c_void_p)
        self._add = add_signature(("Py_AddPendingCall", ctypes.pythonapi))
        self._queued = False

    def request(self) -> None:
        if not self._queued:
            self._queued = True
            if self._add(self._callback, None) != 0:  # the queue is full
                self._queued = False
