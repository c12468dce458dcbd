"""A module-level object whose finalizer prints."""

import sys
import time
import types

library = sys.modules["library"] = types.ModuleType("library")
exec("class Logger:\n    def __del__(self):\n        print('closed', flush=True)", vars(library))
logger = library.Logger()
del library
time.sleep(1)
