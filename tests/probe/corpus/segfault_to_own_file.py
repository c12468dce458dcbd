"""Crashes with faulthandler writing to a file of its own."""

import ctypes
import faulthandler
import resource
import time

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
faulthandler.enable(open("crash.txt", "w"), all_threads=False)
time.sleep(1.5)
ctypes.string_at(0)
