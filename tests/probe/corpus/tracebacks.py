"""Prints errors that pass through functions which the probe wraps."""

import faulthandler
import os
import signal
import sys
import traceback

for call in (
    lambda: signal.signal(signal.SIGKILL, print),
    lambda: os._exit("text"),
    lambda: sys.exit(1, 2),
    lambda: sys.exit(4),
    lambda: faulthandler.enable("text"),
    lambda: traceback.print_exception(1, 2),
):
    try:
        call()
    except BaseException:
        traceback.print_exc()


class Odd(Exception):
    def __str__(self):
        raise ValueError


raise Odd
