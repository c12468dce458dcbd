"""Reads small tensors on a GPU without making the host wait.

A tensor is copied asynchronously into pinned memory that holds a marker, and has arrived once the marker is
gone. Asking a CUDA event instead would be a call into the driver, which can fail a graph capture, and can
block with the GIL held in just the hangs that the probe has to report.
"""

import ctypes
import sys
from _thread import allocate_lock
from collections import deque
from collections.abc import Callable
from typing import Any

SLOTS = 16_384  # numbers that may be on their way at once
MARKER = 0x7FF4_EB0A_4D00_0001  # the bits of a signalling NaN, which no arithmetic or conversion yields
DEVICE_TYPES = ("cuda", "xpu")  # ROCm is `cuda` too. On a lazy device such as XLA's, a copy would compile

Receiver = Callable[[list[float]], object]


def _pinned_slots() -> Any:
    torch = sys.modules["torch"]
    with torch.inference_mode(False):  # else it could be written to only in that mode
        return torch.empty(SLOTS, dtype=torch.float64, device="cpu", pin_memory=True)


class DeviceCopies:
    """The copies that are under way. They are delivered in the order in which they were begun."""

    def __init__(self) -> None:
        self._slots: Any = None  # a tensor; the next two are its memory
        self._numbers: Any = None
        self._bits: Any = None
        self._free = 0  # the slot after those of the latest copy
        self._under_way: deque[tuple[int, int, Receiver]] = deque()  # first slot, end, receiver
        self._beginning, self._delivering = allocate_lock(), allocate_lock()

    @property
    def busy(self) -> bool:
        return bool(self._under_way)

    def begin(self, tensor: Any, receiver: Receiver) -> bool:
        """Begins to copy a tensor. Returns False if there is no room, or its stream is being captured."""
        device_type = tensor.device.type
        if device_type not in DEVICE_TYPES:
            return False
        is_capturing = getattr(
            getattr(sys.modules["torch"], device_type), "is_current_stream_capturing", None
        )
        if (is_capturing and is_capturing()) or not self._beginning.acquire(blocking=False):
            return False
        try:
            if self._slots is None:
                slots = _pinned_slots()
                self._numbers = (ctypes.c_double * SLOTS).from_address(slots.data_ptr())
                self._bits = (ctypes.c_uint64 * SLOTS).from_address(slots.data_ptr())
                self._slots = slots
            size = tensor.numel()
            if (start := self._room_for(size)) is None:
                return False
            end = start + size
            self._bits[start:end] = [MARKER] * size
            flat = tensor.detach() if tensor.dim() < 2 else tensor.detach().reshape(-1)
            self._slots[start:end].copy_(flat, non_blocking=True)
            self._free = end
            self._under_way.append((start, end, receiver))
            return True
        finally:
            self._beginning.release()

    def after_all(self, call: Callable[[], object]) -> None:
        """Makes the call once all copies so far have been delivered."""
        self._under_way.append((self._free, self._free, lambda _: call()))

    def _room_for(self, size: int) -> int | None:
        """Returns the first of so many free slots in a row."""
        try:
            oldest = self._under_way[0][0]
        except IndexError:  # another thread may deliver the last one at any moment
            return 0 if size <= SLOTS else None
        if self._free < oldest:
            return self._free if self._free + size < oldest else None
        if self._free + size <= SLOTS:
            return self._free
        return 0 if size < oldest else None

    def deliver(self) -> None:
        """Gives the receivers what has arrived. It calls nothing of torch's."""
        if not self._delivering.acquire(blocking=False):
            return
        try:
            while self._under_way:
                start, end, receiver = self._under_way[0]
                if end > start and MARKER in self._bits[start:end]:
                    return
                numbers = self._numbers[start:end] if end > start else []
                try:
                    receiver(numbers)
                finally:
                    self._under_way.popleft()
        finally:
            self._delivering.release()
