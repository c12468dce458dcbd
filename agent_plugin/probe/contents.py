"""Tells whether a saved or loaded object is training state, or something else such as a batch.

Only keys and types are looked at, so no code of the script's runs and no tensor is read.
"""

import sys
from itertools import islice
from typing import Any

DEPTH = 3  # levels of nested dictionaries and lists
BREADTH = 32  # entries of each
STEP_KEYS = ("global_step", "step", "iteration", "iter_num", "steps", "completed_steps", "next_step", "iter")
_PARAMETER_NAMES = ("weight", "bias")


def _holds(item: object, depth: int) -> set[str]:
    torch = sys.modules["torch"]
    if issubclass(type(item), torch.nn.Module):
        return {"weights"}
    if issubclass(type(item), torch.optim.Optimizer):
        return {"optimizer"}
    children: Any = ()
    if type(item) in (list, tuple):
        children = item
    elif issubclass(type(item), dict):
        table: Any = item
        if dict.__contains__(table, "param_groups"):
            return {"optimizer"}
        for key, value in islice(dict.items(table), BREADTH):
            names_a_parameter = type(key) is str and key.rpartition(".")[2].startswith(_PARAMETER_NAMES)
            if names_a_parameter and issubclass(type(value), torch.Tensor):
                return {"weights"}
        if "_metadata" in _attributes(table):  # any state_dict has it
            return {"weights"}
        children = dict.values(table)
    if not depth:
        return set()
    return {part for child in islice(children, BREADTH) for part in _holds(child, depth - 1)}


def _attributes(item: object) -> dict[str, object]:
    try:
        attributes: dict[str, object] = object.__getattribute__(item, "__dict__")
    except AttributeError:
        return {}
    return attributes


def content(item: object) -> str:
    """Returns the kind of a saved or loaded object, as one of `elasticboard.events.Content`."""
    parts = _holds(item, DEPTH)
    if len(parts) == 2:
        return "state"
    return parts.pop() if parts else "other"


def step_in(item: Any) -> int | None:
    """Returns the number that a dictionary has under a key such as `step`."""
    if not issubclass(type(item), dict):
        return None
    values = (dict.get(item, key) for key in STEP_KEYS)
    return next((value for value in values if type(value) is int and 0 <= value < 1 << 53), None)
