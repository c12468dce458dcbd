"""Implements `eb.on_save`, which checks the script's save function and passes it to the probe."""

import operator
import sys
from typing import TypeVar

from elasticboard.in_script.probe import current_probe

T = TypeVar("T")


def _is_hugging_face_trainer(item: object) -> bool:
    trainer = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    return trainer is not None and isinstance(item, trainer)


def on_save(save: T, *, step: int | None = None) -> T:
    """Has `save(step)` called between two steps before the workers are stopped, and returns `save`.

    Its argument is the job's count of finished optimizer steps. Call this on every rank, once the last
    checkpoint is loaded. `step` is the count at that moment, for a script whose checkpoint does not show it.
    A Trainer of Transformers may be given in place of a function, and then writes its usual checkpoint.
    """
    is_trainer = _is_hugging_face_trainer(save)
    if not callable(save) and not is_trainer:
        raise TypeError(f"on_save takes a function of the step, or a Trainer of Transformers, not {save!r}.")
    if step is not None and (isinstance(step, bool) or not hasattr(step, "__index__") or step < 0):
        raise ValueError(f"step is a count of finished steps, not {step!r}.")
    if probe := current_probe():
        probe.on_save(save, None if step is None else operator.index(step), is_trainer)
    return save
