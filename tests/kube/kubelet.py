"""A stand-in for the kubelets of a few machines. It runs each pod that is bound to one, and reports on it."""

import itertools
import json
import queue
import random
import threading
import time
from dataclasses import dataclass
from datetime import UTC, datetime

from tests.kube.container import Container, MissingObject

IMAGE = "my-training-image"  # the only one that can be pulled
MACHINES = [f"machine-{number}" for number in range(4)]
CAPACITY = {"cpu": "64", "memory": "512Gi", "pods": "30", "nvidia.com/gpu": "8"}
TICK = 0.1  # seconds


@dataclass
class _Run:
    """What has become of one pod."""

    pod: dict
    address: str
    container: Container | None = None
    waiting_for: str = ""
    started: float = 0.0
    signalled: float | None = None
    ending: dict | None = None  # what its status will say of why it was ended
    container_reason: str = ""
    reported: bool = False
    removed: bool = False

    @property
    def name(self):
        return self.pod["metadata"]["name"]

    @property
    def path(self):
        return f"/api/v1/namespaces/{self.pod['metadata']['namespace']}/pods/{self.name}"

    @property
    def is_running(self):
        return bool(self.container) and self.container.exit_code is None


class Kubelet:
    def __init__(self, plane):
        self._plane = plane
        self._hosts_file = plane.folder / "hosts"
        self._runs = {}
        self._changes = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._closed = False
        network = f"127.{random.randrange(100, 250)}.{random.randrange(256)}"
        self._addresses = (f"{network}.{number}" for number in itertools.cycle(range(1, 255)))
        self.hidden = []  # folders of this machine that pods do not have
        self.holds = lambda pod: False  # whether this pod's image is still being pulled
        self.errors = []

    def start(self):
        for name in MACHINES:
            metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}}
            status = {"capacity": CAPACITY, "conditions": [{"type": "Ready", "status": "True"}]}
            self._plane.create({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status})
            self._plane.call("PATCH", f"/api/v1/nodes/{name}", {"spec": {"taints": None}})
        self._write_hosts()
        changes = self._plane.request(
            "GET", "/api/v1/pods", stream=True, watch="true", resourceVersion="0", timeoutSeconds=86400
        )
        threading.Thread(target=self._watch, args=(changes,), daemon=True).start()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def close(self):
        self._closed = True
        self._thread.join()

    def clear(self):
        """Kills every container, and returns what each has printed."""
        with self._lock:
            runs = [run for run in self._runs.values() if run.container]
            for run in runs:
                run.container.kill()
            self._runs.clear()
        return [(run.name, run.container.output) for run in runs]

    def output(self, prefix):
        """Returns what all pods whose names begin like this have printed, also those that are gone."""
        runs = [run for run in list(self._runs.values()) if run.container and run.name.startswith(prefix)]
        return "".join(run.container.output for run in runs)

    def run_out_of_memory(self, pod):
        with self._lock:
            run = self._runs[pod["metadata"]["uid"]]
            run.container_reason = "OOMKilled"
            run.container.kill()

    def _watch(self, changes):
        try:
            for line in changes.iter_lines(chunk_size=None):
                self._changes.put(json.loads(line))
        except OSError:  # the API server has been stopped
            pass

    def _run(self):
        while not self._closed:
            time.sleep(TICK)
            with self._lock:
                while not self._changes.empty():
                    self._note(self._changes.get())
                for run in self._runs.values():
                    try:
                        self._reconcile(run)
                    except Exception as error:  # the fixture fails the test
                        self.errors.append(error)
                        run.reported = True

    def _note(self, change):
        pod = change["object"]
        uid = pod["metadata"]["uid"]
        if uid not in self._runs:
            if not pod["spec"].get("nodeName") or pod["status"]["phase"] != "Pending":
                return
            self._runs[uid] = _Run(pod, next(self._addresses))
        self._runs[uid].pod = pod
        self._runs[uid].removed |= change["type"] == "DELETED"

    def _reconcile(self, run):
        metadata, spec = run.pod["metadata"], run.pod["spec"]
        deleted = "deletionTimestamp" in metadata or run.removed
        if not run.container and not deleted and not run.reported:
            self._start(run)
        elif run.is_running:
            if time.monotonic() - run.started > spec.get("activeDeadlineSeconds", float("inf")):
                message = "Pod was active on the node longer than the specified deadline"
                run.ending = {"reason": "DeadlineExceeded", "message": message}
            if (deleted or run.ending) and run.signalled is None and run.container.terminate():
                run.signalled = time.monotonic()
            grace = metadata.get("deletionGracePeriodSeconds", spec["terminationGracePeriodSeconds"])
            if run.signalled and time.monotonic() - run.signalled >= grace:
                run.container.kill()
        elif not run.reported:
            run.reported = True
            self._report_end(run)
            self._write_hosts()
        elif deleted and not run.removed:
            run.removed = True
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": metadata["uid"]}}
            self._plane.request("DELETE", run.path, options)

    def _start(self, run):
        image = run.pod["spec"]["containers"][0]["image"]
        if image != IMAGE:
            return self._report_wait(run, "ErrImagePull", f'failed to pull image "{image}": not found')
        if self.holds(run.pod):
            return self._report_wait(run, "ContainerCreating")
        folder = self._plane.folder / run.pod["metadata"]["uid"]
        try:
            run.container = Container(
                self._plane, run.pod, run.address, folder, self._hosts_file, self.hidden
            )
        except MissingObject as error:
            return self._report_wait(run, "CreateContainerConfigError", str(error))
        run.started = time.monotonic()
        self._write_hosts()
        return self._report(run, {"phase": "Running", "podIP": run.address}, {"running": {}})

    def _report_wait(self, run, reason, message=""):
        if reason != run.waiting_for:
            run.waiting_for = reason
            self._report(run, {"phase": "Pending"}, {"waiting": {"reason": reason, "message": message}})

    def _report_end(self, run):
        code = run.container.exit_code if run.container else 137
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        reason = run.container_reason or ("Error" if code else "Completed")
        end = {"exitCode": code, "reason": reason, "finishedAt": now}
        policy = run.pod["spec"]["containers"][0]["terminationMessagePolicy"]
        if code and run.container and policy == "FallbackToLogsOnError":
            end["message"] = run.container.output[-2048:]
        phase = "Failed" if code or run.ending else "Succeeded"
        self._report(run, {"phase": phase, **(run.ending or {})}, {"terminated": end})

    def _report(self, run, status, state):
        spec = run.pod["spec"]["containers"][0]
        container = {
            "name": spec["name"],
            "image": spec["image"],
            "state": state,
            "ready": "running" in state,
        }
        patch = {"metadata": {"uid": run.pod["metadata"]["uid"]}, "status": status}
        patch["status"]["containerStatuses"] = [container]
        answer = self._plane.request("PATCH", f"{run.path}/status", patch)
        assert answer.ok or answer.status_code in (404, 409) or run.removed, answer.text

    def _write_hosts(self):
        """Stands in for the cluster's DNS, as far as headless Services need it."""
        lines = ["127.0.0.1 localhost"]
        services = self._plane.call("GET", "/api/v1/services")["items"]
        for run in (run for run in self._runs.values() if run.is_running):
            metadata, spec = run.pod["metadata"], run.pod["spec"]
            names = [spec.get("hostname") or run.name]
            for service in services:
                name, selector = service["metadata"]["name"], service["spec"].get("selector", {})
                if service["metadata"]["namespace"] != metadata["namespace"]:
                    continue
                if name == spec.get("subdomain"):
                    names.insert(0, f"{names[0]}.{name}")
                elif selector and selector.items() <= metadata.get("labels", {}).items():
                    names.append(name)
            lines.append(" ".join([run.address, *names]))
        text = "\n".join(lines).ljust(4096) + "\n"  # written in place and whole, since pods have it mounted
        self._hosts_file.touch()
        with self._hosts_file.open("r+") as file:
            file.write(text)
