"""Remembers what a rank's earlier fingerprints say of its latest."""

from typing import Any

from .schedule import ALWAYS_UNTIL
from .tensors import checksum
from .weights import Digest

Fields = dict[str, Any]  # of one of the log's records


class WeightHistory:
    """Knows since when the weights have stood still, when they were last finite, and how they began."""

    def __init__(self) -> None:
        self._early: list[list[float]] = []  # the sums of the first fingerprints
        self._sums: list[float] = []
        self._since = 0, 0.0  # the step and the seconds at which these sums were first seen
        self._has_changed = False
        self._finite_at = 0
        self.is_still = False

    def add(self, digest: Digest, step: int, seconds: float) -> Fields:
        self.is_still = digest.sums == self._sums
        if not self.is_still:
            self._has_changed = bool(self._sums)
            self._sums, self._since = digest.sums, (step, seconds)
        if len(self._early) < ALWAYS_UNTIL:
            self._early.append(digest.sums)
        fields: Fields = {"parts": digest.letters}
        if digest.number is None:
            return fields | {"finite_at": self._finite_at}
        self._finite_at = step
        fields["weights"] = round(digest.number, 9)
        if self.is_still:
            fields["still_steps"] = step - self._since[0]
            fields["still_seconds"] = round(seconds - self._since[1], 1)
            fields["has_changed"] = self._has_changed
        return fields

    def replicas(self, layout: int) -> int:
        """Returns a number that is equal on ranks whose first steps have changed the same weights alike."""
        if len(self._early) < ALWAYS_UNTIL or self._early[0] == self._early[-1]:
            return 0
        return checksum(layout, [[f"{total:.9g}" for total in sums] for sums in self._early])
