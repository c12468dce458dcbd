"""Runs one person's board: keeps what they look at, draws it, and sends the commands that they press."""

import bisect
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from urllib.parse import urlencode

import msgspec

from elasticboard.events import Command, Verb
from elasticboard.events.text import format_bytes
from elasticboard.log import JobEntry, LogError
from elasticboard.log.traces import stored_traces
from elasticboard.reading.feed import COMMAND_LIFETIME, CommandError, Feed, Moment
from elasticboard.state import Job, saved_profiles
from elasticboard.views.board import CHARTS, VIEWS, board, single_view, top_bar
from elasticboard.views.catalog import Catalog
from elasticboard.views.charts import Charts
from elasticboard.views.events import as_csv, matching
from elasticboard.views.header import notice
from elasticboard.views.jobs import jobs, welcome
from elasticboard.views.markup import Html, join, tag
from elasticboard.views.output import SEARCHING
from elasticboard.views.parts import link
from elasticboard.views.picture_cache import PictureCache
from elasticboard.views.scene import Attempt, Focus, Scene, View
from elasticboard.views.training.charts import CurveCharts

LISTED_FRESH = 2.0  # seconds for which the list of jobs reuses a reading of each
QUEUED_TOO_LONG = 5.0  # seconds behind a running cell, after which a click would come as a surprise
ATTEMPTS = 10
LARGEST_DOWNLOAD = 64 << 20  # bytes; it goes through the web socket in one message
IN_URL = (
    "job", "view", "rank", "time", "round", "search", "topic", "group", "filter", "only", "node", "grep",
    "curves", "axis", "scale", "versus",
)  # fmt: skip


class ChangeFocus(msgspec.Struct, tag="look"):
    """The browser asks to change these fields of the focus."""

    changes: dict[str, object]


class Open(msgspec.Struct, tag="open"):
    """The browser has gone back or forward to this query of the address."""

    query: dict[str, str]


class Drawn(msgspec.Struct, tag="drawn"):
    """The browser has drawn an inline view, and can take updates from now on."""


class Press(msgspec.Struct, tag="press"):
    """A command's button was pressed.

    `job` and `round` are those on the screen; `issued` is the click's time by this process's clock.
    """

    verb: Verb
    job: str
    round: int
    issued: float
    node: str = ""
    count: int = 0
    ranks: tuple[int, ...] = ()
    steps: int = 0


class Start(msgspec.Struct, tag="start"):
    """The browser asks to start a bundled scenario."""

    scenario: str


class Export(msgspec.Struct, tag="export"):
    """The browser asks for the matching events as CSV."""


class FetchTrace(msgspec.Struct, tag="trace"):
    """The browser asks for the trace with this file name."""

    name: str


class Download(msgspec.Struct):
    """A file for the browser to save."""

    name: str
    text: str
    data: bytes | None = None  # of a file that is not text


Message = ChangeFocus | Open | Drawn | Press | Start | Export | FetchTrace


@dataclass(frozen=True)
class Picture:
    """Everything that one viewer sees."""

    html: Html
    settled: bool  # nothing will change unless somebody clicks
    charts: Charts | CurveCharts


# Takes a scenario's name and the job on the screen; gives the new job's id or raises CommandError.
StartScenario = Callable[[str, str], str]


@dataclass
class Viewer:
    """One person's session with the board.

    Its methods read the log and may block. They can be called from any thread.
    """

    catalog: Catalog
    focus: Focus
    origin: str  # "page" or "notebook"
    locked: str = ""  # why commands are refused; the browser cannot change it
    home: View | None = None  # the one view to show; None: the whole board
    start_scenario: StartScenario | None = None
    _attempts: tuple[Attempt, ...] = ()
    _error: str = ""
    _broken: set[View] = field(default_factory=set)
    _cache: PictureCache | None = None
    _last: Moment | None = None
    _past: tuple[Moment, int] | None = None  # with the number of events before it
    _lock: threading.RLock = field(default_factory=threading.RLock)

    def draw(self) -> Picture:
        """Returns the current picture."""
        with self._lock:
            present, trouble = self._read()
            if not present or not self._cache or trouble or self._error:
                return self._draw(present, trouble)
            # Everything of this viewer's that a picture depends on.
            key = self.focus, self.origin, self.locked, self.home, bool(self.start_scenario), self._attempts
            return self._cache.picture(present, key, lambda: self._draw(present, ""))

    def _draw(self, present: Moment | None, trouble: str) -> Picture:
        scene = self._scene(present or Moment(Job(""), time.time()))
        warnings = join(notice("fault", text) for text in (trouble, self._error) if text)
        content, charts = self._content(scene) if present else (Html(), Charts())
        if present is None:
            body = self._without_job(scene, warnings, readable=not trouble)
        elif self.home:
            body = single_view(scene, content, warnings, self.home)
        else:
            body = board(scene, content, join(warnings, self._newer(scene)))
        recent = bool(self._attempts) and scene.present.now - self._attempts[-1].time < 60
        # Nodes go on writing for a moment after the job's end.
        over = scene.present.finished and scene.present.now - scene.present.job.heard > 5
        settled = over and self.focus.view != "jobs" and not recent and self.origin != "page"
        settled = settled and SEARCHING not in content
        state = msgspec.to_builtins(self.focus)
        root = tag(
            "div.screen",
            body,
            data_job=scene.job.id,
            data_round=scene.job.round_number,
            data_query=urlencode({name: state[name] for name in IN_URL if name in state}),
            data_title=f"{scene.job.name}: {scene.present.state}" if present else "elasticboard",
            data_settled=settled,
        )
        return Picture(root, settled, charts)

    def _read(self) -> tuple[Moment | None, str]:
        """Returns the latest moment that could be read, and an error message if reading has failed."""
        try:
            if not self.focus.job:
                if not (entries := self.catalog.entries()):
                    return None, ""
                self.focus = self.focus.changed({"job": entries[0].id})
            self._cache = self.catalog.cache(self.focus.job)
            self._last = self._cache.moment()
        except LogError as error:
            stale = " This is the last picture that could be read." if self._last else ""
            return self._last, f"{error}{stale}"
        return self._last, ""

    def _scene(self, present: Moment) -> Scene:
        moment, past = present, self.focus.time
        if past is not None and past < present.now and present.job.events:
            past = max(past, present.job.started)
            # Folding the past again is slow, and only an event that arrives late could change it.
            count = bisect.bisect_right(present.job.events, past, key=lambda event: event.time)
            if not self._past or (self._past[0].now, self._past[1]) != (past, count):
                self._past = present.at(past), count
            moment = self._past[0]
        replaying = moment is not present
        if self.focus.round is not None:
            moment = moment.with_round(self.focus.round)
        present = present if replaying else moment
        scenarios = self.start_scenario is not None
        return Scene(moment, present, self.focus, self.locked, self._attempts, scenarios=scenarios)

    def _content(self, scene: Scene) -> tuple[Html, Charts | CurveCharts]:
        view = scene.focus.view
        try:
            scene, trouble = self._with_other_jobs(scene) if view == "training" else (scene, Html())
            html = self._jobs(scene) if view == "jobs" else VIEWS[view](scene)
            return join(trouble, html), CHARTS[view](scene) if view in CHARTS else Charts()
        except Exception as error:  # the user may be handling an incident, so the other views must still work
            if view not in self._broken:
                self._broken.add(view)
                logging.getLogger("elasticboard").exception("The %s view failed", view)
            return notice("fault", f"This view failed on this job's log, which is a bug: {error!r}"), Charts()

    def _with_other_jobs(self, scene: Scene) -> tuple[Scene, Html]:
        """Returns the scene with the job to compare with, or with a notice if that cannot be read."""
        scene = replace(scene, jobs=tuple(entry.id for entry in self._entries()))
        if scene.focus.versus in ("", scene.job.id):
            return scene, Html()
        try:
            # Not through its picture cache, whose lock a viewer of that job may hold while it asks for ours.
            return replace(scene, versus=self.catalog.feed(scene.focus.versus).refresh(LISTED_FRESH)), Html()
        except LogError as error:
            return scene, notice("fault", f"The other job cannot be shown. {error}")

    def _entries(self) -> list[JobEntry]:
        try:
            return self.catalog.entries()
        except LogError:  # reading the job has reported it
            return []

    def _jobs(self, scene: Scene) -> Html:
        listing = self.catalog.listing
        summaries = listing.summaries(LISTED_FRESH) if self._entries() else []
        return join((notice("fault", text) for text in listing.problems), jobs(scene, summaries))

    def _without_job(self, scene: Scene, warnings: Html, readable: bool) -> Html:
        content = (
            self._jobs(scene) if self._entries() else readable and welcome(scene, self.catalog.log.source)
        )
        name = tag("div.header", tag("h1", "elasticboard"))
        return join(top_bar(name), tag("div.notices", warnings), tag("main", content, data_key="none"))

    def _newer(self, scene: Scene) -> Html:
        """Returns a notice that leads to a newer job, once the one on the page is over."""
        newest = next(iter(self._entries()), None)
        over = scene.present.finished or scene.present.state == "lost"
        if self.origin != "page" or not over or not newest or newest.id == scene.job.id:
            return Html()
        return notice("start", "There is a newer job: ", link(scene, newest.id, job=newest.id))

    def handle(self, data: object) -> Download | None:
        """Acts on a message from the browser. One that is invalid is reported on the board."""
        with self._lock:
            self._error = ""
            try:
                match message := msgspec.convert(data, Message):
                    case Open():
                        self._open(message.query)
                    case ChangeFocus():
                        self._change_focus(message.changes)
                    case Press():
                        self._press(message)
                    case Start():
                        self._start(message.scenario)
                    case Export() if self._last:
                        return self._export(self._last.job)
                    case FetchTrace() if self._last:
                        return self._trace(self._last.job, message.name)
            except (msgspec.ValidationError, CommandError, LogError) as error:
                self._error = f"That was not done. {error}"
            return None

    def _export(self, job: Job) -> Download:
        if job.whole_since:
            job = Feed(self.catalog.feed(job.id).log, job.id, "events").refresh().job
        if self.focus.time is not None:
            job = job.until(max(self.focus.time, job.started))
        return Download(f"{job.id}-events.csv", as_csv(matching(job, self.focus)))

    def _trace(self, job: Job, name: str) -> Download:
        """Reads a trace from the job's folder, and never from a path that the log or the browser gives."""
        if not (path := stored_traces(self.catalog.feed(job.id).log, job.id).get(name)):
            logged = [item for item in saved_profiles(job) if item.path.endswith(f"/{name}")]
            place = f" It was written to {logged[0].host}:{logged[0].path}." if logged else ""
            raise LogError(f"The trace is not in the log's folder.{place}")
        try:
            if (size := path.stat().st_size) > LARGEST_DOWNLOAD:
                raise LogError(f"At {format_bytes(size)} the trace is too large for the board. Copy {path}.")
            return Download(name, "", path.read_bytes())
        except OSError as error:
            raise LogError(f"Cannot read {path}: {error.strerror}.") from None

    def _change_focus(self, changes: dict[str, object]) -> None:
        focus = self.focus.changed(changes)
        if "job" in changes:
            if focus.job != self.focus.job:
                self._attempts, self._last, self._past = (), None, None
            focus = Focus(job=focus.job, colour=focus.colour)
        elif (focus.view, focus.round) != (self.focus.view, self.focus.round):
            focus = focus.changed({"offset": 0, "groups": 0, "group": changes.get("group", "")})
        elif (focus.search, focus.topic) != (self.focus.search, self.focus.topic):
            focus = focus.changed({"before": None})
        elif (focus.filter, focus.only) != (self.focus.filter, self.focus.only):
            focus = focus.changed({"offset": 0})
        old = self.focus
        if (focus.view, focus.round, focus.rank, focus.grep) != (old.view, old.round, old.rank, old.grep):
            focus = focus.changed({"end": changes.get("end"), "marked": changes.get("marked")})
        if (focus.grep, focus.curves) != (old.grep, old.curves):
            focus = focus.changed({"offset": 0})
        if focus.axis != old.axis and "span" not in changes:
            focus = focus.changed({"span": None, "dragged": False})
        self.focus = focus

    def _open(self, query: dict[str, str]) -> None:
        wanted = {name: query[name] for name in IN_URL if name in query}
        if wanted.get("job", "") != self.focus.job:
            self._change_focus({"job": wanted.get("job", "")})
        self.focus = Focus(colour=self.focus.colour).changed(wanted)

    def _press(self, press: Press) -> None:
        now = time.time()
        attempt = Attempt(
            Command("", press.verb, 0, 0, press.node, press.count, ranks=press.ranks).describe(), now
        )
        try:
            if self.locked:
                raise CommandError(self.locked)
            feed = self.catalog.feed(press.job)
            age = now - press.issued if 0 < press.issued < now else 0.0
            queued = self.origin == "notebook" and age > QUEUED_TOO_LONG
            attempt = replace(attempt, time=feed.clock.now())
            command = feed.send(
                press.verb,
                press.node,
                press.count,
                origin=self.origin,
                round=press.round,
                issued=attempt.time - age,
                lifetime=QUEUED_TOO_LONG if queued else COMMAND_LIFETIME,
                ranks=press.ranks,
                steps=press.steps,
            )
            attempt = replace(attempt, command=command)
        except (CommandError, LogError) as error:
            attempt = replace(attempt, refused=str(error))
        self._attempts = (*self._attempts[1 - ATTEMPTS :], attempt)

    def _start(self, scenario: str) -> None:
        if self.locked or not self.start_scenario:
            raise CommandError(self.locked or "Scenarios are started from the full page.")
        self._change_focus({"job": self.start_scenario(scenario, self.focus.job)})
