"""What runs inside a worker. Standard library only, and torch once the script has imported it.

Imports are relative because the worker loads this folder under a private name (see boot/).
"""

import os

from .contract import FOLDER_VARIABLE


def install() -> None:
    if folder := os.environ.get(FOLDER_VARIABLE):
        from .probe import Probe

        Probe(folder).install()
