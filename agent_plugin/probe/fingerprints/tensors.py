"""Takes small samples of tensors, and brings them to the host without waiting for a GPU."""

import sys
from collections.abc import Sequence
from math import cos, isfinite
from operator import mul
from typing import Any

from ..measuring.device_copies import DEVICE_TYPES
from ..measuring.meter import Meter

_IRRATIONAL = 2.399963  # radians; the cosines of its multiples are weights that never repeat
_LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ012345678"  # 61, a prime
NOT_FINITE = "!"

_weights: list[float] = []


def can_sample(tensor: Any) -> bool:
    """Whether it is an ordinary tensor with elements in memory. FSDP frees those of some."""
    torch = sys.modules["torch"]
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and (tensor.is_cpu or tensor.device.type in DEVICE_TYPES)
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_complex())
        and not (tensor.is_floating_point() and tensor.element_size() < 2)
        and tensor.numel() > 0
        and tensor.untyped_storage().nbytes() > 0
    )


def sample(tensor: Any, most: int) -> Any:
    """Returns up to `most` elements from all over a tensor. The result may be a view of it."""
    tensor = tensor.detach()
    if not tensor.is_contiguous():
        few = tuple(slice(None, None, max(1, size // 4)) for size in tensor.shape)
        return tensor[few].flatten()[:most]
    size = tensor.numel()
    if size <= most:
        return tensor.view(size)
    stride = (size // most - 1) | 1  # odd, so that it does not stay in one column
    return tensor.as_strided((most,), (stride,))


class HostCopy:
    """The elements of some one-dimensional tensors of one device, on their way to the host."""

    def __init__(self, meter: Meter, pieces: Sequence[Any]) -> None:
        self.values: list[float] = []  # empty until they have arrived, and for good if they cannot
        meter.read(sys.modules["torch"].cat(list(pieces)), self.values.extend)


def weighted(values: list[float]) -> list[float]:
    """Returns each element times a fixed number for its place, so that changes do not cancel in a sum."""
    if len(_weights) < len(values):
        _weights[:] = [cos(place * _IRRATIONAL) for place in range(len(values))]
    return list(map(mul, values, _weights))


def letter(number: float) -> str:
    """Returns one character that stands for a number."""
    return _LETTERS[hash(number) % len(_LETTERS)] if isfinite(number) else NOT_FINITE


def checksum(*items: object) -> int:
    """Returns a positive number that is equal, in any process, for items that print alike."""
    from zlib import crc32  # torch has imported it

    return crc32(repr(items).encode()) or 1
