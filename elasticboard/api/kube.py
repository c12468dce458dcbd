"""An elastic job on Kubernetes, from Python."""

import os
from collections.abc import Callable
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from elasticboard.api.scheduled import ScheduledCluster
from elasticboard.launcher.config import SupervisorConfig
from elasticboard.launcher.kube.options import KubeOptions
from elasticboard.log import Source

if TYPE_CHECKING:
    from elasticboard.launcher.kube.submission import KubeSubmission


class KubeCluster(ScheduledCluster):
    """Runs a script, or a function, on `nodes` pods. It has the methods and the options of `LocalCluster`.

    The `image` needs torch and `elasticboard[kubernetes]`. The `log` must be on one of the `volumes`, which
    gives a claim for each path, or in etcd. Each pod gets `gpus_per_node` GPUs, and as many workers.

    docs/kubernetes.md explains the other options: `resources`, `node_selector`, `tolerations`, `time_limit`,
    `secrets`, `files`, `log_in_pods`, `service_account`, `pod`, `supervisor_pod`, `start_timeout`,
    `kubeconfig` and `context`.

    The job goes on when this process ends, unless `detach` is False, and `from_job` finds it again. With
    `start=False` nothing is submitted until `start()`.
    """

    _cluster: "KubeSubmission"
    _shares_python_path = False

    def __init__(
        self,
        target: str | os.PathLike[str] | Callable[..., object],
        nodes: int = 2,
        *,
        image: str,
        namespace: str | None = None,
        gpus_per_node: int = 0,
        **options: Any,
    ) -> None:
        own = {item.name: options.pop(item.name) for item in fields(KubeOptions) if item.name in options}
        self._options = KubeOptions(image=image, namespace=namespace, gpus_per_node=gpus_per_node, **own)
        options.setdefault("nproc_per_node", gpus_per_node or 1)
        super().__init__(target, nodes, **options)

    def _submission(self, config: SupervisorConfig) -> "KubeSubmission":
        from elasticboard.launcher.kube.submission import KubeSubmission

        return KubeSubmission(config, self._options)

    @classmethod
    def from_job(
        cls,
        job_id: str | None = None,
        *,
        namespace: str | None = None,
        log: Source | None = None,
        kubeconfig: str | None = None,
        context: str | None = None,
    ) -> "KubeCluster":
        """Reattach to a job, by its id or by the name that `kubectl get jobs` shows.

        The default is the newest job in the log. With an id, `log` is needed only where this machine does
        not reach the log as the one that submitted the job did.
        """
        from elasticboard.launcher.kube.submission import KubeSubmission

        options = KubeOptions(namespace=namespace, kubeconfig=kubeconfig, context=context)
        return cls._attached(KubeSubmission.find(job_id, options, log))

    def manifest(self, *, show_secrets: bool = False, standalone: bool = False) -> str:
        """Return the YAML of what is submitted. The Secret's values are hidden unless they are asked for.

        With `standalone`, return instead a plain Indexed Job, which needs no supervisor and is yours to
        apply. The board cannot add nodes to such a job.
        """
        return self._cluster.preview(show_secrets, standalone)
