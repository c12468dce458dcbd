"""The command line and the environment of a node's agent, wherever it runs."""

from collections.abc import Mapping

from elasticboard.launcher.config import SupervisorConfig
from elasticboard.launcher.plan import Plan
from elasticboard.launcher.rendezvous import LIVE_NODES_KEY, RESERVE_KEY

LAST_CALL = 20  # seconds; only waited out if a node that is running fails to join
QUEUE_PATIENCE = 30 * 86_400  # seconds that a node waits for queued ones; the supervisor ends idle jobs


def training_flags(plan: Plan) -> list[str]:
    """Returns the flags of `elasticboard run` that say how to train, and not where."""
    flags = {
        "nproc-per-node": plan.nproc_per_node,
        "max-restarts": plan.max_restarts,
        "on-hang": plan.on_hang,
        "on-bad-node": plan.on_bad_node,
        "hang-timeout": plan.hang_timeout,
        "save-timeout": plan.save_timeout,
    }
    words = [f"--{flag}={value}" for flag, value in flags.items()]
    if plan.warm_spares:
        words.append("--warm-spares")
    if plan.stop_on_repeat:
        words.append("--stop-on-repeat")
    if plan.no_output:
        words.append("--no-output")
    if plan.gpu_timing:
        words.append("--gpu-timing")
    if plan.no_metrics:
        words.append("--no-metrics")
    return words


def agent_command(
    config: SupervisorConfig,
    endpoint: str,
    *,
    backend: str = "c10d",
    node_range: tuple[int, int] | None = None,
    queues: bool = True,
    flags: Mapping[str, object] | None = None,
    rdzv_conf: Mapping[str, object] | None = None,
) -> list[str]:
    """Returns the words that follow `elasticboard` or `python -m elasticboard`. They hold no secret.

    `endpoint` is the rendezvous as the nodes reach it, and `queues` says that nodes may wait in a queue.
    `flags` are added without their dashes. The node's name must come from there, as "board-node", or
    from the variable PET_BOARD_NODE.
    """
    plan = config.plan
    low, high = node_range or plan.node_range(gpus=0)
    conf: dict[str, object] = {"is_host": 0} if backend == "c10d" else {}
    conf |= {"live_nodes_key": LIVE_NODES_KEY, "reserve_key": RESERVE_KEY, "last_call_timeout": LAST_CALL}
    if queues:
        conf["queue_timeout"] = QUEUE_PATIENCE
    settings = [f"{key}={value}" for key, value in (conf | dict(rdzv_conf or {})).items()]
    placement = {
        "nnodes": f"{low}:{high}",
        "rdzv-backend": backend,
        "rdzv-endpoint": endpoint,
        "rdzv-id": config.job,
        "rdzv-conf": ",".join(filter(None, (*settings, plan.rdzv_conf))),
        "board-job": config.job,
        "board-name": plan.job_name,
        "tee": 3,
        **(flags or {}),
    }
    words = [f"--{flag}={value}" for flag, value in placement.items()]
    return ["run", *words, *training_flags(plan), "--drain-on-sigterm", plan.script, *plan.args]


def agent_environment(config: SupervisorConfig) -> dict[str, str]:
    """Returns the variables that an agent needs. They may hold secrets, and so stay off its command line."""
    return config.plan.env | {"PET_BOARD_LOG": config.source}
