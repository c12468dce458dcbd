"""Takes a fingerprint of the tensors that a data-parallel model is given in one step."""

import sys
from collections.abc import Iterator, Mapping
from itertools import islice
from math import isfinite
from typing import Any

from .. import torch_compat
from ..measuring.meter import Meter
from .tensors import HostCopy, can_sample, checksum, sample, weighted

MOST_TENSORS = 8
ELEMENTS = 128  # of each; enough to get past padding and a black background
DEEPEST = 3  # levels of lists and dictionaries
WIDEST = 16  # items of each


def _tensors(item: Any, depth: int = 0) -> Iterator[Any]:
    """Yields the tensors in an argument."""
    if isinstance(item, sys.modules["torch"].Tensor):
        if can_sample(item):
            yield item
        return
    children: Any = ()
    if isinstance(item, dict):
        children = dict.values(item)
    elif isinstance(item, list | tuple):
        children = item
    elif isinstance(item, Mapping) or hasattr(type(item), "__dataclass_fields__"):  # as BatchEncoding
        children = getattr(item, "__dict__", {}).values()
    for child in islice(children, WIDEST if depth <= DEEPEST else 0):
        yield from _tensors(child, depth + 1)


class Batch:
    """The samples of the inputs of the forward passes that lead to one backward pass."""

    def __init__(self, meter: Meter, generator_before: bytes) -> None:
        self._meter = meter
        self._generator_before = generator_before  # the host's, when the previous backward pass began
        self._copies: list[HostCopy] = []
        self.is_noise = False  # the script has drawn a random number for each element of the first input

    def add(self, arguments: tuple[Any, ...]) -> None:
        for tensor in islice(_tensors(arguments), MOST_TENSORS - len(self._copies)):
            if not self._copies:
                draws = torch_compat.draws_since(self._generator_before)
                self.is_noise = draws is None or draws >= tensor.numel()
            self._copies.append(HostCopy(self._meter, [sample(tensor, ELEMENTS)]))

    def fingerprint(self) -> int:
        """Returns a checksum of the samples, or 0 unless all have arrived."""
        if not self._copies or not all(copy.values for copy in self._copies):
            return 0
        return checksum([sum(filter(isfinite, weighted(copy.values))) for copy in self._copies])
