"""What agents and schedulers wrote of their own trouble."""

from collections.abc import Iterator

from elasticboard.diagnosis.phrases import sentence
from elasticboard.diagnosis.scene import Scene
from elasticboard.events import Finding, Remark, Severity
from elasticboard.events.imports import Topic

# The most telling first.
_FINDINGS: dict[Topic, tuple[str, Severity, str, str]] = {
    "memory_killed": (
        "out_of_memory",
        "error",
        "{}",
        "Ask for more memory, or find what is kept from step to step.",
    ),
    "worker_failed": (
        "worker_crashed",
        "error",
        "{}",
        "Its own output may say why. For SIGKILL, look at `dmesg` on that host.",
    ),
    "rendezvous_failed": (
        "rendezvous_failed",
        "error",
        "An agent gave up on the rendezvous: {}",
        "Check that enough nodes were started, with one --rdzv-id, and that all can reach the endpoint's "
        "host.",
    ),
    "agent_failed": ("agent_failed", "error", "An agent failed: {}", "See that agent's traceback."),
    "watchdog_stuck": (
        "watchdog_stuck",
        "error",
        "{}",
        "A CUDA call or the GIL held it up, which may also befall a rank that only waits. Check the GPUs "
        "and the other logs.",
    ),
    "exit_barrier": (
        "exit_barrier_timeout",
        "warning",
        "{}",
        "Another node died, hangs or had more work. Read its log; this wait is an effect.",
    ),
    "signalled": (
        "job_signalled",
        "warning",
        "{}",
        "Look for a time limit, a preemption or a closed terminal.",
    ),
    "rendezvous_dropped": ("node_lost", "warning", "{}", "Check that node's host."),
    "joining": (
        "rendezvous_pending",
        "warning",
        "{}, and its log does not show that it came out",
        "Check that enough nodes were started, and that all can reach the endpoint's host.",
    ),
}


def of_round(scene: Scene) -> dict[Topic, Remark]:
    return {item.topic: item for item in scene.job.all(Remark) if item.round == scene.round.number}


def findings(scene: Scene) -> Iterator[tuple[Topic, Finding]]:
    told = of_round(scene)
    for topic, (kind, severity, summary, advice) in _FINDINGS.items():
        if remark := told.get(topic):
            yield (
                topic,
                Finding(
                    kind=kind,
                    severity=severity,
                    summary=sentence(summary.format(remark.text)),
                    evidence=[f"Read from {remark.read_from}."],
                    advice=advice,
                    time=remark.time,
                ),
            )


def killed_worker(scene: Scene) -> Iterator[Finding]:
    """Even without its rank, a worker's death explains the others' lost connections."""
    for topic, finding in findings(scene):
        if topic == "memory_killed" or (topic == "worker_failed" and " SIG" in finding.summary):
            yield finding


def restarts(scene: Scene) -> list[str]:
    """Why a failure was the end of the job."""
    ending, config, gave_up = scene.round.ending, scene.job.config, of_round(scene).get("no_restart")
    if ending and ending.action == "fail" and config:
        return [
            f"It was not restarted: --max-restarts is {config.max_restarts}"
            + (", and spent." if config.max_restarts else ".")
        ]
    if gave_up:
        return [
            f"{gave_up.read_from}: {gave_up.text}. To survive a failure, raise --max-restarts; torchrun's "
            f"default is 0."
        ]
    return []
