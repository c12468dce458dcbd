"""Keeps each rank's latest fingerprints for the node's pulse, with what its loss says of them."""

from collections import deque
from collections.abc import Iterable

from msgspec.structs import replace

from agent_plugin.monitor.silent.losses import Losses
from elasticboard.events import Fingerprint

IN_A_PULSE = 3  # positions; a reader that misses a pulse or two still gets each
KEPT = 8  # of each rank, so that one that is ahead still has what the others have just reached
LOSS_PATIENCE = 2.0  # seconds that a fingerprint waits for the losses of its steps


class Fingerprints:
    """One rank's."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, Fingerprint]] = deque(maxlen=KEPT)  # each with its arrival

    def add(self, fingerprint: Fingerprint, now: float) -> None:
        self._recent.append((now, fingerprint))

    def ready(self, rank: int, losses: Losses, now: float) -> list[Fingerprint]:
        """Returns those whose steps' losses have come, since a rank must not seem finite by being late."""
        recent = [
            item
            for arrival, item in list(self._recent)
            if not 0 < losses.step < item.step or now - arrival > LOSS_PATIENCE
        ]
        return [
            replace(
                item,
                ranks=(rank,),
                bad_loss_from=losses.bad_from,
                loss_exploded=losses.exploded,
                zero_gradients=item.zero_gradients and losses.is_far_from_zero,
            )
            for item in recent
        ]


def for_pulse(fingerprints: Iterable[Fingerprint]) -> tuple[Fingerprint, ...]:
    """Returns those of the latest positions, oldest first. Ranks that agree share one."""
    listed = list(fingerprints)
    positions = sorted({item.position for item in listed})[-IN_A_PULSE:]
    shared: dict[tuple[Fingerprint, bool], Fingerprint] = {}
    for item in listed:
        if item.position in positions:
            key = replace(item, ranks=(), batches=(), seconds=0.0, still_seconds=0.0), bool(item.batches)
            if known := shared.get(key):
                item = replace(known, ranks=known.ranks + item.ranks, batches=known.batches + item.batches)
            shared[key] = item
    return tuple(sorted(shared.values(), key=lambda item: item.position))
