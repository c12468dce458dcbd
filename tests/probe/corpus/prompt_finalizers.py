"""Relies on a function's variables being freed when it returns, while threads switch all the time."""

import sys
import time

sys.setswitchinterval(1e-6)
alive = []


class Resource:
    def __init__(self):
        alive.append(1)

    def __del__(self):
        alive.pop()


def use(depth):
    resource = Resource()
    return use(depth - 1) if depth else resource is not None


late, end = 0, time.monotonic() + 1.5
while time.monotonic() < end:
    use(40)
    late += bool(alive)
print("freed late:", late)
