"""Replaces itself, and then leaves by `os._exit` with a file unflushed."""

import os
import sys
import time

if len(sys.argv) == 1:
    time.sleep(0.3)
    os.execv(sys.executable, [sys.executable, __file__, "again"])
lost = open("unflushed.txt", "w")
lost.write("never written")
print("second life", flush=True)
os._exit(5)
