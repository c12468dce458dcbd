"""Observes the steps and checkpoint folders of Transformers' Trainer, and Lightning's steps.

This file has every name of those two that the probe uses.
"""

import os
from types import ModuleType
from typing import Any

from .channel import Channel
from .checkpoints import Checkpoints
from .steps import Steps
from .wrapping import Finish, observe

TRAINER_CALLBACKS = "transformers.trainer_callback"
TRAINER = "transformers.trainer"
LIGHTNING = ("lightning.pytorch.trainer.call", "pytorch_lightning.trainer.call")


def watch_trainer_steps(module: ModuleType, steps: Steps, channel: Channel) -> None:
    def began(_handler: object, _arguments: object, state: Any, *_: object, **__: object) -> None:
        steps.framework_began(state.global_step, "transformers")

    def stepped(_handler: object, _arguments: object, state: Any, *_: object, **__: object) -> Finish | None:
        return steps.framework_stepped(state.global_step)

    def ended(*_: object, **__: object) -> None:
        steps.framework_ended()

    observe(module.CallbackHandler, "on_train_begin", began, channel)
    observe(module.CallbackHandler, "on_step_end", stepped, channel)
    observe(module.CallbackHandler, "on_train_end", ended, channel)


def watch_trainer_saves(module: ModuleType, checkpoints: Checkpoints, channel: Channel) -> None:
    """Counts the Trainer's whole `_save_checkpoint` as one save.

    The Trainer cannot resume without the JSON file that it writes last.
    """

    def saving(trainer: Any, model: object = None, trial: object = None, **_: object) -> Finish | None:
        folder = os.path.join(trainer._get_output_dir(trial), f"checkpoint-{trainer.state.global_step}")
        return checkpoints.note_folder_save("transformers", folder)

    observe(module.Trainer, "_save_checkpoint", saving, channel)


def save_trainer(trainer: Any, _step: int) -> None:
    """Has the Trainer write the checkpoint that it would write at one of its `save_steps`."""
    trainer._save_checkpoint(trainer.model_wrapped, trainer._trial)


def watch_lightning(module: ModuleType, steps: Steps, channel: Channel) -> None:
    def calling(trainer: Any, hook_name: str, *_: object, **__: object) -> Finish | None:
        if hook_name == "on_train_batch_end":
            return steps.framework_stepped(trainer.global_step)
        if hook_name == "on_train_start":
            steps.framework_began(trainer.global_step, "lightning")
        elif hook_name in ("on_train_end", "on_exception"):
            steps.framework_ended()
        return None

    observe(module, "_call_callback_hooks", calling, channel)
