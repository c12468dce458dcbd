"""Everything that a view may depend on."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal

import msgspec

from elasticboard.events import Command, Finding
from elasticboard.events.base import LATEST_TIME
from elasticboard.listing import Only
from elasticboard.reading.feed import Moment
from elasticboard.state import Job, Round

View = Literal[
    "overview", "training", "hang", "ranks", "nodes", "rendezvous", "checkpoints", "events", "output", "jobs",
    "header", "verdict", "timeline", "controls", "replay",  # parts of the overview, alone
]  # fmt: skip
Colour = Literal["state", "lag", "step_time", "memory"]
Topic = Literal["all", "faults", "rendezvous", "workers", "stalls", "checkpoints", "commands"]
Axis = Literal["step", "time"]
Scale = Literal["linear", "log"]
_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
_Time = Annotated[float, msgspec.Meta(ge=0, lt=LATEST_TIME)]
_Place = Annotated[float, msgspec.Meta(ge=-1e15, le=1e15)]  # on the curves' axis: a step or a time
_Text = Annotated[str, msgspec.Meta(max_length=500)]


class Focus(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one person is looking at. The browser may set any of it."""

    job: _Text = ""  # empty: the newest
    view: View = "overview"
    rank: _Count | None = None
    time: _Time | None = None  # None: live
    round: _Count | None = None  # None: the latest
    colour: Colour = "state"
    zoom: tuple[_Time, _Time] | None = None
    lanes: _Count = 0  # the timeline's first lane
    search: _Text = ""
    topic: Topic = "all"
    before: _Count | None = None  # a page of events ends before this one, so new events do not move it
    group: _Text = ""  # the one process group whose collectives are shown; empty: all
    groups: _Count = 0  # the first group on the page
    offset: _Count = 0  # the first row of any other long table
    filter: _Text = ""  # words that the listed jobs must have
    only: Only = "all"  # which jobs are listed
    node: _Text = ""  # the one that the nodes view shows in detail, and the target of the controls
    grep: _Text = ""  # text that the lines of output must hold
    end: tuple[_Count, _Count] | None = None  # a page of output ends before this line; None: it follows
    marked: tuple[_Count, _Count] | None = None  # the line of output whose surroundings are shown
    axis: Axis = "step"  # of the curves
    scale: Scale = "linear"
    span: tuple[_Place, _Place] | None = None  # the part of that axis that is zoomed in on
    dragged: bool = False  # `span` comes from the pointer, so the browser shows it already
    curves: _Text = ""  # part of the names of the curves that are shown
    versus: _Text = ""  # the job that is laid over this one

    def changed(self, changes: Mapping[str, object]) -> "Focus":
        """Returns the focus with those changes that are valid. They come from a URL or a browser."""
        focus = self
        for name, value in changes.items():
            try:
                known = msgspec.structs.asdict(focus)
                focus = msgspec.convert(known | {name: value}, Focus, strict=False)
            except (msgspec.ValidationError, UnicodeError):
                continue
        return focus


@dataclass(frozen=True)
class Attempt:
    """A button that this person pressed."""

    label: str
    time: float
    command: Command | None = None  # None: it never reached the log
    refused: str = ""


@dataclass(frozen=True)
class Scene:
    """The input of a view: the job at one time, and what one person looks at and may do."""

    moment: Moment  # in a replay, the past
    present: Moment
    focus: Focus
    locked: str = ""  # why this person may not use the controls
    attempts: tuple[Attempt, ...] = ()
    interactive: bool = True  # False in a report: no Python is there to answer a click
    scenarios: bool = False  # whether bundled scenarios can be started from here
    # Only the Training view gets these two.
    jobs: tuple[str, ...] = ()  # the ids of the log's jobs, newest first
    versus: Moment | None = None  # the job that the focus compares this one with

    @property
    def job(self) -> Job:
        return self.moment.job

    @property
    def now(self) -> float:
        return self.moment.now

    @property
    def replaying(self) -> bool:
        return self.moment is not self.present

    @property
    def over(self) -> bool:
        """Whether the job has ended or fallen silent, so that nothing on the screen is still going on."""
        return self.moment.finished or self.moment.state == "lost" or bool(self.job.imported)

    @cached_property
    def round(self) -> Round | None:
        """The round in focus."""
        return next((item for item in self.job.rounds if item.number == self.focus.round), self.job.round)

    @cached_property
    def active(self) -> list[Finding]:
        return [finding for finding in self.moment.findings if finding.active]
