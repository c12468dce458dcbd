"""Replacements for builtin functions."""

import functools
from collections.abc import Callable
from typing import Any


class _LikeBuiltin:
    """It binds no `self` in a class, and is pickled by name."""

    __name__: str

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> str:
        return self.__name__


def stand_in(builtin: Callable[..., object], function: Callable[..., object]) -> Any:
    replacement = functools.update_wrapper(_LikeBuiltin(function), builtin)
    if replacement.__module__ == "posix":
        replacement.__module__ = "os"  # where pickle finds the stand-in
    return replacement
