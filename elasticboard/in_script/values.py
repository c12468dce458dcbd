"""Implements `eb.log`, which checks the script's own values and passes them to the probe."""

import importlib
import numbers
import operator
import sys
from collections.abc import Mapping
from typing import Any

from elasticboard.in_script.probe import current_probe

_LOG_PACKAGE = "elasticboard.log"
_MODULE_ATTRIBUTES = ("__all__", "__file__", "__name__", "__package__", "__path__", "__spec__")
LONGEST_NAME = 200  # bytes
LEFT_PREFIX = "value:"  # so that no name of the script's is one of Python's special attributes


class _Attributes:
    """Holds whatever is assigned to it."""


# torch.compile repeats an assignment to an attribute after each run of a graph, with no break and no guard.
# The probe takes the values from here at the next backward pass or step.
left_by_compiled_code = _Attributes()


def _checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"eb.log takes names that are strings, not {name!r}.")
    if not name or not name.isprintable() or len(name.encode()) > LONGEST_NAME:
        raise ValueError(
            f"A name for eb.log is printable and 1 to {LONGEST_NAME} bytes long, unlike {name[:60]!r}."
        )
    return name


def _checked_step(step: Any) -> int | None:
    if step is None:
        return None
    if getattr(step, "is_cpu", True) is False:
        raise TypeError("eb.log takes a step that is on the host: reading this one would wait for the GPU.")
    if isinstance(step, bool) or not hasattr(step, "__index__"):
        raise TypeError(f"eb.log takes a step that is a whole number, not {step!r}.")
    if not 0 <= operator.index(step) < 2**53:
        raise ValueError(f"eb.log takes a step from 0 to 2**53, not {step!r}.")
    return operator.index(step)


def _checked_value(name: str, value: Any, torch: Any) -> Any:
    """Returns a float, or a tensor of one element."""
    if torch and isinstance(value, torch.Tensor):
        if value.numel() != 1:
            raise ValueError(
                f"eb.log takes single numbers, and {name} has the shape {tuple(value.shape)}. Log its mean."
            )
        if not value.is_complex():
            return value
    elif isinstance(value, numbers.Real):
        return float(value)
    elif getattr(value, "size", None) == 1 and isinstance(value.item(), numbers.Real):  # NumPy's
        return float(value.item())
    raise TypeError(f"eb.log takes real numbers and scalar tensors, and {name} is a {type(value).__name__}.")


class _Log:
    """Adds the script's own values to the job's curves: `eb.log(step=step, accuracy=accuracy)`.

    A value is a number or a tensor of one element, which is read without waiting for the GPU. Names that are
    no identifiers go into a dictionary: `eb.log({"val/loss": loss})`. Without `step`, the values belong to
    the job's current step.
    """

    def __call__(
        self, values: Mapping[str, Any] | None = None, /, *, step: int | None = None, **named: Any
    ) -> None:
        if values is not None:
            if not isinstance(values, Mapping):
                raise TypeError(f"eb.log takes name=value, or a dictionary, not a {type(values).__name__}.")
            named = {**values, **named}
            own_step = named.pop("step", None)
            step = own_step if step is None else step
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_dynamo_compiling():
            for name, value in named.items():
                checked = _checked_value(name, value, torch).detach() if torch.is_tensor(value) else value
                setattr(left_by_compiled_code, LEFT_PREFIX + name, (step, checked))
            return
        checked = {_checked_name(name): _checked_value(name, value, torch) for name, value in named.items()}
        step = _checked_step(step)
        if probe := current_probe():
            probe.script_values.log(checked, step)

    def __reduce__(self) -> str:
        return "log"

    # `elasticboard.log` is also the package that reads and writes logs. Its names stay within reach.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name not in _MODULE_ATTRIBUTES:
            raise AttributeError(name)
        return getattr(importlib.import_module(_LOG_PACKAGE), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(importlib.import_module(_LOG_PACKAGE), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(importlib.import_module(_LOG_PACKAGE), name)

    def __dir__(self) -> list[str]:
        return dir(importlib.import_module(_LOG_PACKAGE))


log = _Log()
