"""Reads from a pod whether it is queued, runs or has ended, and why."""

import re
import signal
from dataclasses import replace

from elasticboard.events import EndCause
from elasticboard.launcher.kube.client import Resource
from elasticboard.launcher.scheduler import NodeStatus

NODE_LABEL = "elasticboard/node"
DRAINED_EXIT_CODE = 75  # EX_TEMPFAIL in sysexits.h
LAST_LINES = 5  # of an agent that has exited, which are enough for an error's message
# The remarks with which the scheduler ends its reason.
_ASIDES = re.compile(r" (no new claims to deallocate|preemption:).*")
# A registry that is only slow or busy says none of these, and the kubelet then tries again.
_NO_SUCH_IMAGE = re.compile(r"not found|manifest unknown|denied|unauthorized|forbidden|does not exist", re.I)


def _explained(item: Resource) -> str:
    """Returns the reason and the message of a condition, a container's state or a pod's status."""
    return ": ".join(filter(None, (item.get("reason"), item.get("message", "").strip())))


def _condition(pod: Resource, kind: str, status: str) -> Resource:
    conditions = pod["status"].get("conditions", [])
    return next((item for item in conditions if (item["type"], item["status"]) == (kind, status)), {})


def _main_state(pod: Resource) -> Resource:
    """Returns the state of the container that runs elasticboard, or of an init container that holds it up."""
    # A sidecar is listed as an init container. It is started again if it fails, and is killed at the end.
    sidecars = {item["name"] for item in pod["spec"].get("initContainers", []) if item.get("restartPolicy")}
    for container in pod["status"].get("initContainerStatuses", []):
        state = container.get("state", {})
        has_failed = state.get("terminated", {}).get("exitCode") and container["name"] not in sidecars
        if has_failed or _is_hopeless(state.get("waiting", {})):
            return dict(state)
    containers = pod["status"].get("containerStatuses", [])
    states = (item.get("state", {}) for item in containers if item["name"] in ("agent", "supervisor"))
    return dict(next(states, {}))


def _is_hopeless(waiting: Resource) -> bool:
    if waiting.get("reason") in ("ErrImagePull", "ImagePullBackOff"):
        return bool(_NO_SUCH_IMAGE.search(waiting.get("message", "")))
    return waiting.get("reason") in ("InvalidImageName", "ErrImageNeverPull")


def _disruption(pod: Resource) -> tuple[EndCause, str] | None:
    """Returns how and why Kubernetes itself ends or has ended this pod, if it does."""
    status = pod["status"]
    if status.get("reason") == "DeadlineExceeded":
        return "time_limit", _explained(status)
    # The second condition is Kueue's.
    if condition := _condition(pod, "DisruptionTarget", "True") or _condition(
        pod, "TerminationTarget", "True"
    ):
        reason = condition.get("reason", "")
        if "Preempt" in reason:
            return "preempted", _explained(condition)
        is_unreachable = reason == "DeletionByTaintManager" and _condition(pod, "Ready", "False")
        if is_unreachable or reason == "DeletionByPodGC":
            return "node_failure", _explained(condition)
        return "evicted", _explained(condition)
    if status.get("reason"):  # the kubelet has turned it away or thrown it out
        return "evicted", _explained(status)
    return None


def _ending(pod: Resource, ended: Resource) -> tuple[EndCause, str]:
    """Returns the cause of a pod's end. `ended` is its container's last state, if that is known."""
    code = ended.get("exitCode")
    if code == 0 and pod["status"].get("phase") != "Failed":
        return "exited", ""
    if disruption := _disruption(pod):
        return disruption
    if ended.get("reason") == "OOMKilled":
        return "out_of_memory", "OOMKilled"
    if ended.get("reason") in ("StartError", "ContainerCannotRun"):
        return "cannot_start", _explained(ended)
    if "deletionTimestamp" in pod["metadata"] or code is None:
        return "evicted", "its pod was deleted"
    if code == DRAINED_EXIT_CODE:
        return "evicted", "it received SIGTERM"
    if code - 128 in set(signal.Signals):
        return "killed", signal.Signals(code - 128).name
    return "exited", ""


def status_of(pod: Resource, is_gone: bool = False) -> NodeStatus:
    """Returns what a pod's status means for its node. `is_gone` says that it has been deleted."""
    metadata, state, phase = pod["metadata"], _main_state(pod), pod["status"].get("phase")
    node = metadata.get("labels", {}).get(NODE_LABEL, "")
    status = NodeStatus(node, metadata["name"], "running", host=pod["spec"].get("nodeName", ""))
    disruption = _disruption(pod)
    machine_failed = disruption and disruption[0] == "node_failure"  # no kubelet is left to report the end
    if is_gone or machine_failed or "terminated" in state or phase in ("Succeeded", "Failed"):
        ended = state.get("terminated", {})
        cause, reason = _ending(pod, ended)
        lines = ended.get("message", "").splitlines() if cause == "exited" else []
        output = "\n".join(lines[-LAST_LINES:])
        code = ended.get("exitCode")
        return replace(status, phase="ended", cause=cause, reason=reason, exit_code=code, output=output)
    if "running" in state:
        return status
    if _is_hopeless(waiting := state.get("waiting", {})):
        return replace(status, phase="ended", cause="cannot_start", reason=_explained(waiting))
    reason = _explained(waiting or _condition(pod, "PodScheduled", "False"))
    return replace(status, phase="queued", reason=_ASIDES.sub("", reason))
