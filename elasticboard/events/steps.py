"""How a worker's own count of steps relates to the script's."""

from elasticboard.events.base import Event


class StepNumbered(Event, frozen=True):
    """Rank 0 has learned the script's own number for its latest step."""

    rank: int
    counted: int  # the steps that this process had made by then
    step: int
    source: str  # `transformers`, `lightning` or `optimizer`

    def describe(self) -> str:
        source = {"transformers": "the Trainer", "lightning": "Lightning"}.get(self.source, "the optimizer")
        return f"The script is at step {self.step:,}, says {source}"
