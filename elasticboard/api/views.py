"""Provides `job.views`, which shows each part of the board alone."""

import operator
from dataclasses import dataclass
from typing import Protocol, SupportsIndex

import msgspec

from elasticboard.api import cells
from elasticboard.api.progress import summary
from elasticboard.reading.feed import Feed, pick_job
from elasticboard.views.catalog import Catalog
from elasticboard.views.scene import Axis, Colour, Focus, Scale, Topic
from elasticboard.views.scene import View as ViewName


class HasId(Protocol):
    """A job, as `eb.open` returns it."""

    @property
    def id(self) -> str: ...


@dataclass(frozen=True, repr=False)
class View:
    """One view of a job. It shows itself, live, as a cell's value or in `display`."""

    feed: Feed
    focus: Focus
    whole: bool = False

    def _ipython_display_(self) -> None:
        if cells.current_run() is None:  # a terminal
            print(repr(self))
            return
        from elasticboard.api.inline import show
        from elasticboard.views.viewer import Viewer

        home = None if self.whole else self.focus.view
        viewer = Viewer(Catalog(self.feed.log, self.feed), self.focus, origin="notebook", home=home)
        show(viewer, summary(self.feed.refresh()))

    def __repr__(self) -> str:
        return f"<the {self.focus.view} view of {self.feed.job_id}; it shows itself in a notebook>"


class Views:
    """The views of one job. Each method returns one, to show in a notebook."""

    def __init__(self, feed: Feed, time: float | None = None) -> None:
        self._feed = feed
        self._time = time

    def _view(self, name: ViewName, whole: bool = False, **options: object) -> View:
        try:
            focus = msgspec.convert(
                {"job": self._feed.job_id, "view": name, "time": self._time, **options}, Focus
            )
        except msgspec.ValidationError as error:
            raise ValueError(f"The {name} view cannot show that: {error}") from None
        return View(self._feed, focus, whole)

    def board(self) -> View:
        """Shows everything, with tabs."""
        return self._view("overview", whole=True)

    def jobs(self) -> View:
        """Shows every job in the same log."""
        return self._view("jobs")

    def header(self) -> View:
        """Shows state, rendezvous version, world size, restarts, step rate and goodput."""
        return self._view("header")

    def verdict(self) -> View:
        """Shows what is wrong, why, and what to do; past incidents below."""
        return self._view("verdict")

    def timeline(self) -> View:
        """Shows a lane for each node, with step rate and world size."""
        return self._view("timeline")

    def training(
        self,
        curves: str = "",
        *,
        rank: int | None = None,
        axis: Axis = "step",
        scale: Scale = "linear",
        versus: "str | HasId" = "",
    ) -> View:
        """Shows the loss and the other curves, and where a step's time goes.

        `curves` keeps those with this text in their name, and `rank` draws that rank over the band of all.
        `versus` lays another job of the same log over this one: give the job, its id, or the start of its id.
        """
        other = versus if isinstance(versus, str) else versus.id
        other = other and pick_job(self._feed.log.jobs(), other, self._feed.log.source)
        return self._view("training", curves=curves, rank=_plain(rank), axis=axis, scale=scale, versus=other)

    def ranks(self, rank: int | None = None, *, colour: Colour = "state", round: int | None = None) -> View:
        """Shows the rank grid, and one rank's stack, collectives, resources and output."""
        return self._view("ranks", rank=_plain(rank), colour=colour, round=_plain(round))

    def nodes(self, node: str = "") -> View:
        """Shows each node's state and health, and one node's GPUs, ports, host and charts."""
        return self._view("nodes", node=node)

    def rendezvous(self, round: int | None = None) -> View:
        """Shows each version's cause, changes and rank map."""
        return self._view("rendezvous", round=_plain(round))

    def hang(self, round: int | None = None, *, group: str | int = "") -> View:
        """Shows who waits for whom, collectives aligned across ranks, and grouped stacks."""
        return self._view("hang", round=_plain(round), group=str(group))

    def checkpoints(self) -> View:
        """Shows the last good checkpoint, the work at risk, and every save and load."""
        return self._view("checkpoints")

    def events(self, search: str = "", *, topic: Topic = "all") -> View:
        """Shows the events, to filter, search and export."""
        return self._view("events", search=search, topic=topic)

    def output(self, round: int | None = None, *, rank: int | None = None, search: str = "") -> View:
        """Shows the last lines that each rank printed, or one rank's whole output."""
        return self._view("output", round=_plain(round), rank=_plain(rank), grep=search)

    def replay(self) -> View:
        """Shows verdict and timeline under a slider for time."""
        return self._view("replay")

    def controls(self) -> View:
        """Shows the buttons."""
        return self._view("controls")


def _plain(number: object) -> object:
    """Returns a NumPy integer, such as one from a DataFrame, as Python's."""
    return operator.index(number) if isinstance(number, SupportsIndex) else number
