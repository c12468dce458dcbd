"""An elastic job on this machine, from Python."""

import os
from collections.abc import Callable, Mapping, Sequence

from elasticboard.alerts.receivers import BOARD_VARIABLE, receivers_of
from elasticboard.api import cells
from elasticboard.api.function import FunctionScript
from elasticboard.api.handle import Handle
from elasticboard.api.job import Job
from elasticboard.api.page import Page
from elasticboard.events import DEFAULT_HANG_TIMEOUT, DEFAULT_SAVE_TIMEOUT, OnBadNode, OnHang
from elasticboard.launcher import Cluster, Plan
from elasticboard.log import Source
from elasticboard.reading.feed import Moment


class LocalCluster(Handle):
    """Runs a script, or a function, on `nodes` real agent processes with real workers.

    `args` are the script's command line, or the function's arguments. `log` is where the job's log goes.
    Workers' output goes to the board, and also to this process's unless `quiet` (the default in a
    notebook). `alert` is one URL or several, by default those of $ELASTICBOARD_ALERT.
    The other options are those of `elasticboard launch`.

    It ends with `close`, with this process, or when the cell that made it makes another.
    """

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
        on_hang: OnHang = "report",
        hang_timeout: float = DEFAULT_HANG_TIMEOUT,
        save_timeout: float = DEFAULT_SAVE_TIMEOUT,
        on_bad_node: OnBadNode = "exclude",
        stop_on_repeat: bool = False,
        warm_spares: bool = False,
        gpu_timing: bool = False,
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
            raise TypeError(f"LocalCluster runs a script's path or a function, not {target!r}.")
        receivers = receivers_of(alert)
        words: tuple[str, ...]
        if callable(target):
            self._function: FunctionScript | None = FunctionScript(target, args)
            script, words, name = self._function.path, (), name or self._function.name
        else:
            self._function = None
            script, words = os.path.abspath(os.path.expanduser(target)), tuple(map(str, args))
        try:
            plan = Plan(
                script=script,
                args=words,
                name=name,
                nodes=nodes,
                min_nodes=min_nodes,
                max_nodes=max_nodes,
                nproc_per_node=nproc_per_node,
                max_restarts=max_restarts,
                on_hang=on_hang,
                hang_timeout=hang_timeout,
                save_timeout=save_timeout,
                spares=spares,
                on_bad_node=on_bad_node,
                stop_on_repeat=stop_on_repeat,
                warm_spares=warm_spares,
                gpu_timing=gpu_timing,
                rdzv_conf=rdzv_conf,
                env={key: str(value) for key, value in (env or {}).items()},
            )
            cells.end_earlier("cluster")  # first, since it may hold the GPUs
            self._cluster = Cluster(
                plan,
                log,
                quiet=cells.current_run() is not None if quiet is None else quiet,
                receivers=receivers,
            )
        except BaseException:
            if self._function:
                self._function.close()
            raise
        super().__init__(self._cluster.feed)
        self._cluster.link_alerts_to(os.environ.get(BOARD_VARIABLE, ""))
        cells.own("cluster", self.close)

    @property
    def job(self) -> Job:
        """For findings, DataFrames and views. It stays readable after `close`."""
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
        self._cluster.close()
        for part in (self._dashboard, self._function):
            if part:
                part.close()

    def __enter__(self) -> "LocalCluster":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
