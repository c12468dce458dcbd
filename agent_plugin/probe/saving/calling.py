"""Calls the script's save function once, and keeps a journal of the files that it changes."""

import contextlib
import os
import sys
from collections.abc import Callable
from time import monotonic
from typing import Any, NamedTuple

from .. import torch_compat
from ..paths import modified
from .journal import Journal
from .rank_zero import NeedsPeers
from .swapping import swapped

MAX_FILES = 16  # that are reported of one rank, by which the next round knows what it has loaded


class Called(NamedTuple):
    trouble: str  # empty if the function has succeeded
    duration: float  # seconds
    files: dict[str, float]  # with the times of their last change


def _wait_for(result: Any) -> None:
    """Waits for a save that goes on in the background, if the function has returned its future."""
    future = getattr(result, "upload_completion", result)
    if hasattr(future, "add_done_callback") and hasattr(future, "result"):
        future.result()


def _files_at(path: str) -> list[str]:
    """Returns a file, or the files in a folder that has been renamed into its place."""
    return [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names] or [path]


def call(function: Callable[[], object], journal: Journal) -> Called:
    """Calls the function. What it raises is printed and returned, and never reaches the script."""
    began, trouble = monotonic(), ""
    with contextlib.ExitStack() as undo:
        serialization, safetensors = sys.modules["torch.serialization"], sys.modules.get("safetensors.torch")
        undo.enter_context(swapped(serialization, torch_compat.OPEN_ZIP_WRITER, journal.staging_writer))
        undo.enter_context(swapped(safetensors, "serialize_file", journal.staging_call))
        try:
            _wait_for(function())
        except NeedsPeers as error:
            trouble = f"the save function calls a collective ({error}), so it needs all ranks"
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # torch.distributed.checkpoint's own is no Exception
            headline = str(error).strip().partition("\n")[0][:300]
            trouble = f"the save function raised {type(error).__name__}: {headline}".removesuffix(": ")
            sys.__excepthook__(type(error), error, error.__traceback__)
    written = [file for path in journal.written for file in _files_at(path)]
    files = {path: modified(path) for path in written[-MAX_FILES:]}
    return Called(trouble, monotonic() - began, files)
