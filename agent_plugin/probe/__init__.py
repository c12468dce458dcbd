"""What runs inside a worker. Standard library only, and torch once the script has imported it.

Imports are relative because the worker loads this folder under a private name (see boot/). Functions of
`time` and `os` are imported by name, so that a script that mocks them does not see the probe's calls.
"""

import os
from typing import TYPE_CHECKING

from .contract import FOLDER_VARIABLE, switched_off

if TYPE_CHECKING:
    from .probe import Probe

current: "Probe | None" = None


def install() -> None:
    """Puts a probe into this process, if a monitor has asked for one."""
    global current
    folder = os.environ.get(FOLDER_VARIABLE)
    if folder and "all" not in switched_off():
        from .probe import Probe

        current = Probe(folder)
        current.install()
