"""What a comparison of two jobs has found. `elasticboard compare --json` prints these fields."""

from collections.abc import Iterator
from html import escape
from typing import Literal

from msgspec import Struct

from elasticboard.events.text import format_duration, printable

Topic = Literal["version", "setting", "flag", "environment", "hardware", "nodes"]
Verdict = Literal["slower", "faster", "same", "unclear", "unknown"]
Row = tuple[str, str, str]  # a label, and the two jobs' values

MISSING = "-"


class Estimate(Struct, frozen=True):
    """Seconds in a step: the median over some stretches of the job, and their quartiles."""

    seconds: float
    low: float
    high: float
    stretches: int


class SlowRanks(Struct, frozen=True):
    """Ranks that the others of their job have waited for."""

    ranks: list[int]
    nodes: list[str]
    phase: str = ""  # in which they take longer; empty where only a straggler finding tells of them
    seconds: float | None = None  # by which they do, in each step
    place: str = ""  # such as `train.py:31`


class Figures(Struct, frozen=True, kw_only=True):
    """One job's side of a comparison."""

    job: str
    world_size: int  # with which it has made the most steps; the step time and its phases are of those
    nodes: int
    steps: int  # made in all its rounds
    step_time: Estimate | None
    phases: dict[str, Estimate]  # as the mean over the ranks; empty where they were not measured
    slow_ranks: list[SlowRanks]
    seconds: dict[str, float]  # the wall time by what it went into, as in `elasticboard status`
    pauses: (
        float  # seconds of its "evaluation and other" that came before its latest step, so without its exit
    )
    saves: int  # checkpoints
    restarts: int  # rounds after the first
    goodput: float | None


class Reason(Struct, frozen=True):
    """One way in which the second job spends more or less time than the first."""

    part: str  # `phase/data`, `slow ranks`, `saves`, `stalls`, `restarts` or `pauses`
    seconds: float | None  # for each step; negative where the second job spends less
    text: str


class Difference(Struct, frozen=True):
    topic: Topic
    name: str
    first: str
    second: str


def format_step(seconds: float) -> str:
    """Like `format_duration`, with the further digit that two step times may differ in."""
    if seconds < 0.09995:
        return f"{seconds * 1000:.1f} ms"
    return f"{seconds:.2f} s" if 0.9995 <= seconds < 100 else format_duration(seconds)


def _with_range(estimate: Estimate | None) -> str:
    if not estimate:
        return MISSING
    spread = (
        f" ({format_step(estimate.low)} to {format_step(estimate.high)})" if estimate.stretches > 1 else ""
    )
    return format_step(estimate.seconds) + spread


def _aligned(rows: list[Row]) -> list[str]:
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


class Comparison(Struct, frozen=True, kw_only=True):
    """The second job against the first."""

    # Of the step time. "unclear": it differs, by no more than it varies. "unknown": a job has none.
    verdict: Verdict
    ratio: float | None  # the second job's step time over the first's
    summary: str
    reasons: list[Reason]  # the costliest first
    differences: list[Difference]
    notes: list[str]  # what limits the comparison
    first: Figures
    second: Figures

    def figure_rows(self) -> list[Row]:
        """Returns the two jobs' figures side by side, as text."""
        return [row for row in self._figure_rows() if row[1:] != (MISSING, MISSING)]

    def _figure_rows(self) -> Iterator[Row]:
        one, other = self.first, self.second
        yield "step time", _with_range(one.step_time), _with_range(other.step_time)
        for name in {**one.phases, **other.phases}:
            first, second = (
                format_step(side.phases[name].seconds) if name in side.phases else MISSING
                for side in (one, other)
            )
            yield f"  {name}", first, second
        for name in ("world_size", "nodes", "steps", "saves", "restarts"):
            yield name.replace("_", " "), f"{getattr(one, name):,}", f"{getattr(other, name):,}"
        first, second = (MISSING if side.goodput is None else f"{side.goodput:.0%}" for side in (one, other))
        yield "goodput", first, second
        for name in one.seconds:
            first, second = (
                format_duration(side.seconds[name]) if side.seconds[name] >= 0.05 else MISSING
                for side in (one, other)
            )
            yield f"time: {name}", first, second

    def __str__(self) -> str:
        lines = [f"A  {self.first.job}", f"B  {self.second.job}", "", self.summary]
        lines += [f"  {'' if index else 'Why':<4} {item.text}" for index, item in enumerate(self.reasons)]
        lines += [f"  {'' if index else 'Note':<4} {note}" for index, note in enumerate(self.notes)]
        lines += ["", *_aligned([("", "A", "B"), *self.figure_rows()]), ""]
        if self.differences:
            rows = [(f"{item.topic}: {item.name}", item.first, item.second) for item in self.differences]
            lines += ["What differs:", *_aligned([("", "A", "B"), *rows])]
        else:
            lines.append(
                "Nothing that was recorded differs in versions, settings, flags, environment or nodes."
            )
        return "\n".join(printable(line.replace("\n", " ")) for line in lines)

    def _repr_html_(self) -> str:
        return f'<pre style="white-space:pre-wrap">{escape(str(self))}</pre>'
