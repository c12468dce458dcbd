"""Wraps functions so that the probe sees their calls, and the script sees no difference."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

from .channel import Channel, is_from_signal_handler

# Is told how a call has ended: its result, and its exception if it raised one.
Finish = Callable[[Any, BaseException | None], object]
# Is called first, with the call's own arguments.
Observer = Callable[..., Finish | None]

# `warnings` and `logging` pass over frames whose file has this in its name, so a warning with a
# `stacklevel` still names the script's line.
_INTERNAL = " (importlib._bootstrap)"


def drop_own_frame(error: BaseException) -> None:
    """Removes the caller's frame from the traceback of the error that it handles, before a bare `raise`."""
    rest = error.__traceback__ and error.__traceback__.tb_next
    BaseException.with_traceback(error, rest)
    if sys.version_info < (3, 11):  # `raise` takes the traceback from sys.exc_info(), which only C can set
        info = [ctypes.py_object(part) for part in (type(error), error, rest)]
        for part in info:
            ctypes.pythonapi.Py_IncRef(part)  # the call below takes these references over
        ctypes.pythonapi.PyErr_SetExcInfo(*info)


def _complain(channel: Channel, what: str, bug: Exception, _: object, error: BaseException | None) -> None:
    if not error:  # else the script's arguments were at fault
        channel.complain(what, bug)


def observed(function: Callable[..., Any], observer: Observer, channel: Channel, what: str) -> Any:
    """Wraps a function. Whatever the observer does, the call's result and traceback stay the same."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        finish: Finish | None
        try:
            finish = observer(*args, **kwargs)
        except Exception as bug:
            if is_from_signal_handler(bug):
                raise
            finish = functools.partial(_complain, channel, what, bug.with_traceback(None))
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            drop_own_frame(error)
            if finish:
                with channel.harmless(what):
                    finish(None, error)
            raise  # a bare `raise` adds no frame
        if finish:
            with channel.harmless(what):
                finish(result, None)
        return result

    wrapper.__code__ = wrapper.__code__.replace(co_filename=__file__ + _INTERNAL)
    return functools.update_wrapper(wrapper, function)


def observe(owner: object, name: str, observer: Observer, channel: Channel) -> None:
    """Replaces a function of a module, or a method of a class, by its wrapper."""
    function = getattr(owner, name)
    wrapper = observed(function, observer, channel, name)
    is_builtin = isinstance(getattr(function, "__wrapped__", function), type(len)) and not isinstance(
        owner, type
    )
    setattr(owner, name, like_builtin(function, wrapper) if is_builtin else wrapper)


def like_builtin(builtin: Callable[..., object], function: Callable[..., object]) -> Any:
    """Makes `function` behave like a builtin: it binds no `self` in a class, and is pickled by name."""

    class Builtin:
        __call__ = staticmethod(function)

        def __reduce__(self) -> str:
            return builtin.__name__

        def __repr__(self) -> str:
            return repr(builtin)

    replacement = functools.update_wrapper(Builtin(), builtin)
    if replacement.__module__ == "posix":
        replacement.__module__ = "os"  # where pickle finds it
    return replacement
