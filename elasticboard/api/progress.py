"""Prints one line on how a job is doing while somebody waits for it."""

import sys

from elasticboard.api import cells
from elasticboard.events import Kind
from elasticboard.events.text import plural, printable
from elasticboard.reading.feed import Moment
from elasticboard.state import current_step


def summary(moment: Moment) -> str:
    """Returns one line on the job's state and its most important unresolved finding."""
    job = moment.job
    text = f"{job.name}: {moment.state}"
    if job.round:
        text += f", version {job.round_number}, {plural(job.world_size, 'rank')}, step {current_step(job):,}"
    trouble = next((item.summary for item in moment.findings if item.stands and item.severity != "info"), "")
    trouble = trouble or next((item.summary for item in moment.findings if item.kind == Kind.NODE_QUEUED), "")
    return printable(f"{text}. {trouble}".strip())


class Progress:
    """Prints a job's progress while somebody waits.

    It rewrites its line in a notebook. Elsewhere workers print too, so each change of state gets a line.
    """

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._in_place = cells.current_run() is not None
        self._shown: object = None
        self._width = 0

    def update(self, moment: Moment) -> None:
        line = summary(moment)
        news = line if self._in_place else (moment.state, moment.job.round_number)
        if not self._enabled or news == self._shown:
            return
        self._shown = news
        if self._in_place:
            line = line.replace("\n", " ")
            print("\r" + line.ljust(self._width), end="", flush=True)
            self._width = len(line)
        else:
            print(line, file=sys.stderr, flush=True)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._width:
            print()
