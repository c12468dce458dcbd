"""Checks for private names of torch, and fails or warns where a version has moved one."""

import functools
import sys

from elasticboard.system.stderr import warn


def _torch() -> str:
    return f"torch {getattr(sys.modules.get('torch'), '__version__', '(not installed)')}"


class Unsupported(ValueError):
    """This version of torch lacks something that the agent cannot do without."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"`elasticboard run` does not work with {_torch()}: {reason}. "
            "Use `elasticboard watch -- torchrun ...`, which needs none of torch's agent."
        )


def _lack(owner: object, names: tuple[str, ...]) -> str:
    missing = [name for name in names if not hasattr(owner, name)]
    label = getattr(owner, "__name__", type(owner).__name__)
    return f"{label} has no {', '.join(missing)}" if missing else ""


def require(owner: object, *names: str) -> None:
    """Raises Unsupported if a name is missing."""
    if lack := _lack(owner, names):
        raise Unsupported(lack)


def available(owner: object, *names: str, otherwise: str) -> bool:
    """Whether all these names exist. Warns once if not; `otherwise` says what that turns off."""
    if lack := _lack(owner, names):
        _warn_once(f"In {_torch()}, {lack}, so {otherwise}.")
    return not lack


_warn_once = functools.cache(warn)
