"""Starts a module of ours in a new Python process."""

import sys

# What `-P -m` does from Python 3.11 on.
_RUN_MODULE = (
    "import sys; del sys.path[0]; import runpy; "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def module_command(module: str) -> list[str]:
    """Returns a command like `python -m module`, in which no file of the current folder can hide a module."""
    if sys.version_info >= (3, 11):
        return [sys.executable, "-P", "-m", module]
    return [sys.executable, "-c", _RUN_MODULE, module]
