"""Mocks the functions that a probe would call."""

import time
from unittest import mock

for name in ("time.time", "time.monotonic", "os.getcwd", "os.stat", "os.fstat", "os.getpid"):
    mock.patch(name, side_effect=[1, 2, 3]).start()
import os

for _ in range(3):
    time.sleep(0.5)
    print(time.time(), time.monotonic(), os.getcwd(), os.stat(), os.fstat(), os.getpid())
mock.patch.stopall()
