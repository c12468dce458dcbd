import contextlib
import os
import subprocess

import pytest

from tests.conftest import need_etcd
from tests.kube.container import UNSHARE
from tests.kube.control_plane import PROGRAMS, ControlPlane
from tests.kube.kubelet import Kubelet
from tests.kube.namespace import Namespace


def need_kubernetes():
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    if missing := [name for name, path in PROGRAMS.items() if not path]:
        give_up(f"{', '.join(missing)} not installed: run `make servers`")
    if os.geteuid() or subprocess.run(["env", *UNSHARE, "true"], capture_output=True).returncode:
        give_up("the stand-in kubelet needs root, and mount and PID namespaces")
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
