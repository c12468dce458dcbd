"""Lists what has been imported, and uses modules that the probe has copies of."""

import sys
import time

time.sleep(0.5)
print(
    sorted(
        name
        for name in sys.modules
        if name not in sys.builtin_module_names
        and not name.startswith(("_elasticboard", "sitecustomize", "encodings"))
    )
)
import copyreg
import ctypes
import json
import pickle
import re


class Point:
    pass


copyreg.pickle(Point, lambda _: (int, (7,)))
print(pickle.loads(pickle.dumps([Point(), re.compile("a"), sys.exit])), ctypes.pointer(ctypes.c_int(3))[0])
try:
    json.loads("{")
except json.JSONDecodeError as error:
    print(error)
