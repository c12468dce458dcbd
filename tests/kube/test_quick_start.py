"""The quick-start notebook on the control plane, in a real browser."""

import os
import shutil

import pytest

from elasticboard import events as ev
from elasticboard.reading.feed import Feed
from tests.board.conftest import browser, visit  # noqa: F401
from tests.board.quick_start import quick_start_on
from tests.board.test_jupyter import lab  # noqa: F401
from tests.kube.kubelet import IMAGE


@pytest.fixture(scope="module", autouse=True)
def labs_kubeconfig(tmp_path_factory):
    """Where the lab's kernels look. The lab starts before there is a namespace, so the test fills it in."""
    path = tmp_path_factory.mktemp("lab-kubeconfig") / "config"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", str(path))
        yield path


def test_the_quick_start_trains_scales_and_recovers_by_the_boards_buttons(
    namespace,
    submitter,
    labs_kubeconfig,
    lab,  # noqa: F811
    visit,  # noqa: F811
):
    shutil.copy(os.environ["KUBECONFIG"], labs_kubeconfig)
    volumes = {str(lab.folder): {"hostPath": {"path": str(lab.folder)}}}
    checkpoint = str(lab.folder / "model.pt")
    line = f"eb.KubeCluster(train, args=[{checkpoint!r}], nodes=1, image={IMAGE!r}, volumes={volumes})"
    job = quick_start_on(lab, visit, line)
    logged = Feed.open(lab.folder / "log", job.id).refresh().job
    assert [(event.target, event.cause) for event in logged.all(ev.NodeEnded)] == [("node-0", "killed")]
    namespace.wait_until_empty()
