"""See why a distributed PyTorch job hangs or crashes, and get it training again."""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING

from elasticboard.in_script import log, on_save

if TYPE_CHECKING:
    from elasticboard.api import (
        CommandError,
        Finding,
        Job,
        KubeCluster,
        LaunchError,
        LocalCluster,
        LogError,
        ServeError,
        SlurmCluster,
        compare,
        jobs,
        open,
    )

__path__.append(f"{__path__[0]}/old_names")

__all__ = [
    "CommandError",
    "Finding",
    "Job",
    "KubeCluster",
    "LaunchError",
    "LocalCluster",
    "LogError",
    "ServeError",
    "SlurmCluster",
    "compare",
    "jobs",
    "log",
    "on_save",
    "open",
]


class _Package(ModuleType):
    """Keeps `eb.log` callable. Importing the package `elasticboard.log` would put that in its place."""

    def __setattr__(self, name: str, value: object) -> None:
        if not (name == "log" and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple[object, tuple[str]]:
        """cloudpickle knows only plain modules, and meets this one in every function that uses `eb`."""
        return importlib.import_module, (self.__name__,)


sys.modules[__name__].__class__ = _Package


def __getattr__(name: str) -> object:
    # Loaded on first use: every agent and every command imports this package.
    if name in __all__:
        return getattr(importlib.import_module("elasticboard.api"), name)
    raise AttributeError(f"module 'elasticboard' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
