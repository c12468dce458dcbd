"""Notebook cells as owners: what a cell started ends when that cell starts the like again.

Garbage collection cannot do that, since `Out` keeps whatever a cell has displayed.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Run:
    """One execution of a cell."""

    cell: str
    id: str


_owned: dict[tuple[str, str], tuple[Run, list[Callable[[], None]]]] = {}


def shell() -> Any:
    """IPython's, or None."""
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


def current_run() -> Run | None:
    """None outside a Jupyter kernel."""
    if getattr(shell(), "kernel", None) is None:
        return None
    request = shell().get_parent() or {}
    # A front end that does not name its cells leaves only their text to go by.
    cell = request.get("metadata", {}).get("cellId") or request.get("content", {}).get("code", "")
    return Run(cell, request.get("header", {}).get("msg_id", ""))


def end_earlier(kind: str) -> None:
    """End what an earlier run of this cell started."""
    if (run := current_run()) and (known := _owned.get((run.cell, kind))) and known[0] != run:
        del _owned[run.cell, kind]
        for end in known[1]:
            end()


def own(kind: str, end: Callable[[], None]) -> None:
    end_earlier(kind)
    if run := current_run():
        _owned.setdefault((run.cell, kind), (run, []))[1].append(end)
