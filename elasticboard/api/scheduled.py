"""What the clusters that run on a scheduler share: submitting, reattaching and outliving this process."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from elasticboard.alerts.receivers import BOARD_VARIABLE, Receiver
from elasticboard.api import cells
from elasticboard.api.cluster import BaseCluster
from elasticboard.api.function import SCRIPT, FunctionCall
from elasticboard.api.handle import Handle
from elasticboard.launcher import LaunchError, Plan
from elasticboard.launcher.config import SupervisorConfig
from elasticboard.launcher.submission import Submission, new_config
from elasticboard.log import Source
from elasticboard.reading.feed import Moment

C = TypeVar("C", bound="ScheduledCluster")


class ScheduledCluster(BaseCluster):
    """A cluster whose nodes come from a scheduler. It takes all of `LocalCluster`'s options.

    The job goes on when this process ends, unless `detach` is False. With `start=False` nothing is
    submitted until `start()`. A node that the scheduler ends is submitted again, up to `max_requeues` times.
    """

    _cluster: Submission
    _shares_python_path = True  # the nodes can import from this process's `sys.path`

    def __init__(
        self,
        target: str | os.PathLike[str] | Callable[..., object],
        nodes: int = 2,
        *,
        detach: bool = True,
        start: bool = True,
        **options: Any,
    ) -> None:
        self._detach, self._started = detach, False
        super().__init__(target, nodes, **options)
        if start:
            self.start()

    def _submission(self, config: SupervisorConfig) -> Submission:
        """Returns this scheduler's handle on a new job. `plan.script` is as it was given, or empty."""
        raise NotImplementedError

    def _launch(
        self,
        plan: Plan,
        call: FunctionCall | None,
        log: Source | None,
        quiet: bool,
        receivers: Sequence[Receiver],
    ) -> Submission:
        submission = self._submission(new_config(plan, log, receivers, os.environ.get(BOARD_VARIABLE, "")))
        if call:
            submission.ship(call.files(submission.files_folder, self._shares_python_path), SCRIPT)
        return submission

    def start(self) -> None:
        """Submit a cluster that was made with `start=False`."""
        if self._started:
            raise LaunchError(f"Job {self._feed.job_id} has been submitted already.")
        cells.end_earlier("cluster")  # first, since it may hold the GPUs
        self._cluster.submit(detach=self._detach)
        self._started = True
        cells.own("cluster", self.close)

    @classmethod
    def _attached(cls: type[C], submission: Submission) -> C:
        """Returns a cluster for a job that has been submitted before, as `from_job` does."""
        cluster = cls.__new__(cls)
        cluster._cluster, cluster._started = submission, True
        Handle.__init__(cluster, submission.feed)
        return cluster

    def _is_over(self, moment: Moment) -> bool:
        return moment.finished or (moment.state == "lost" and not self._cluster.expects_supervisor())

    def close(self) -> None:
        """Stop the job, remove it from the scheduler, and end the dashboard. The log stays."""
        if self._started:
            super().close()

    def _ipython_display_(self) -> None:
        if self._started:
            super()._ipython_display_()
        else:
            print(repr(self))

    def __repr__(self) -> str:
        if not self._started:
            return f"<{type(self).__name__} {self._feed.job_id}: not submitted>"
        return super().__repr__()
