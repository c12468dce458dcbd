"""One test's namespace, as the cluster's administrator sees it."""

import json
import secrets
from pathlib import Path

import yaml

from tests.kube.control_plane import path_of
from tests.waiting import wait_for

RECIPES = Path(__file__).parents[2] / "docs/recipes"
WORKER = Path(__file__).with_name("worker.py")
KINDS = (("batch/v1", "Job"), ("v1", "Pod"), ("v1", "Secret"), ("v1", "Service"), ("v1", "ConfigMap"))


def recipe(name, replacements=None):
    """Returns the objects of a recipe, after the edits that a user would make in its text."""
    text = (RECIPES / name).read_text()
    for old, new in (replacements or {}).items():
        assert old in text, old
        text = text.replace(old, str(new))
    return list(yaml.safe_load_all(text))


class Namespace:
    """Pods that mount its claim `shared` see the folder `self.shared`, and nothing else of the test's."""

    def __init__(self, plane, kubelet, folder):
        self.plane, self.kubelet = plane, kubelet
        self.name = f"research-{secrets.token_hex(2)}"
        self.shared = folder / "shared"
        self.shared.mkdir()
        kubelet.hidden, kubelet.holds = [folder], lambda pod: False
        plane.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.name}})
        accounts = f"/api/v1/namespaces/{self.name}/serviceaccounts"
        wait_for(lambda: plane.request("GET", f"{accounts}/default").ok, "the namespace's service account")
        self._add_claim()

    def _add_claim(self):
        size, modes = {"storage": "1Gi"}, ["ReadWriteMany"]
        volume = {"capacity": size, "accessModes": modes, "hostPath": {"path": str(self.shared)}}
        self.create("v1", "PersistentVolume", self.name, spec=volume)
        claim = {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": "shared", "annotations": {"pv.kubernetes.io/bind-completed": "yes"}},
            "spec": {"accessModes": modes, "resources": {"requests": size}, "volumeName": self.name},
        }
        self.apply([claim])

    def create(self, version, kind, name, **fields):
        return self.apply([{"apiVersion": version, "kind": kind, "metadata": {"name": name}, **fields}])[0]

    def apply(self, items, **query):
        return [self.plane.create(item, self.name, **query) for item in items]

    def list(self, version, kind):
        return self.plane.call("GET", path_of({"apiVersion": version, "kind": kind}, self.name))["items"]

    def contents(self):
        """Returns the kind and name of everything that a submission can leave behind."""
        return [
            (kind, item["metadata"]["name"]) for version, kind in KINDS for item in self.list(version, kind)
        ]

    def wait_until_empty(self):
        """Asks about one kind at a time, which spares the API server most of the listings."""
        for kind in KINDS:
            wait_for(lambda kind=kind: not self.list(*kind), f"the deletion of every {kind[1]}")

    def pod(self, host):
        """Waits until a pod with this host name runs, and returns it."""

        def running():
            pods = (pod for pod in self.list("v1", "Pod") if "deletionTimestamp" not in pod["metadata"])
            named = (pod for pod in pods if pod["spec"].get("hostname", pod["metadata"]["name"]) == host)
            return next((pod for pod in named if pod["status"]["phase"] == "Running"), None)

        return wait_for(running, f"a running pod for {host}")

    def supervisor(self):
        [pod] = (pod for pod in self.list("v1", "Pod") if "supervisor" in pod["metadata"]["labels"].values())
        return pod

    def limit_gpus(self, count):
        self.create("v1", "ResourceQuota", "gpus", spec={"hard": {"requests.nvidia.com/gpu": str(count)}})
        wait_for(lambda: self.list("v1", "ResourceQuota")[0]["status"], "the quota to apply")

    def places(self):
        """Returns what each WORKER that has run in the shared folder has noted."""
        path = self.shared / "places"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def evict(self, pod):
        """Does what `kubectl drain` does to a pod."""
        name = pod["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        self.plane.call("POST", f"/api/v1/namespaces/{self.name}/pods/{name}/eviction", eviction)

    def ending_of_job(self):
        """Waits until the namespace's one Job has ended, and returns the condition that says how."""

        def ending():
            [job] = self.list("batch/v1", "Job")
            conditions = job["status"].get("conditions", [])
            return next((item for item in conditions if item["type"] in ("Complete", "Failed")), None)

        return wait_for(ending, "the Job's end")

    def close(self):
        self.kubelet.holds = lambda pod: True
        self.plane.call("DELETE", f"/apis/batch/v1/namespaces/{self.name}/jobs")
        for name, output in self.kubelet.clear():
            print(f"--- {name}\n{output[-4000:]}")  # pytest shows it if the test has failed
        self.plane.call("DELETE", f"/api/v1/namespaces/{self.name}/pods", {"gracePeriodSeconds": 0})
