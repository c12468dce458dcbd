"""Sums over a stretch of timed steps, from which their means and spreads follow."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from agent_plugin.monitor.messages import TimedStep
from agent_plugin.monitor.timing.cpu_waits import CpuUse
from agent_plugin.probe.frames import Place
from agent_plugin.probe.messages import Phase
from elasticboard.events.timing import Part

# What is summed for each step: seconds, but for "size", which is that of the model's inputs. "loader" is the
# time for data where that was measured, and "data" also where it was estimated.
Column = Literal[Part, "step", "compute", "data", "loader", "size"]
_INDEX = {name: index for index, name in enumerate(get_args(Column))}

CROWDED_DELAY = 0.15  # of a thread's running time; one that waits longer for a CPU is on a busy machine
NO_DELAY = 0.01  # of all the time; waking up takes so much on an idle machine
DELAY_MARGIN = 1.25  # the delay is counted over all steps, and the timed ones may have had more of it
# Of a step. A delay up to this that both sides of a comparison have does not explain their difference. A
# longer one varies too much in where it falls.
MOST_SHARED_DELAY = 0.05
EVEN_INPUTS = 0.03  # of their mean size, by which batches may vary and still count as equal

Lines = Counter[tuple[Phase, Place | None]]


def _row(step: TimedStep) -> tuple[float, ...]:
    """Returns a step's values in the order of `Column`."""
    data, forward, backward, waiting, optimizer, collecting, _, other = step.seconds
    parts = (data + other, forward, backward, optimizer, collecting, waiting)
    loader = data if step.has_loader else 0.0
    return *parts, sum(parts), forward + backward + optimizer, data, loader, step.input_size


@dataclass(frozen=True)
class Stretch:
    first_step: int
    began: float  # these two by the host's monotonic clock
    ended: float
    count: int  # of timed steps
    seconds: float  # that these stand for, with the steps between them that were not timed
    sums: list[float]
    squares: list[float]
    least: list[float]
    cpu_seconds: list[float]  # each share of `CpuUse`, times `seconds`
    lines: Lines

    @classmethod
    def of(cls, steps: Sequence[TimedStep], cpu: CpuUse, lines: Lines) -> "Stretch":
        columns = list(zip(*map(_row, steps), strict=True))
        seconds = sum(columns[_INDEX["step"]]) + sum(step.untimed.training for step in steps)
        return cls(
            first_step=steps[0].step,
            began=steps[0].ended - sum(steps[0].seconds),
            ended=steps[-1].ended,
            count=len(steps),
            seconds=seconds,
            sums=list(map(sum, columns)),
            squares=[sum(value * value for value in column) for column in columns],
            least=list(map(min, columns)),
            cpu_seconds=[share * seconds for share in cpu],
            lines=lines,
        )

    @classmethod
    def joined(cls, parts: Sequence["Stretch"], with_lines: bool = False) -> "Stretch":
        """Returns the sums over several stretches. Their lines cost the most, so they are added on demand."""
        lines: Lines = Counter()
        for part in parts if with_lines else ():
            lines.update(part.lines)
        return cls(
            first_step=parts[0].first_step,
            began=parts[0].began,
            ended=parts[-1].ended,
            count=sum(part.count for part in parts),
            seconds=sum(part.seconds for part in parts),
            sums=list(map(sum, zip(*(part.sums for part in parts), strict=True))),
            squares=list(map(sum, zip(*(part.squares for part in parts), strict=True))),
            least=list(map(min, zip(*(part.least for part in parts), strict=True))),
            cpu_seconds=list(map(sum, zip(*(part.cpu_seconds for part in parts), strict=True))),
            lines=lines,
        )

    def total(self, column: Column) -> float:
        return self.sums[_INDEX[column]]

    def mean(self, column: Column) -> float:
        return self.sums[_INDEX[column]] / self.count

    def shortest(self, column: Column) -> float:
        return self.least[_INDEX[column]]

    def variance(self, column: Column) -> float:
        mean_square = self.squares[_INDEX[column]] / self.count
        return max(0.0, mean_square - self.mean(column) ** 2) * self.count / max(1, self.count - 1)

    def error(self, column: Column) -> float:
        """Returns the standard error of the mean."""
        return float((self.variance(column) / self.count) ** 0.5)

    @property
    def batches_vary(self) -> bool:
        return bool(self.variance("size") ** 0.5 > EVEN_INPUTS * self.mean("size"))

    @property
    def cpu(self) -> CpuUse:
        return CpuUse(*(spent / self.seconds for spent in self.cpu_seconds))

    @property
    def running(self) -> float:
        """The seconds of a step for which the training thread had a CPU."""
        return self.cpu.running * self.mean("step")

    @property
    def delay(self) -> float:
        """The most seconds of a step's own work that can have been lost in waiting for a CPU."""
        return max(DELAY_MARGIN * self.cpu.delayed, self.cpu.helper_delayed) * self.mean("step")

    @property
    def is_crowded(self) -> bool:
        """Whether the rank had to share its CPUs. It then also runs slower while it has one."""
        cpu = self.cpu
        of_others = max(cpu.helper_delayed, cpu.network_delayed)
        return cpu.delayed > max(NO_DELAY, CROWDED_DELAY * cpu.running) or of_others > CROWDED_DELAY
