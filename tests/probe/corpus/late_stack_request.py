"""Gets the monitor's request for its stack just after Python's end has removed the handler."""

import faulthandler
import signal

if faulthandler.unregister(signal.SIGRTMIN + 9):
    signal.raise_signal(signal.SIGRTMIN + 9)
print(signal.getsignal(signal.SIGRTMIN + 9))
