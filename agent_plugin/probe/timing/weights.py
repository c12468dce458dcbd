"""Makes up for the samples of the stack that cannot be taken while the training thread holds the GIL.

A long call into C, such as `sorted` or `json.dumps`, lets only one sample through, at its end. Counted once,
that call would seem short, and its time would be blamed on the lines that release the GIL.
"""

from ..frames import Place


class SampleWeights:
    def __init__(self) -> None:
        self._last_held: dict[Place, float] = {}

    def weigh(self, place: Place, held: float, seconds_apart: float) -> int:
        """Returns how many samples one stands for, if it has waited `held` seconds for the line at `place`.

        A wait counts for at most twice the one before it at that line, so that a single long call is not
        taken for a lasting loss.
        """
        if held < seconds_apart:
            return 1
        counted = min(held, 2 * self._last_held.get(place, 0.0))
        self._last_held[place] = held
        return 1 + int(counted / seconds_apart)
