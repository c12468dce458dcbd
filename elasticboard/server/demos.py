"""Runs the bundled scenario that a browser has asked for, one at a time."""

import contextlib
import threading

from elasticboard.launcher import Cluster, LaunchError, scenario_plan
from elasticboard.log import LogError
from elasticboard.reading.feed import CommandError
from elasticboard.views.catalog import Catalog


class Demos:
    """Starts the bundled scenarios for browsers, one at a time."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._cluster: Cluster | None = None
        self._lock = threading.Lock()

    def start(self, scenario: str, shown: str) -> str:
        """Starts a scenario and returns its job's id.

        The job `shown` is stopped if it is a demo too, whoever started it.
        """
        try:
            plan = scenario_plan(scenario)  # only a name comes from the browser, never a path or a command
            with self._lock:
                self._stop(shown)
                self._cluster = Cluster(plan, self._catalog.log.location, quiet=True)
                return self._cluster.feed.job_id
        except (ValueError, LaunchError) as error:
            raise CommandError(str(error)) from None

    def _stop(self, shown: str) -> None:
        if self._cluster:
            self._cluster.close()
        with contextlib.suppress(LogError, CommandError):  # there is none, or it has ended already
            feed = self._catalog.feed(shown)
            if (launcher := feed.refresh().job.launcher) and launcher.scenario:
                feed.send("stop", origin="page")
