"""An elastic job from Python: what all clusters share, and the one on this machine."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from msgspec.structs import replace

from elasticboard.alerts.receivers import BOARD_VARIABLE, Receiver, receivers_of
from elasticboard.api import cells
from elasticboard.api.function import FunctionCall, FunctionScript
from elasticboard.api.handle import Handle
from elasticboard.api.job import Job
from elasticboard.api.page import Page
from elasticboard.events import DEFAULT_HANG_TIMEOUT, DEFAULT_SAVE_TIMEOUT, OnBadNode, OnHang
from elasticboard.launcher import Cluster, Plan
from elasticboard.launcher.plan import DEFAULT_MAX_REQUEUES
from elasticboard.launcher.submission import Submission
from elasticboard.log import Source
from elasticboard.reading.feed import Moment

C = TypeVar("C", bound="BaseCluster")


def _as_argument(value: object) -> str:
    """Returns the word from which the script gets this value as text. torchelastic would turn $$ into $."""
    return str(value).replace("$$", "$$$$")


class BaseCluster(Handle):
    """The options and methods of every cluster. A subclass says where its nodes run, in `_launch`."""

    _cluster: Cluster | Submission

    def __init__(
        self,
        target: str | os.PathLike[str] | Callable[..., object],
        nodes: int = 2,
        *,
        args: Sequence[object] = (),
        min_nodes: int | None = None,
        max_nodes: int | None = None,
        spares: int = 0,
        nproc_per_node: int = 1,
        max_restarts: int = 3,
        max_requeues: int = DEFAULT_MAX_REQUEUES,
        on_hang: OnHang = "report",
        hang_timeout: float = DEFAULT_HANG_TIMEOUT,
        save_timeout: float = DEFAULT_SAVE_TIMEOUT,
        on_bad_node: OnBadNode = "exclude",
        stop_on_repeat: bool = False,
        warm_spares: bool = False,
        gpu_timing: bool = False,
        no_output: bool = False,
        no_metrics: bool = False,
        rdzv_conf: str = "",
        env: Mapping[str, object] | None = None,
        name: str = "",
        alert: str | Sequence[str] | None = None,
        log: Source | None = None,
        quiet: bool | None = None,
    ) -> None:
        if isinstance(args, str):
            raise TypeError(f"args is a list, such as {args.split()!r}, not one string.")
        if not callable(target) and not isinstance(target, str | os.PathLike):
            raise TypeError(f"{type(self).__name__} runs a script's path or a function, not {target!r}.")
        receivers = receivers_of(alert)
        words: tuple[str, ...]
        if callable(target):
            call: FunctionCall | None = FunctionCall(target, args)
            script, words = "", ()
        else:
            call, script, words = None, os.fspath(target), tuple(map(_as_argument, args))
        plan = Plan(
            script=script,
            args=words,
            name=name or (call.name if call else ""),
            nodes=nodes,
            min_nodes=min_nodes,
            max_nodes=max_nodes,
            nproc_per_node=nproc_per_node,
            max_restarts=max_restarts,
            max_requeues=max_requeues,
            on_hang=on_hang,
            hang_timeout=hang_timeout,
            save_timeout=save_timeout,
            spares=spares,
            on_bad_node=on_bad_node,
            stop_on_repeat=stop_on_repeat,
            warm_spares=warm_spares,
            gpu_timing=gpu_timing,
            no_output=no_output,
            no_metrics=no_metrics,
            rdzv_conf=rdzv_conf,
            env={key: str(value) for key, value in (env or {}).items()},
        )
        quiet = cells.current_run() is not None if quiet is None else quiet
        self._cluster = self._launch(plan, call, log, quiet, receivers)
        super().__init__(self._cluster.feed)

    def _launch(
        self,
        plan: Plan,
        call: FunctionCall | None,
        log: Source | None,
        quiet: bool,
        receivers: Sequence[Receiver],
    ) -> Cluster | Submission:
        """Returns the handle on a new job. With a `call`, the plan has no script yet."""
        raise NotImplementedError

    @property
    def job(self) -> Job:
        """The cluster's `Job`, for findings, DataFrames and views. It stays readable after `close`."""
        return Job(self._feed, owner=self)

    def dashboard(self, *, height: int = 720, proxy: bool | str | None = None) -> Page:
        """Returns the full page, as for any job. Alerts link to it from now on."""
        page = super().dashboard(height=height, proxy=proxy)
        self._cluster.link_alerts_to(os.environ.get(BOARD_VARIABLE) or page.url)
        return page

    def _is_over(self, moment: Moment) -> bool:
        """Whether the job has ended and the cluster's processes are gone."""
        return not self._cluster.running and super()._is_over(moment)

    def close(self) -> None:
        """Stop every process, the dashboard's too, and wait for that. The log stays."""
        try:
            self._cluster.close()
        finally:
            if self._dashboard:
                self._dashboard.close()

    def __enter__(self: C) -> C:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class LocalCluster(BaseCluster):
    """Runs a script, or a function, on `nodes` real agent processes with real workers.

    `args` are the script's command line, or the function's arguments. `log` is where the job's log goes.
    Workers' output goes to the board, and also to this process's unless `quiet` (the default in a
    notebook). `alert` is one URL or several, by default those of $ELASTICBOARD_ALERT.
    The other options are those of `elasticboard launch`.

    It ends with `close`, with this process, or when the cell that made it makes another.
    """

    _function: FunctionScript | None = None

    def _launch(
        self,
        plan: Plan,
        call: FunctionCall | None,
        log: Source | None,
        quiet: bool,
        receivers: Sequence[Receiver],
    ) -> Cluster:
        self._function = FunctionScript(call.function, call.args) if call else None
        script = self._function.path if self._function else os.path.abspath(os.path.expanduser(plan.script))
        try:
            cells.end_earlier("cluster")  # first, since it may hold the GPUs
            cluster = Cluster(replace(plan, script=script), log, quiet=quiet, receivers=receivers)
        except BaseException:
            if self._function:
                self._function.close()
            raise
        cluster.link_alerts_to(os.environ.get(BOARD_VARIABLE, ""))
        cells.own("cluster", self.close)
        return cluster

    def close(self) -> None:
        """Stop every process, the dashboard's too, and wait for that. The log stays."""
        super().close()
        if self._function:
            self._function.close()
