"""Has modules of its own that are named like the standard library's."""

import importlib
import sys
import time

NAMES = "json token socket signal select traceback typing threading ctypes inspect ast pickle fcntl".split()
for name in NAMES:
    with open(f"{name}.py", "w") as file:
        file.write(f"print('own {name}')")
importlib.invalidate_caches()
time.sleep(0.5)
for name in NAMES:
    __import__(name)
time.sleep(0.5)
sys.exit("the end")
