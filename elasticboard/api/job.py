"""Provides `Job`, which reads any job in a log, live or finished."""

import datetime
import operator
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, get_args

from elasticboard.api.handle import Handle
from elasticboard.comparison import Comparison, compare_moments
from elasticboard.diagnosis import JobState
from elasticboard.events import Finding
from elasticboard.events.base import LATEST_TIME
from elasticboard.listing import Listing, Only, matching
from elasticboard.log import LogError
from elasticboard.reading.feed import Feed
from elasticboard.reading.naming import open_named
from elasticboard.reading.output import OutputCursor, Pattern, check_choice
from elasticboard.reading.sources import Sources, open_sources
from elasticboard.state import current_step, goodput, last_good_checkpoint, skipped_steps

if TYPE_CHECKING:
    from pandas import DataFrame


class Findings(list[Finding]):
    """A list of findings, the most important first."""

    def __str__(self) -> str:
        return "\n\n".join(map(str, self)) or "No findings."

    def _repr_html_(self) -> str:
        return "".join(finding._repr_html_() for finding in self) or "<p>No findings.</p>"


class GoodCheckpoint(NamedTuple):
    """A checkpoint whose files are all complete."""

    path: str  # its folder, or else its main file
    step: int


class Job(Handle):
    """One job of a log. Every property and method reads what is new in the log first."""

    @property
    def id(self) -> str:
        return self._feed.job_id

    @property
    def name(self) -> str:
        return self._moment().job.name

    @property
    def state(self) -> JobState:
        return self._moment().state

    @property
    def round(self) -> int:
        """The rendezvous version; 0 before the first."""
        return self._moment().job.round_number

    @property
    def world_size(self) -> int:
        return self._moment().job.world_size

    @property
    def step(self) -> int:
        """The script's step, counted across restarts."""
        return current_step(self._moment().job)

    @property
    def skipped_steps(self) -> int:
        """How many steps GradScaler has skipped."""
        return skipped_steps(self._moment().job)

    @property
    def last_checkpoint(self) -> GoodCheckpoint | None:
        """The newest checkpoint whose files are all complete."""
        good = last_good_checkpoint(self._moment().job)
        return GoodCheckpoint(good[0].path, good[1]) if good else None

    @property
    def goodput(self) -> float | None:
        """The share of the job's wall time in steps that were kept; None before the first step."""
        return goodput(self._moment().job)

    def diagnose(self) -> Findings:
        """Returns the job's findings, the most important first."""
        return Findings(self._moment().findings)

    def at(self, time: datetime.datetime | float) -> "Job":
        """Returns the job as it was at a time.

        That is a datetime, such as a DataFrame holds, or seconds since the epoch.
        """
        seconds = time.timestamp() if isinstance(time, datetime.datetime) else float(time)
        started = self._feed.refresh().job.started
        if not started - 0.001 <= seconds < LATEST_TIME:
            began = datetime.datetime.fromtimestamp(started, datetime.timezone.utc)
            raise ValueError(
                f"{time} is not a time in this job, which began at {began:%Y-%m-%d %H:%M:%S} UTC."
            )
        return Job(self._feed, seconds, self._owner)

    def events(self) -> "DataFrame":
        """Returns a row for each event; `data` holds the fields that its kind has."""
        from elasticboard.api import frames

        return frames.events(self._complete_moment("events").job)

    def ranks(self, round: int | None = None) -> "DataFrame":
        """Returns the rank map with each rank's state and load, of the latest round or the given one."""
        from elasticboard.api import frames

        moment = self._moment() if round is None else self._moment().with_round(round)
        rounds = moment.job.rounds
        chosen = rounds[-1:] if round is None else [item for item in rounds if item.number == round]
        if round is not None and not chosen:
            raise ValueError(f"There is no round {round!r}. The job has had {len(rounds)}, counted from 1.")
        return frames.ranks(moment, chosen)

    def rounds(self) -> "DataFrame":
        """Returns a row for each completed rendezvous."""
        from elasticboard.api import frames

        return frames.rounds(self._moment().job)

    def checkpoints(self) -> "DataFrame":
        """Returns a row for each save and load, with the `checkpoint` that it is in and its `status`."""
        from elasticboard.api import frames

        return frames.checkpoints(self._complete_moment("events").job)

    def time_split(self) -> "DataFrame":
        """Returns a row for each part of the wall time: training, saves, start-up and so on. They add up."""
        from elasticboard.api import frames

        return frames.time_split(self._moment().job)

    def incidents(self) -> "DataFrame":
        """Returns a row for each interruption, with where its seconds went."""
        from elasticboard.api import frames

        return frames.incidents(self._moment().job)

    def pulses(self) -> "DataFrame":
        """Returns each rank's step and load over time, as far as the log keeps them."""
        from elasticboard.api import frames

        return frames.pulses(self._complete_moment("all").job)

    def health(self) -> "DataFrame":
        """Returns a row for each figure of each node's host, GPUs and ports, over time."""
        from elasticboard.api import frames

        return frames.health(self._complete_moment("all").job)

    def metrics(self, name: str | None = None, rank: int | None = None) -> "DataFrame":
        """Returns a row for each measured value, such as a rank's loss at a step, that the log has kept.

        Steps are the job's own, so those that were redone after a restart appear in two rounds.
        """
        from elasticboard.api import frames

        if name is not None and not isinstance(name, str):
            raise TypeError(f"name is that of a measurement, such as 'loss', not {name!r}.")
        if rank is not None and not hasattr(rank, "__index__"):
            raise TypeError(f"rank is a rank's number, not {rank!r}.")
        values = self._moment().measured(None if rank is None else [rank], name or "")
        return frames.metrics(item for item in values if name in (None, item.name))

    def logs(
        self, rank: int | None = None, round: int | None = None, grep: str | re.Pattern[str] | None = None
    ) -> "DataFrame":
        """Returns a row for each line that the workers have printed: time, round, rank, stream and text.

        By default that is every rank in every round. `grep` is a regular expression that a line must hold.
        """
        from elasticboard.api import frames

        rank, round = (None if number is None else operator.index(number) for number in (rank, round))
        moment = self._moment() if round is None else self._moment().with_round(round)
        check_choice(moment.job, rank, round)
        cursor = OutputCursor(moment.output.folder, rank, round, None if grep is None else Pattern(grep))
        lines = cursor.read(moment.job)
        return frames.logs(line for line in lines if self._past is None or line.time <= self._past)

    def phases(self, rank: int | None = None) -> "DataFrame":
        """Returns where the ranks' steps have spent their time, in seconds, with a column for each phase.

        The phases of a row add up to its `step_time`. For quick steps and long jobs, a row is the mean over
        several steps: `steps` says how many, and `step` is the last of them.
        """
        from elasticboard.api import frames
        from elasticboard.reading.phases import PREFIX, step_phases

        if rank is not None and not hasattr(rank, "__index__"):
            raise TypeError(f"rank is a rank's number, not {rank!r}.")
        return frames.phases(step_phases(self._moment().measured(None if rank is None else [rank], PREFIX)))

    def report(self, path: str | os.PathLike[str]) -> Path:
        """Write one self-contained HTML file."""
        from elasticboard.views.report import report

        Path(path).write_text(report(self._moment()), encoding="utf-8")
        return Path(path)


def open(source: Sources | None = None, job: str | None = None) -> Job:
    """Opens a job of the log at `source`: the newest, or the one whose id starts with `job`.

    The default log is $ELASTICBOARD_LOG, else ./elasticboard-logs. Raises `LogError`.
    `source` may also be Flight Recorder dumps or text logs: a folder, a file or a list of them.
    """
    return Job(Feed.open(source, job))


def compare(
    first: Handle | str | os.PathLike[str],
    second: Handle | str | os.PathLike[str],
    source: Sources | None = None,
) -> Comparison:
    """Says why the second job is slower or faster than the first, and what differs between them.

    Each is a job or a cluster, the id or the start of an id in the log at `source`, or a job's folder.
    """
    for job in (first, second):
        if not isinstance(job, Handle | str | os.PathLike):
            raise TypeError(f"A job is given as a Job, a cluster, an id or a folder, not as {job!r}.")
    moments = (
        job._moment() if isinstance(job, Handle) else open_named(job, source) for job in (first, second)
    )
    return compare_moments(*moments)


def jobs(source: Sources | None = None, filter: str = "", *, only: Only = "all") -> "DataFrame":
    """Returns a row for each job of one or more logs, those in trouble first. Raises `LogError`.

    `filter` has words that a job's id, name, state or trouble must hold. `only` is "live" or "trouble".
    """
    from elasticboard.api import frames

    if only not in get_args(Only):
        raise ValueError(f"only must be one of {', '.join(get_args(Only))}, not {only!r}.")
    if not isinstance(filter, str):
        raise TypeError(f"filter is a string of words, not {filter!r}.")
    listing = Listing(*open_sources(source))
    summaries = listing.summaries()
    if listing.problems:
        raise LogError(listing.problems[0])
    return frames.jobs(matching(summaries, filter, only))
