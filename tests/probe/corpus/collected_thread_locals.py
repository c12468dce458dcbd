"""Leaves cycles that hold a `threading.local`, so that any allocation may free one."""

import gc
import threading
import time


class Context:
    def __init__(self):
        self.own, self.local = self, threading.local()


def wait(depth):
    return wait(depth - 1) if depth else time.sleep(0.1)


for threshold in range(1, 21):
    gc.collect()
    Context()
    gc.set_threshold(gc.get_count()[0] + threshold)
    wait(30)
print("finished", gc.isenabled())
