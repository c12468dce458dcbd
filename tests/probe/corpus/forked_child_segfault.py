"""A forked child crashes, and faulthandler is to say where."""

import ctypes
import faulthandler
import os
import resource

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
print(faulthandler.is_enabled())
faulthandler.enable()
print(faulthandler.is_enabled(), flush=True)
child = os.fork()
if not child:
    ctypes.string_at(0)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
