"""Turns a sample of each trained parameter into one number, and one letter for each part of the model."""

from math import hypot, isfinite
from typing import NamedTuple

from ..measuring.meter import Meter
from .models import Trained
from .tensors import HostCopy, letter, sample, weighted

ELEMENTS = 32  # of each parameter, at most
ELEMENTS_IN_ALL = 4_096
MOST_PARTS = 48  # in a model with more parameters, neighbours share a letter


def part_of(index: int, parameters: int) -> int:
    return index * min(parameters, MOST_PARTS) // parameters


def part_names(names: list[str]) -> list[str]:
    """Returns a name for each part: its parameter's, or those of its first and last."""
    parts: dict[int, list[str]] = {}
    for index, name in enumerate(names):
        parts.setdefault(part_of(index, len(names)), []).append(name)
    return [own[0] if len(own) == 1 else f"{own[0]} to {own[-1]}" for own in parts.values()]


class Digest(NamedTuple):
    number: float | None  # about 1 in size, and close for close weights; None if some are not finite
    letters: str
    sums: list[float]  # of each part, and last of what is trained beside the model


class Weights:
    """The samples of a rank's weights, on their way to the host."""

    def __init__(self, meter: Meter, trained: Trained) -> None:
        device, count = trained.tensors[0].device, len(trained.tensors)
        self._parts = min(count, MOST_PARTS)
        each = min(ELEMENTS, ELEMENTS_IN_ALL // count)
        pieces, self._owners = [], []
        for index, tensor in enumerate(trained.tensors + trained.outside):
            if tensor.device == device:
                pieces.append(sample(tensor, each))
                self._owners.append(part_of(index, count) if index < count else self._parts)
        self._lengths = [piece.numel() for piece in pieces]
        self.copy = HostCopy(meter, pieces)
        # A step changes only a few rows of an embedding table, which a sample would miss.
        self.shows_any_step = len(pieces) >= 4 or any(
            tensor.dim() < 2 or tensor.numel() <= ELEMENTS for tensor in trained.tensors
        )

    def digest(self) -> Digest:
        values = self.copy.values
        products = weighted(values)
        sums, start, own = [0.0] * (self._parts + 1), 0, 0
        for owner, length in zip(self._owners, self._lengths, strict=True):
            sums[owner] += sum(products[start : start + length])
            start += length
            own = start if owner < self._parts else own
        size = hypot(*values[:own])
        number = sum(sums[:-1]) / size if size else 0.0
        return Digest(number if isfinite(number) else None, "".join(map(letter, sums[:-1])), sums)
