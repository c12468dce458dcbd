"""Tells the monitor which GPUs this rank uses. It never initialises CUDA."""

import os
import sys
from typing import Any

from . import messages, torch_compat

LOCAL_RANK_VARIABLES = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
MAX_LOOKS = 60  # for a context, once CUDA is initialised; a call into the driver can hang with the GIL held


def initialised_cuda() -> Any:
    """Returns torch.cuda if the script has initialised it, else None."""
    is_initialized = getattr(cuda := sys.modules.get("torch.cuda"), "is_initialized", None)
    return cuda if is_initialized and is_initialized() else None


def _local_rank() -> int | None:
    values = (os.environ.get(name, "") for name in LOCAL_RANK_VARIABLES)
    return next((int(value) for value in values if value.isdecimal()), None)


class GpuFinder:
    """Looks until the rank has a CUDA context, and once more after its first step."""

    def __init__(self) -> None:
        self._told: messages.Gpus | None = None
        self._uuids: list[str] | None = None
        self._looks = 0
        self._is_final = False

    def news(self, has_stepped: bool) -> messages.Gpus | None:
        """Returns a message if it differs from the last one."""
        if cuda := initialised_cuda():
            if not self._is_final and (has_stepped or (not self._uuids and self._looks < MAX_LOOKS)):
                self._looks, self._is_final = self._looks + 1, has_stepped
                devices = torch_compat.devices_in_use(cuda)
                self._uuids = [str(cuda.get_device_properties(device).uuid) for device in devices] or None
        elif has_stepped and getattr(sys.modules.get("torch.version"), "cuda", None):
            self._uuids = []  # it could use a GPU, and trains without
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")  # the script may have set it
        message = messages.Gpus(type="gpus", visible=visible, local_rank=_local_rank(), uuids=self._uuids)
        if message == self._told:
            return None
        self._told = message
        return message


def allocator_figures(error: messages.Error) -> messages.Allocator | None:
    """Returns what torch holds on the rank's fullest GPU, if the error tells of a lack of memory."""
    text = error["message"].lower()
    if not ("out of memory" in text or "alloc_failed" in text) or not (cuda := initialised_cuda()):
        return None
    device = max(torch_compat.devices_in_use(cuda), key=cuda.memory_reserved, default=None)
    if device is None:
        return None
    allocated, reserved = cuda.memory_allocated(device), cuda.memory_reserved(device)
    return messages.Allocator(type="allocator", allocated=allocated, reserved=reserved)
