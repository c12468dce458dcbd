"""Chooses the backward passes at which all ranks take a fingerprint, although they never confer.

A rank takes one at every multiple of a power of two. Ranks that choose different powers still meet at the
multiples of the larger.
"""

from math import ceil, log2

LEAST_APART = 1.0  # seconds between fingerprints
QUICK_PACE = 0.015  # seconds a step; quicker ones get fingerprints less often, and no check in each step
QUICK_APART = 1.5  # seconds between the fingerprints of such steps
WIDE_JOB = 256  # ranks; in a wider job they come half as often, since one node reads them all
TIME_SHARE = 0.002  # of the training thread's time that they may take; only a large model needs so much
ALWAYS_UNTIL = 3  # the first positions are all taken, since the pace is not known yet
LONGEST_STRIDE = 1 << 14


class Schedule:
    """Follows a rank's position in training: a pair of counts that is the same on all replicas.

    Steps alone would not do, since a rank may skip one or run an optimizer of its own. Every rank takes part
    in each of DDP's reductions, so those come first.
    """

    def __init__(self) -> None:
        self.reductions = 0  # backward passes in which DDP has averaged gradients
        self.local_steps = 0  # steps since the last of them
        self.pace = 0.0  # seconds from one position to the next; 0 until it is known
        self.next_is_due = True  # at the next position, if training goes on as it has
        # Until `reductions` has got here, a reduction needs no more than being counted there.
        self.calm_until = 0
        self._all_local_steps = 0
        self._stride = 1
        self._last: tuple[int, float] | None = None  # the moves and the time at the latest fingerprint

    @property
    def is_quick(self) -> bool:
        """Whether steps are too short to pay for a check in each, which takes about 25 microseconds."""
        return 0 < self.pace < QUICK_PACE

    @property
    def _moves(self) -> int:
        return self.reductions + self._all_local_steps

    def advance(self, reduces: bool) -> bool:
        """Counts a reduction of DDP's, or a step without one. Returns whether a fingerprint is due."""
        if reduces:
            self.reductions += 1
            self.local_steps = 0
        else:
            self.local_steps += 1
            self._all_local_steps += 1
        self._look_ahead()
        return (self.local_steps or self.reductions) % self._stride == 0 or self._moves <= ALWAYS_UNTIL

    def _look_ahead(self) -> None:
        count = self.local_steps or self.reductions
        ahead = 1 if self._moves < ALWAYS_UNTIL else self._stride - count % self._stride
        self.next_is_due = ahead == 1
        # The pass before a fingerprint prepares for its batch.
        self.calm_until = 0 if self.local_steps else count + ahead - 2

    def taken(self, now: float, cost: float, world_size: int) -> None:
        """Notes a fingerprint that took `cost` seconds, and chooses how far away the next one is."""
        last, self._last = self._last, (self._moves, now)
        if not last or self._moves == last[0]:
            return
        self.pace = max(1e-6, (now - last[1]) / (self._moves - last[0]))
        least = 2 * LEAST_APART if world_size > WIDE_JOB else QUICK_APART if self.is_quick else LEAST_APART
        apart = max(least, cost / TIME_SHARE)
        wanted = min(LONGEST_STRIDE, 1 << max(0, ceil(log2(apart / self.pace))))
        # The first fingerprints cost the most, and one quick step says little.
        self._stride = min(wanted, 4 * self._stride)
        self._look_ahead()
