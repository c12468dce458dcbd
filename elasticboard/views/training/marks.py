"""What is marked across the curves: restarts, saves, findings, and the steps that were redone."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise

from elasticboard.events.text import plural
from elasticboard.state import Job, Round, checkpoint_sets, job_step
from elasticboard.views.training.charts import Mark, Span
from elasticboard.views.training.lines import Lines, resumed_steps

MARKS = 200  # of each kind, the latest; more would hide the lines
LABELLED_APART = 0.03  # of the axis, between restarts that both have room for their label


@dataclass(frozen=True)
class Restart:
    """A round that has gone on with the training of an earlier one."""

    before: Round
    round: Round
    reached: int  # the job's step at the end of `before`
    resumed: int  # and at the start of `round`

    @property
    def lost(self) -> int:
        return max(0, self.reached - self.resumed)

    def describe(self) -> str:
        text = f"Restart into v{self.round.number}, from step {self.resumed:,}"
        text += f", {plural(self.lost, 'step')} lost" if self.lost else ""
        ending = self.before.ending
        return f"{text}: {ending.detail}" if ending and ending.detail else text


def restarts(job: Job) -> list[Restart]:
    """Returns the restarts after which a step was made, oldest first."""
    resumed = resumed_steps(job)
    return [
        Restart(before, round, job_step(job, before, before.steps), resumed[round.number])
        for before, round in pairwise(round for round in job.rounds if round.number in resumed)
    ]


def redone(lines: Lines) -> tuple[Span, ...]:
    """Returns the stretches of the axis in which steps were made for a second time."""
    job, spans = lines.moment.job, []
    for item in restarts(job)[-MARKS:]:
        last = min(item.reached, job_step(job, item.round, item.round.steps))
        start: float | None = item.resumed
        end: float | None = last
        if lines.by_time:
            start, end = (lines.time_at(item.round.number, step) for step in (item.resumed, last))
        if item.lost and start is not None and end is not None:
            spans.append((start, end))
    return tuple(spans)


def _restart_marks(lines: Lines, length: float) -> Iterator[Mark]:
    labelled: list[float] = []
    for item in reversed(restarts(lines.moment.job)[-MARKS:]):
        x = item.round.started if lines.by_time else item.resumed
        has_room = all(abs(x - other) > LABELLED_APART * length for other in labelled)
        if has_room:
            labelled.append(x)
        yield Mark(x, "restart", item.describe(), f"v{item.round.number}" if has_room else "")


def _save_marks(lines: Lines, zoom: Span | None) -> list[Mark]:
    saves = (item for item in checkpoint_sets(lines.moment.job) if not item.inherited)
    marks = (
        Mark(
            item.began if lines.by_time else item.step, "save", f"Save at step {item.step:,} ({item.status})"
        )
        for item in saves
    )
    in_view = (mark for mark in marks if not zoom or zoom[0] <= mark.x <= zoom[1])
    return list(islice(in_view, MARKS))[::-1]


def _finding_marks(lines: Lines) -> Iterator[Mark]:
    for finding in lines.moment.findings[:MARKS]:
        if finding.severity != "info" and finding.time:
            x = finding.time if lines.by_time else lines.step_at(finding.round, finding.time)
            if x is not None:
                yield Mark(x if lines.by_time else round(x), finding.severity, finding.summary)


def marks(lines: Lines, whole: Span, zoom: Span | None) -> tuple[Mark, ...]:
    """Returns the marks. The saves come last, since they are what a running job adds."""
    start, end = zoom or whole
    return *_restart_marks(lines, end - start), *_finding_marks(lines), *_save_marks(lines, zoom)
