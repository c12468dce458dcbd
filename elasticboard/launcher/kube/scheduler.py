"""Starts and ends a job's nodes as pods. It runs in the supervisor's own pod."""

import secrets
import threading
import time
from collections.abc import Mapping, Sequence

from elasticboard.launcher.kube.client import Api, Resource
from elasticboard.launcher.kube.pod_status import status_of
from elasticboard.launcher.kube.pods import node_pod, selector_of
from elasticboard.launcher.scheduler import NodeStatus, Scheduler

# Seconds that an agent has to kill itself on the command. Deleting a pod always begins with SIGTERM.
SELF_KILL_WITHIN = 3.0
KUBELET_MARGIN = 30.0  # seconds past a pod's grace period, after which its kubelet is taken to be gone


class KubeScheduler(Scheduler):
    """The nodes are bare pods, since a Job's controller would replace one that was killed on purpose."""

    name = "kubernetes"
    poll_every = (0.5, 5.0)

    def __init__(self, api: Api, job_name: str, template: Resource, owner: Resource) -> None:
        """`job_name` is the supervisor's Job. Kubernetes deletes the pods when it deletes their `owner`."""
        self._api = api
        self._job_name = job_name
        self._template = template
        self._owner = owner
        self._lock = threading.Lock()  # held for a whole request, so that a listing knows every start
        self._last_seen: dict[str, Resource] = {}  # by name
        self._version = ""  # of the last listing
        self._force_at: dict[str, float] = {}  # when to delete each pod without a grace period

    def start(self, node: str, avoid: Mapping[str, str]) -> str:
        name = f"{self._job_name}-{node}-{secrets.token_hex(2)}"
        pod = node_pod(self._template, name, node, set(avoid.values()))
        pod["metadata"]["ownerReferences"] = [self._owner]
        with self._lock:
            self._last_seen[name] = self._api.create(pod)
        return name

    def stop(self, ids: Sequence[str]) -> None:
        for name in ids:
            self._api.delete("Pod", name)

    def kill(self, ids: Sequence[str]) -> None:
        with self._lock:
            for name in ids:
                if name in self._last_seen and status_of(self._last_seen[name]).phase == "running":
                    self._force_at[name] = time.monotonic() + SELF_KILL_WITHIN
                else:
                    self._api.delete("Pod", name, grace_seconds=0)

    def poll(self) -> list[NodeStatus]:
        with self._lock:
            selector = selector_of(self._job_name, "node")
            pods, version = self._api.pods(selector)
            listed = {pod["metadata"]["name"]: pod for pod in pods}
            gone = {name: pod for name, pod in self._last_seen.items() if name not in listed}
            # An evicted pod is deleted as soon as its status says how it ended, so a listing may miss that.
            if self._version and any(status_of(pod).phase != "ended" for pod in gone.values()):
                gone |= {
                    pod["metadata"]["name"]: pod for pod in self._api.deleted_pods(selector, self._version)
                }
            for name, pod in listed.items():
                self._remove_if_stuck(name, pod)
            self._last_seen, self._version = listed, version
            self._force_at = {name: due for name, due in self._force_at.items() if name in listed}
        return [*map(status_of, pods), *(status_of(pod, is_gone=True) for pod in gone.values())]

    def _remove_if_stuck(self, name: str, pod: Resource) -> None:
        """Deletes a pod that would otherwise keep its GPUs, or its name's place in the job, for ever."""
        now, status = time.monotonic(), status_of(pod)
        if (grace := pod["metadata"].get("deletionGracePeriodSeconds")) is not None:
            self._force_at.setdefault(name, now + grace + KUBELET_MARGIN)
        # One whose image cannot be pulled stays Pending, and one with a sidecar stays Running.
        lingers = status.phase == "ended" and pod["status"]["phase"] not in ("Succeeded", "Failed")
        if now >= self._force_at.get(name, float("inf")):
            self._api.delete("Pod", name, grace_seconds=0)
        elif lingers and grace is None:
            self._api.delete("Pod", name)

    def close(self) -> None:
        for pod in self._api.pods(selector_of(self._job_name, "node"))[0]:
            self._api.delete("Pod", pod["metadata"]["name"], grace_seconds=0)
