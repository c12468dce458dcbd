"""Small real training scripts, healthy and faulty, for the demo, the tests and the benchmarks.

Each is a plain script that knows nothing of elasticboard. The right answers are kept in
benchmarks/answers.py, out of the product's sight.
"""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Scenario:
    script: str
    title: str
    nodes: int = 3
    nproc: int = 1
    max_restarts: int = 0
    elastic: bool = False

    @property
    def path(self) -> Path:
        return Path(__file__).with_name(f"{self.script}.py")


SCENARIOS = {
    "train": Scenario("train", "Healthy elastic training with checkpoints", max_restarts=10, elastic=True),
    "nan_skip": Scenario("nan_skip", "One rank skips backward on a NaN batch"),
}
