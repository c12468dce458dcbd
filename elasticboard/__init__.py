"""See why a distributed PyTorch job hangs or crashes, and get it training again."""

import importlib
from typing import TYPE_CHECKING

from elasticboard.in_script import on_save

if TYPE_CHECKING:
    from elasticboard.api import (
        CommandError,
        Finding,
        Job,
        LaunchError,
        LocalCluster,
        LogError,
        ServeError,
        jobs,
        open,
    )

__path__.append(f"{__path__[0]}/old_names")

__all__ = [
    "CommandError",
    "Finding",
    "Job",
    "LaunchError",
    "LocalCluster",
    "LogError",
    "ServeError",
    "jobs",
    "on_save",
    "open",
]


def __getattr__(name: str) -> object:
    # Loaded on first use: every agent and every command imports this package.
    if name in __all__:
        return getattr(importlib.import_module("elasticboard.api"), name)
    raise AttributeError(f"module 'elasticboard' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
