"""A signal's handler raises wherever the script happens to be, also inside a call that the probe wraps."""

import os
import signal
import time


def time_is_up(*_):
    raise TimeoutError


signal.signal(signal.SIGALRM, time_is_up)
caught = 0
for _ in range(100):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.002)
        end = time.monotonic() + 5
        while time.monotonic() < end:
            os.kill(os.getpid(), 0)
            signal.signal(signal.SIGUSR1, signal.SIG_DFL)
        break
    except TimeoutError:
        caught += 1
print(caught)
