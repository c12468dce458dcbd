"""Handles signals itself, also in a forked child, and gets the default for SIGPIPE."""

import os
import signal
import time

signal.signal(signal.SIGPIPE, signal.SIG_DFL)
numbers = (signal.SIGABRT, signal.SIGBUS, signal.SIGRTMIN + 9)
for number in numbers:
    print(signal.signal(number, lambda number, _: print("caught", number, flush=True)), flush=True)
child = os.fork()
if child:
    os.waitpid(child, 0)
time.sleep(0.3)
for number in numbers:
    signal.raise_signal(number)
