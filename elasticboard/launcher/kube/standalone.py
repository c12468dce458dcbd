"""A job as a plain Indexed Job, which needs no supervisor and no rights for its pods."""

from urllib.parse import parse_qs

from elasticboard.alerts.receivers import BOARD_VARIABLE
from elasticboard.launcher.agent_command import training_flags
from elasticboard.launcher.kube import pods
from elasticboard.launcher.kube.manifest import (
    FINAL_EXIT_CODE,
    RENDEZVOUS_PORT,
    Manifest,
    headless_service,
    job_spec,
)
from elasticboard.launcher.kube.pod_status import DRAINED_EXIT_CODE
from elasticboard.launcher.kube.workload import Workload
from elasticboard.log import open_log

RETRIES_PER_NODE = 2  # for pods that die by themselves; a script that fails spends --max-restarts
ETCD_PATIENCE = 300  # seconds; it may have been applied together with the job


def _rendezvous(workload: Workload) -> tuple[str, str, list[str]]:
    """Returns the backend, endpoint and settings: the log's etcd, or else a store in the first pod."""
    if not workload.log.startswith("etcd://"):
        return "c10d", f"{workload.name}-0.{workload.name}:{RENDEZVOUS_PORT}", []
    url, _, query = open_log(workload.log).source.partition("?")
    settings = [f"protocol={value}" for value in parse_qs(query).get("protocol", [])]
    return "etcd3", url.split("/")[2], [*settings, f"connect_timeout={ETCD_PATIENCE}"]


def build_standalone(workload: Workload) -> Manifest:
    """Returns the objects of a job whose pods the Job's controller makes and replaces."""
    plan, (backend, endpoint, settings) = workload.config.plan, _rendezvous(workload)
    flags = {
        "nnodes": f"{plan.min_nodes or 1}:{plan.max_nodes or plan.nodes}",
        "rdzv-backend": backend,
        "rdzv-endpoint": endpoint,
        "rdzv-id": workload.name,
        "rdzv-conf": ",".join(filter(None, (*settings, plan.rdzv_conf))),
        "board-name": plan.job_name,
        "drain-exit-code": DRAINED_EXIT_CODE,
        "final-exit-code": FINAL_EXIT_CODE,
    }
    placement = [f"--{flag}={value}" for flag, value in flags.items() if value]
    words = ["run", *placement, *training_flags(plan), "--drain-on-sigterm", plan.script, *plan.args]
    board_url = workload.config.board_url.partition("?")[0]
    link = [{"name": BOARD_VARIABLE, "value": pods.as_text(board_url)}] if board_url else []
    template = workload.template(words, [*workload.alerts, *link])
    template["spec"]["subdomain"] = workload.name
    count = plan.nodes + plan.spares
    spec = {
        "completionMode": "Indexed",  # a pod's replacement has the same host name
        "completions": count,
        "parallelism": count,
        # An agent exits with 0 only when all ranks have, so a pod that comes later must not start anew.
        "successPolicy": {"rules": [{"succeededCount": 1}]},
        **job_spec(template, RETRIES_PER_NODE * count),
    }
    job = workload.resource("batch/v1", "Job", spec=spec)
    return Manifest(job, headless_service(workload, "node"), None, workload.secret, template)
