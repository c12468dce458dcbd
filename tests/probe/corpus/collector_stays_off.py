"""Switches the garbage collector off."""

import gc
import time

gc.disable()
time.sleep(1)
print(gc.isenabled())
