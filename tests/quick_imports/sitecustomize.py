"""Keeps the garbage collector away from what imports create, in the processes that tests start.

Importing torch is most of what those processes do, and this saves over a third of it. Whatever exists when
a module is imported is never collected, so the tests that compare a script's behaviour go without it.
"""

import gc
import sys


class FreezeAtEachImport:
    @staticmethod
    def find_spec(name, path=None, target=None):
        gc.freeze()


sys.meta_path.insert(0, FreezeAtEachImport)
