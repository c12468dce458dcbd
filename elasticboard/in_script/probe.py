"""Finds the probe in this process without importing it."""

import sys
from typing import Any

_PROBE = "_elasticboard_probe"  # the name under which a worker has loaded `agent_plugin.probe`


def current_probe() -> Any:
    """Returns the probe, or None if the script runs without one."""
    return getattr(sys.modules.get(_PROBE), "current", None)
