"""eb.KubeCluster and `launch --on kubernetes` on the control plane, with the rights of the recipe."""

import json
import shutil
import socket

import pytest

import elasticboard as eb
from elasticboard import events as ev
from elasticboard.cli import main
from elasticboard.log import open_log
from tests.kube.kubelet import IMAGE
from tests.kube.namespace import WORKER
from tests.real.conftest import trains
from tests.waiting import wait_for

AWKWARD = ["$(PET_BOARD_LOG)", "$5", "$$a$$$", "a b\n'c\"", "--nnodes=9", "yes", ""]


@pytest.fixture
def usual(namespace, submitter):
    """The options with which a job works."""
    return {"image": IMAGE, "log": namespace.shared / "logs", "volumes": {str(namespace.shared): "shared"}}


def assert_refused(namespace, message, target=WORKER, /, **options):
    with pytest.raises(eb.LaunchError, match=message):
        eb.KubeCluster(target, **options)
    namespace.wait_until_empty()
    assert not open_log(options["log"]).jobs()


def test_a_refused_submission_gives_the_servers_message_and_leaves_nothing(namespace, usual):
    refusals = {
        'cannot create resource "jobs" .* namespace "kube-system".*kubernetes-rbac.yaml': {
            "namespace": "kube-system"
        },
        'serviceaccount "nobody" not found.*kubernetes-rbac.yaml': {"service_account": "nobody"},
        'Invalid value: "Not A Name"': {"service_account": "Not A Name"},
        'unknown field "spec.nodeSelecter"': {"pod": {"spec": {"nodeSelecter": {"a": "b"}}}},
        "quantities must match": {"resources": {"memory": "64GB"}},
        "is on none of their volumes.*etcd://": {"volumes": {}},
        'failed to pull image "typo": not found': {"image": "typo"},
        "not started within start_timeout": {
            "volumes": usual["volumes"] | {"/data": "typo"},
            "start_timeout": 0.1,
        },
    }
    for message, options in refusals.items():
        assert_refused(namespace, message, **usual | options)


def test_the_supervisor_refuses_what_only_shows_in_a_pod(namespace, usual):
    assert_refused(namespace, "There is no script typo.py, neither", "typo.py", **usual)
    assert_refused(namespace, "The log is not shared", **usual, log_in_pods=f"{namespace.shared}/other")
    namespace.limit_gpus(8)
    namespace.kubelet.holds = lambda pod: "node" in pod["metadata"]["name"]
    assert_refused(namespace, "exceeded quota: gpus", **usual, nodes=2, gpus_per_node=8)  # the first one fits


def test_launch_prints_a_refusal(namespace, submitter, capsys):
    assert (
        main(["launch", "--on=kubernetes", f"--image={IMAGE}", "--namespace=kube-system", str(WORKER)]) == 2
    )
    assert "is forbidden" in capsys.readouterr().err


def test_a_notebook_in_a_pod_needs_only_an_image(namespace, submitter, monkeypatch):
    container = {
        "name": "lab",
        "image": "lab",
        "volumeMounts": [{"name": "home", "mountPath": str(namespace.shared)}],
    }
    volume = {"name": "home", "persistentVolumeClaim": {"claimName": "shared"}}
    spec = {"serviceAccountName": "my-notebook", "containers": [container], "volumes": [volume]}
    namespace.create("v1", "Pod", "lab-0", spec=spec)
    monkeypatch.setattr("elasticboard.launcher.kube.mounts.runs_in_pod", lambda: True)
    monkeypatch.setattr("elasticboard.launcher.kube.submission.runs_in_pod", lambda: True)
    monkeypatch.setattr(socket, "gethostname", lambda: "lab-0")
    monkeypatch.chdir(namespace.shared)
    manifest = eb.KubeCluster("train.py", nodes=4, gpus_per_node=8, image=IMAGE, start=False).manifest()
    for line in ("claimName: shared", "serviceAccountName: my-notebook", f"- {namespace.shared}/train.py"):
        assert line in manifest


def test_a_job_outlives_an_eviction_an_exclusion_and_its_supervisor(namespace, usual, inbox, monkeypatch):
    script = shutil.copy(WORKER, "my script.py")  # where no pod can see it
    monkeypatch.chdir(namespace.shared)
    (namespace.shared / "train").touch()
    cluster = eb.KubeCluster(
        namespace.shared.parent / script,
        nodes=1,
        args=AWKWARD,
        name="1 $(model)",
        env={"GREETING": "$(PET_BOARD_LOG)", "HF_TOKEN": "hf_$(secret)"},
        alert=inbox.url,
        gpus_per_node=8,
        nproc_per_node=1,
        **usual,
    )
    feed = cluster._feed

    def latest(kind):
        return {event.target: event for event in feed.refresh().job.all(kind)}

    first = trains(feed, 1)
    [place] = namespace.places()
    assert (place["args"], place["GREETING"], place["HF_TOKEN"]) == (
        AWKWARD,
        "$(PET_BOARD_LOG)",
        "hf_$(secret)",
    )
    kinds = (("batch/v1", "Job"), ("v1", "Pod"), ("v1", "ConfigMap"))
    on_display = json.dumps([namespace.list(*kind) for kind in kinds]) + cluster.manifest()
    assert "hf_$" not in on_display and inbox.url not in on_display
    assert feed.refresh().job.name == "1 $(model)"

    namespace.evict(namespace.pod(place["host"]))
    second = trains(feed, 1, after=first.number, steps=0)
    assert int((namespace.shared / "saved").read_text()) == feed.refresh().job.rounds[0].steps
    assert (latest(ev.NodeEnded)["node-0"].cause, latest(ev.NodeEnded)["node-0"].requeued) == (
        "evicted",
        True,
    )

    namespace.evict(namespace.supervisor())
    third = trains(feed, 1, after=second.number, steps=0)
    assert len(feed.refresh().job.all(ev.NodeAllocated)) == 2  # the node has kept its pod
    assert [item.summary for item in feed.refresh().findings if item.severity == "error"] == []

    cluster = eb.KubeCluster.from_job(cluster.job.id)
    bad_machine = latest(ev.NodeAllocated)["node-0"].host
    namespace.kubelet.holds = lambda pod: pod["metadata"]["labels"]["elasticboard/node"] == "node-2"
    cluster.scale(2)
    trains(feed, 2, after=third.number, steps=0)
    cluster.exclude("node-0")
    wait_for(lambda: latest(ev.NodeEnded)["node-0"].asked, "the excluded node to give its GPUs back")
    wait_for(lambda: "node-2" in latest(ev.NodeQueued), "its replacement")
    [spec] = (pod["spec"] for pod in namespace.list("v1", "Pod") if "node-2" in pod["metadata"]["name"])
    assert bad_machine in json.dumps(spec["affinity"])

    [job] = namespace.list("batch/v1", "Job")
    path = f"/apis/batch/v1/namespaces/{namespace.name}/jobs/{job['metadata']['name']}"
    namespace.plane.call("DELETE", path, {"propagationPolicy": "Background"})  # as kubectl does
    namespace.wait_until_empty()
    assert (cluster.job.state, feed.refresh().job.restarts) == ("stopped", 0)
