"""Asks a running job for a profile, and waits for its traces."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from elasticboard.events import Command, ProfileProgress
from elasticboard.events.profiling import LONGEST_PAUSE, STEP_TIMEOUT
from elasticboard.events.text import plural
from elasticboard.log.traces import stored_traces
from elasticboard.reading.feed import POLL, CommandError, Feed
from elasticboard.state import Job, profile_progress, result_of

ANSWER_MARGIN = 10.0  # seconds for a node to read the command and for its answer to show in the log
STEPS_AWAITED = 3  # as many step times as a rank waits for a step to begin with


@dataclass(frozen=True)
class Trace:
    """What one rank has made of a `profile` command."""

    rank: int
    path: Path | None  # None if the rank was not profiled
    host: str  # on which the file lies if it cannot be read here; otherwise empty
    steps: int  # whole ones in the trace
    note: str  # why there is no trace, or why it has fewer steps than were asked for

    @property
    def remarks(self) -> list[str]:
        """Sentences on what is not as it was asked for."""
        if not self.path:
            return [f"Rank {self.rank} was not profiled: {self.note}."]
        found = []
        if self.note:
            found.append(
                f"Rank {self.rank} recorded {plural(self.steps, 'whole step')}, because {self.note}."
            )
        if self.host:
            found.append(f"The trace of rank {self.rank} is on {self.host}. Copy it from there.")
        return found


def give_up_time(job: Job, command: Command, latest: ProfileProgress | None) -> float:
    """Returns when a rank that says no more is taken not to answer."""
    pulses = job.round.rank_pulses.values() if job.round else ()
    slow_steps = STEPS_AWAITED * max((pulse.step_time for pulse in pulses), default=0.0)
    if latest:
        return latest.time + LONGEST_PAUSE + slow_steps
    return command.expires + max(STEP_TIMEOUT, slow_steps) + ANSWER_MARGIN


def _trace(feed: Feed, rank: int, progress: ProfileProgress | None) -> Trace:
    if not progress or not progress.is_final:
        unheard = "it did not answer. It may hang, or its node may not see this log"
        return Trace(rank, None, "", 0, unheard)
    if progress.stage == "failed":
        return Trace(rank, None, "", 0, progress.detail)
    # The log's folder may be mounted at another place here than on the node.
    path = stored_traces(feed.log, feed.job_id).get(PurePosixPath(progress.path).name, Path(progress.path))
    return Trace(rank, path, "" if path.is_file() else progress.host, progress.steps, progress.detail)


def profile(feed: Feed, ranks: Iterable[int], steps: int, *, origin: str) -> list[Trace]:
    """Has these ranks record their next steps, and waits. Raises CommandError if that is refused."""
    command = feed.send("profile", origin=origin, ranks=tuple(sorted(set(ranks))), steps=steps)
    while True:
        moment = feed.refresh()
        # The leader's consent is not awaited: it never shows in a folder that the nodes do not share.
        if (result := result_of(moment.job, command)) and not result.done:
            raise CommandError(f"{command.describe()} was refused. {result.detail}")
        progress = profile_progress(moment.job, command, moment.now)
        awaited = [item for item in progress.values() if not (item and item.is_final)]
        if all(moment.now > give_up_time(moment.job, command, item) for item in awaited):
            return [_trace(feed, rank, item) for rank, item in progress.items()]
        time.sleep(POLL)
