"""Provides what a `Job` and a cluster share: commands, waiting and display."""

import operator
import time
import warnings
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import get_args

from elasticboard.api import cells
from elasticboard.api.page import Page
from elasticboard.api.progress import Progress, summary
from elasticboard.api.views import Views
from elasticboard.diagnosis import JobState
from elasticboard.events import Verb
from elasticboard.events.profiling import DEFAULT_PROFILED_STEPS, MOST_PROFILED_RANKS
from elasticboard.log import Detail
from elasticboard.reading.feed import CommandError, Feed, Moment
from elasticboard.reading.profiles import profile
from elasticboard.server.process import Dashboard

POLL = 0.2  # seconds, while waiting


class Handle:
    """Sends commands to a job, waits for it and displays it.

    Each command blocks until it is carried out, returns what was done, or raises `CommandError`.
    """

    def __init__(self, feed: Feed, past: float | None = None, owner: "Handle | None" = None) -> None:
        """Wraps a job's feed. `owner` is the cluster or job that it comes from, which has the dashboard."""
        self._feed = feed
        self._past = past
        self._owner = owner
        self._dashboard: Dashboard | None = None
        self.views = Views(feed, past)

    def _moment(self) -> Moment:
        present = self._feed.refresh()
        return present if self._past is None else present.at(min(self._past, present.now))

    def _complete_moment(self, detail: Detail) -> Moment:
        """Returns the moment with nothing left out at this detail, however long a large job takes to read."""
        present = self._feed.refresh()
        if present.job.whole_since or (detail == "all" and present.job.thinned):
            present = Feed(self._feed.log, self._feed.job_id, detail).refresh()
        return present if self._past is None else present.at(min(self._past, present.now))

    def _require_present(self) -> None:
        if self._past is not None:
            raise CommandError(
                "This is the job as it was at an earlier time. Send commands to the job itself."
            )

    def _run(self, verb: Verb, node: str = "", count: int = 0) -> str:
        self._require_present()
        if not isinstance(node, str):
            raise TypeError(f"A node is given by its name, such as 'node-0', not as {node!r}.")
        return self._feed.run(verb, node, count, origin="python").detail

    def scale(self, nodes: int) -> str:
        """Start or remove nodes until there are this many."""
        if isinstance(nodes, bool) or not hasattr(nodes, "__index__"):
            raise TypeError(f"The number of nodes is a whole number, not {nodes!r}.")
        return self._run("scale", count=operator.index(nodes))

    def kill(self, node: str) -> str:
        """SIGKILL a node and its workers, as if the machine had died."""
        return self._run("kill", node)

    def restart(self, node: str = "") -> str:
        """Start a node again, dead or alive. Without a node, restart all workers."""
        return self._run("restart", node)

    def drain(self, node: str) -> str:
        """Let a node leave in good order."""
        return self._run("drain", node)

    def exclude(self, node: str) -> str:
        """Keep a node out of the job until it is readmitted. A spare takes its place, if there is one."""
        return self._run("exclude", node)

    def readmit(self, node: str) -> str:
        """Let an excluded node back in."""
        return self._run("readmit", node)

    def freeze(self, node: str) -> str:
        """SIGSTOP a node and its workers, as if the machine had hung."""
        return self._run("freeze", node)

    def thaw(self, node: str) -> str:
        """Undo `freeze`."""
        return self._run("thaw", node)

    def save(self) -> str:
        """Have all ranks call the script's save function after their next step, and wait until they have."""
        return self._run("save")

    def profile(self, rank: int | Iterable[int] = 0, steps: int = DEFAULT_PROFILED_STEPS) -> list[Path]:
        """Record the next steps of one rank or several with torch.profiler. Returns the traces, by rank.

        It warns of a trace that is missing, short or on another host, and raises if there is none at all.
        """
        self._require_present()
        ranks = list(islice(rank, MOST_PROFILED_RANKS + 1)) if isinstance(rank, Iterable) else [rank]
        for number in (*ranks, steps):
            if isinstance(number, bool) or not hasattr(number, "__index__"):
                raise TypeError(f"Ranks and steps are whole numbers, not {number!r}.")
        traces = profile(self._feed, map(operator.index, ranks), operator.index(steps), origin="python")
        remarks = [remark for trace in traces for remark in trace.remarks]
        if not (paths := [trace.path for trace in traces if trace.path]):
            raise CommandError(" ".join(remarks))
        for remark in remarks:
            warnings.warn(remark, stacklevel=2)
        return paths

    def take_stacks(self) -> str:
        """Have every rank log its stack and recent collectives."""
        return self._run("stacks")

    def stop(self) -> str:
        """End the job on every node."""
        return self._run("stop")

    def _is_over(self, moment: Moment) -> bool:
        return moment.finished or moment.state == "lost"

    def wait(
        self,
        until: JobState | Callable[[], object] | None = None,
        *,
        timeout: float | None = None,
        progress: bool = True,
    ) -> JobState:
        """Block until the job ends, or is in the state `until`, or `until()` is true. Returns its state.

        Raises `TimeoutError` after `timeout` seconds. An interrupt ends the wait and leaves the job alone.
        """
        if until is not None and not callable(until) and until not in get_args(JobState):
            raise ValueError(
                f"until must be a function or one of {', '.join(get_args(JobState))}, not {until!r}."
            )
        started = time.monotonic()
        with Progress(progress) as line:
            while True:
                reached = callable(until) and until()
                moment = self._feed.refresh()
                line.update(moment)
                if reached or moment.state == until or self._is_over(moment):
                    return moment.state
                if timeout is not None and time.monotonic() - started >= timeout:
                    raise TimeoutError(f"Still waiting after {timeout:g} s. {summary(moment)}")
                time.sleep(POLL)

    def dashboard(self, *, height: int = 720, proxy: bool | str | None = None) -> Page:
        """Returns the full page, from a server process of its own. Its buttons work while the kernel is busy.

        In a cell it is reached through jupyter-server-proxy where that is installed. `proxy` overrides
        that: False, True, or the Jupyter server's base URL.
        """
        if self._owner:
            return self._owner.dashboard(height=height, proxy=proxy)
        if self._dashboard is None or not self._dashboard.running:
            self._dashboard = Dashboard(self._feed.log.location, job=self._feed.job_id)
            cells.own("dashboard", self._dashboard.close)
        return Page(self._dashboard, proxy, height)

    def _ipython_display_(self) -> None:
        if cells.current_run() is None:
            print(repr(self))
        else:
            self.views.board()._ipython_display_()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {summary(self._moment())}>"
