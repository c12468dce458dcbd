"""A real Kubernetes control plane on loopback: etcd, API server, controller manager and scheduler."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import requests
import trustme

from benchmarks.etcd_server import Etcd
from benchmarks.nodes import free_port
from tests.waiting import wait_for

PROGRAMS = {
    name: shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent)
    for name in ("kube-apiserver", "kube-controller-manager", "kube-scheduler")
}
CONTROLLERS = "job,garbagecollector,serviceaccount,resourcequota"
CLUSTER_WIDE = ("Namespace", "Node", "PersistentVolume", "PriorityClass")


def path_of(item, namespace=None):
    """Returns where the API server keeps objects of this one's kind."""
    version, kind = item["apiVersion"], item["kind"].lower()
    plural = f"{kind[:-1]}ies" if kind.endswith("y") else f"{kind}es" if kind.endswith("s") else f"{kind}s"
    scope = "" if item["kind"] in CLUSTER_WIDE else f"/namespaces/{namespace}"
    return f"/{'apis' if '/' in version else 'api'}/{version}{scope}/{plural}"


class ControlPlane:
    """Its methods call the API server as the administrator, and not through the product's client."""

    def __init__(self, folder):
        self.folder = folder
        self.url = f"https://127.0.0.1:{free_port()}"
        self._token = secrets.token_hex(16)
        self._authority = str(folder / "ca.pem")
        self._running = contextlib.ExitStack()
        self._session = requests.Session()  # a handshake for each request would cost more than the jobs do
        self._session.trust_env = False

    def start(self):
        folder, authority = self.folder, trustme.CA()
        authority.cert_pem.write_to_path(self._authority)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        authority.private_key_pem.write_to_path(folder / "signing.pem")
        (folder / "tokens.csv").write_text(f"{self._token},admin,1,system:masters\n")
        etcd = self._running.enter_context(Etcd(folder / "etcd"))
        server = self._run(
            "kube-apiserver",
            f"--etcd-servers=http://{etcd.endpoints}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self.url.rpartition(':')[2]}",
            "--endpoint-reconciler-type=none",
            f"--tls-cert-file={folder}/server.pem",
            f"--tls-private-key-file={folder}/server.pem",
            f"--token-auth-file={folder}/tokens.csv",
            "--authorization-mode=RBAC",
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",  # as OpenShift has it
            "--service-cluster-ip-range=127.96.0.0/24",
            f"--service-account-issuer={self.url}",
            f"--service-account-key-file={folder}/signing.pem",
            f"--service-account-signing-key-file={folder}/signing.pem",
            "--enable-priority-and-fairness=false",
        )

        def is_ready():
            assert server.poll() is None, (folder / "kube-apiserver.out").read_text()[-2000:]
            with contextlib.suppress(requests.ConnectionError):
                return self.request("GET", "/readyz").ok

        wait_for(is_ready, "the API server")
        kubeconfig = self._write_kubeconfig(folder / "admin.json", self._token, "default")
        shared = (f"--kubeconfig={kubeconfig}", "--leader-elect=false", "--secure-port=0")
        self._run("kube-controller-manager", *shared, f"--controllers={CONTROLLERS}")
        self._run("kube-scheduler", *shared)

    def _run(self, name, *flags):
        with (self.folder / f"{name}.out").open("w") as output:
            process = subprocess.Popen(
                [PROGRAMS[name], *flags],
                env={"PATH": os.defpath, "GOGC": "400"},  # memory is plentiful, and CPU is not
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self._running.callback(process.wait)
        self._running.callback(process.kill)
        return process

    def close(self):
        self._running.close()
        self._session.close()

    def request(self, method, path, body=None, *, stream=False, **query):
        content = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        return self._session.request(
            method,
            self.url + path,
            params=query,
            json=body,
            headers={"Authorization": f"Bearer {self._token}", "Content-Type": content},
            verify=self._authority,
            stream=stream,
            timeout=None if stream else 60,
        )

    def call(self, method, path, body=None, **query):
        """Returns the answer to a request that must succeed."""
        answer = self.request(method, path, body, **query)
        assert answer.ok, answer.text
        return answer.json()

    def create(self, item, namespace=None, **query):
        return self.call("POST", path_of(item, namespace), item, fieldValidation="Strict", **query)

    def kubeconfig_of(self, namespace, account):
        """Returns a file that gives this service account's rights on this control plane."""
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        token = self.call("POST", path, {"spec": {}})["status"]["token"]
        return self._write_kubeconfig(self.folder / f"{secrets.token_hex(4)}.json", token, namespace)

    def _write_kubeconfig(self, path, token, namespace):
        cluster = {"server": self.url, "certificate-authority": self._authority}
        context = {"cluster": "test", "user": "test", "namespace": namespace}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": context}],
        }
        path.write_text(json.dumps(config))
        return path
