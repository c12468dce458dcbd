"""Starts and ends a job's nodes as pods. It runs in the supervisor's own pod."""

import secrets
import threading
import time
from collections.abc import Iterable, Mapping, Sequence

from elasticboard.events import Event
from elasticboard.launcher.kube.client import Api, Resource
from elasticboard.launcher.kube.pod_status import NODE_LABEL, status_of
from elasticboard.launcher.kube.pods import node_pod, selector_of
from elasticboard.launcher.scheduler import NodeStatus, Refused, Scheduler
from elasticboard.state import Job

# Seconds that an agent has to kill itself on the command. Deleting a pod always begins with SIGTERM.
SELF_KILL_WITHIN = 5.0
KUBELET_MARGIN = 30.0  # seconds past a pod's grace period, after which its kubelet is taken to be gone
_EXCEEDED = "exceeded quota"  # in the API server's message; the status code is that of any missing right


class KubeScheduler(Scheduler):
    """The nodes are bare pods, since a Job's controller would replace one that was killed on purpose."""

    name = "kubernetes"
    poll_every = (0.5, 3.0)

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
        self._is_submitted = False  # the job's first pods have all been accepted
        self._over_quota: dict[str, Resource] = {}  # pods that have yet to be made, by name

    def observe(self, job: Job) -> Iterable[Event]:
        self._is_submitted = True  # the supervisor calls this only after its first starts
        return ()

    def start(self, node: str, avoid: Mapping[str, str]) -> str:
        name = f"{self._job_name}-{node}-{secrets.token_hex(2)}"
        pod = node_pod(self._template, name, node, set(avoid.values()))
        pod["metadata"]["ownerReferences"] = [self._owner]
        with self._lock:
            try:
                self._last_seen[name] = self._api.create(pod)
            except Refused as reason:
                # A replacement often comes a moment before the quota has been given its predecessor's share.
                if not (self._is_submitted and _EXCEEDED in str(reason)):
                    raise
                self._over_quota[name] = pod
        return name

    def _retry_over_quota(self) -> list[NodeStatus]:
        """Makes the pods that the quota has room for by now, and returns the others' status."""
        waiting, reason = [], ""
        for name, pod in list(self._over_quota.items()):
            try:
                if not reason:  # they are all of one size
                    self._last_seen[name] = self._api.create(pod)
                    del self._over_quota[name]
                    continue
            except Refused as error:
                reason = str(error).partition("is forbidden: ")[2] or str(error)
            waiting.append(NodeStatus(pod["metadata"]["labels"][NODE_LABEL], name, "queued", reason))
        return waiting

    def stop(self, ids: Sequence[str]) -> None:
        with self._lock:
            for name in ids:
                self._over_quota.pop(name, None)
                self._api.delete("Pod", name)

    def kill(self, ids: Sequence[str]) -> None:
        with self._lock:
            for name in ids:
                self._over_quota.pop(name, None)
                if name in self._last_seen and status_of(self._last_seen[name]).phase == "running":
                    self._force_at[name] = time.monotonic() + SELF_KILL_WITHIN
                else:
                    self._api.delete("Pod", name, grace_seconds=0)

    def poll(self) -> list[NodeStatus]:
        with self._lock:
            over_quota = self._retry_over_quota()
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
            for name in listed:  # it was made although no answer came back
                self._over_quota.pop(name, None)
            self._force_at = {name: due for name, due in self._force_at.items() if name in listed}
        return [*over_quota, *map(status_of, pods), *(status_of(pod, is_gone=True) for pod in gone.values())]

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
        with self._lock:
            self._over_quota.clear()
        for pod in self._api.pods(selector_of(self._job_name, "node"))[0]:
            self._api.delete("Pod", pod["metadata"]["name"], grace_seconds=0)
