"""Lets no warning pass, such as that of a socket which is never closed."""

import atexit
import time
import warnings

warnings.simplefilter("error")
atexit.register(print, "at exit")
time.sleep(0.5)
