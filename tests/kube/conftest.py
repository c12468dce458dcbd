import contextlib
import os
import subprocess

import pytest

from tests.conftest import need_etcd
from tests.kube.container import UNSHARE
from tests.kube.control_plane import PROGRAMS, ControlPlane
from tests.kube.kubelet import Kubelet
from tests.kube.namespace import Namespace, recipe
from tests.skipping import skip_outside_ci
from tests.waiting import wait_for


def need_kubernetes():
    if missing := [name for name, path in PROGRAMS.items() if not path]:
        skip_outside_ci(f"{', '.join(missing)} not installed: run `make servers`")
    if os.geteuid() or subprocess.run(["env", *UNSHARE, "true"], capture_output=True).returncode:
        skip_outside_ci("the stand-in kubelet needs root, and mount and PID namespaces")
    need_etcd()


@pytest.fixture(scope="package")
def control_plane(tmp_path_factory):
    """One control plane and its kubelet, for all tests of this folder."""
    need_kubernetes()
    with contextlib.closing(ControlPlane(tmp_path_factory.mktemp("kubernetes"))) as plane:
        plane.start()
        kubelet = Kubelet(plane)
        kubelet.start()
        with contextlib.closing(kubelet):
            yield plane, kubelet


@pytest.fixture
def namespace(control_plane, tmp_path, no_leaks):
    plane, kubelet = control_plane
    with contextlib.closing(Namespace(plane, kubelet, tmp_path)) as namespace:
        yield namespace
    errors, kubelet.errors = kubelet.errors, []
    assert not errors


@pytest.fixture
def submitter(namespace, monkeypatch):
    """Gives this process, and the supervisor, exactly the rights of the recipe."""
    namespace.apply(recipe("kubernetes-rbac.yaml"))
    namespace.create("v1", "ServiceAccount", "my-notebook")
    monkeypatch.setenv("KUBECONFIG", str(namespace.plane.kubeconfig_of(namespace.name, "my-notebook")))
    user = f"system:serviceaccount:{namespace.name}:my-notebook"
    wish = {"namespace": namespace.name, "verb": "create", "resource": "secrets"}
    question = {"spec": {"user": user, "resourceAttributes": wish}}
    path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    wait_for(lambda: namespace.plane.call("POST", path, question)["status"]["allowed"], "the rights to apply")
