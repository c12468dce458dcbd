"""What KubeCluster would submit, and what it reads from a pod. No cluster is asked."""

import base64
import sys
from pathlib import Path

import pytest
import yaml

import elasticboard as eb
from elasticboard.cli import main
from elasticboard.launcher.kube.mounts import shared_volumes
from elasticboard.launcher.kube.pod_status import status_of
from elasticboard.launcher.kube.pods import node_pod
from elasticboard.launcher.kube.workload import object_name
from tests.kube.namespace import RECIPES


def objects(target="train.py", show_secrets=True, **options):
    """Returns the manifest's objects by kind, and the nodes' template as "Pod"."""
    text = eb.KubeCluster(target, image="image", start=False, **options).manifest(show_secrets=show_secrets)
    found = {item["kind"]: item for item in yaml.safe_load_all(text)}
    return found | {"Pod": yaml.safe_load(found["ConfigMap"]["data"]["job.yaml"])["node_pod"]}


def sent_files(found):
    [volume] = (item["secret"] for item in found["Pod"]["spec"]["volumes"] if "secret" in item)
    return {item["path"]: base64.b64decode(found["Secret"]["data"][item["key"]]) for item in volume["items"]}


def test_the_recipes_are_the_manifests(monkeypatch, capsys):
    monkeypatch.setattr("elasticboard.launcher.submission.new_job_id", lambda name: f"{name}-1")
    header, _, text = (RECIPES / "kubernetes.yaml").read_text().partition("---\n")
    [command] = (line.split()[2:] for line in header.replace("\\\n#", "").splitlines() if "--dry-run" in line)
    cluster = eb.KubeCluster(
        "/shared/train.py",
        nodes=4,
        gpus_per_node=8,
        image="my-training-image",
        volumes={"/shared": "shared"},
        log="/shared/elasticboard-logs",
        start=False,
    )
    assert cluster.manifest() == text
    indexed = (RECIPES / "kubernetes-indexed-job.yaml").read_text().partition("---\n")[2]
    assert cluster.manifest(standalone=True) == indexed
    assert (main(command), capsys.readouterr().out) == (0, text)


def test_a_script_travels_with_its_files_unless_the_pods_have_it(tmp_path):
    for name in ("train.py", "my lib/a.py", "my lib/.env", "my lib/__pycache__/a.pyc"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)
    assert sent_files(objects(files=["my lib"])) == {"train.py": b"train.py", "my lib/a.py": b"my lib/a.py"}
    on_volume = objects(volumes={tmp_path: "claim"})
    [agent] = on_volume["Pod"]["spec"]["containers"]
    assert (agent["command"][-1], agent["workingDir"]) == (f"{tmp_path}/train.py", str(tmp_path))
    in_image = objects("app/main.py")
    assert in_image["Pod"]["spec"]["containers"][0]["command"][-1] == "app/main.py"
    assert "Secret" not in on_volume | in_image


def test_credentials_are_only_in_the_secret_and_hidden_there():
    Path("ca.pem").write_text("certificate")
    options = {
        "log": "etcd://me:hunter2@127.0.0.1:1/jobs?ca_cert=ca.pem",
        "alert": "http://127.0.0.1:1/hunter3",
        "env": {"WANDB_API_KEY": "hunter4", "TOKENIZERS_PARALLELISM": "false"}
        | {"PGPASSWORD": "hunter6", "HTTPS_PROXY": "http://me:hunter7@127.0.0.1:1"},
        "secrets": {"DATABASE": "hunter5"},
    }
    found = objects(**options)
    assert sent_files(found) == {".etcd/ca_cert": b"certificate"}
    values = b"".join(map(base64.b64decode, found.pop("Secret")["data"].values()))
    assert (values.count(b"hunter"), "hunter" in str(found)) == (6, False)
    assert {"name": "TOKENIZERS_PARALLELISM", "value": "false"} in found["Pod"]["spec"]["containers"][0][
        "env"
    ]
    assert "ELASTICBOARD_ALERT" not in str(found["Pod"])
    assert set(objects(show_secrets=False, **options)["Secret"]["data"].values()) == {"(hidden)"}


def test_a_standalone_job_meets_in_its_logs_etcd():
    cluster = eb.KubeCluster(
        "a.py", image="image", log="etcd://me:hunter2@127.0.0.1:1,127.0.0.1:2/jobs", start=False
    )
    text = cluster.manifest(standalone=True)
    assert "--rdzv-backend=etcd3\n" in text and "--rdzv-endpoint=127.0.0.1:1,127.0.0.1:2\n" in text
    assert "hunter2" not in text


def test_overrides_merge_by_name_and_the_supervisor_gets_no_gpu():
    agent = {"name": "agent", "securityContext": {"runAsUser": 1000}, "resources": {"requests": {"cpu": "4"}}}
    spec = {"containers": [agent], "hostNetwork": True, "shareProcessNamespace": None}
    found = objects(gpus_per_node=8, node_selector={"pool": "gpu"}, pod={"spec": spec})
    node, supervisor = found["Pod"]["spec"], found["Job"]["spec"]["template"]["spec"]
    assert node["containers"][0]["resources"] == {"limits": {"nvidia.com/gpu": "8"}, "requests": {"cpu": "4"}}
    assert (node["dnsPolicy"], "shareProcessNamespace" in node) == ("ClusterFirstWithHostNet", False)
    assert supervisor["containers"][0]["securityContext"] == {"runAsUser": 1000}
    assert "gpu" not in str(supervisor) and "hostNetwork" not in supervisor


def test_every_term_of_the_users_affinity_keeps_off_an_excluded_machine():
    terms = [{"matchExpressions": [{"key": key, "operator": "Exists"}]} for key in "ab"]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    template = objects(pod={"spec": {"affinity": {"nodeAffinity": required}}})["Pod"]
    [changed] = node_pod(template, "pod", "node-0", {"bad"})["spec"]["affinity"]["nodeAffinity"].values()
    rule = {"key": "metadata.name", "operator": "NotIn", "values": ["bad"]}
    assert changed["nodeSelectorTerms"] == [term | {"matchFields": [rule]} for term in terms]
    assert "matchFields" not in str(template)


@pytest.mark.parametrize("name", ["train", "My_Model.v2", "7b", "x" * 27 + "-y" * 16])
def test_any_job_has_a_name_that_fits_its_pods_host_names(name):
    found = object_name(f"{name}-20260105-101500-ab12")
    assert found[0].islower() and found.endswith("-20260105-101500-ab12") and object_name(found) == found
    assert len(f"{found}-node-255-ab12") <= 63 and found.replace("-", "").isalnum()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpus_per_node": "8"}, "gpus_per_node must be a whole number"),
        ({"time_limit": "12:00:00"}, "time_limit must be a whole number of seconds"),
        ({"volumes": {"claim": "/shared"}}, "for each absolute path"),
        ({"tolerations": {"key": "gpu"}}, "tolerations must be a list"),
        ({"tolerations": ["gpu"]}, "Each of the tolerations is a dictionary"),
        ({"pod": {"hostNetwork": True}}, "belongs under 'spec'"),
        ({"pod": {"spec": {"priority": object()}}}, "pod holds something that is not plain data"),
        ({"files": ["missing.py"]}, "Cannot read .*missing.py"),
        ({"files": [".."]}, "cannot be sent to the pods"),
        ({"files": ["data.bin"]}, "With data.bin, the files for the pods exceed 1 MiB"),
    ],
)
def test_bad_options_are_explained(options, message):
    Path("train.py").write_text("pass")
    Path("data.bin").write_bytes(bytes(2**20))
    with pytest.raises((eb.LaunchError, ValueError, TypeError), match=message):
        objects(**options)


def test_a_missing_kubeconfig_or_client_is_explained(monkeypatch):
    with pytest.raises(
        eb.LaunchError, match=r"Cannot connect to Kubernetes with the kubeconfig .*no-such-config"
    ):
        eb.KubeCluster("train.py", image="image")
    monkeypatch.setitem(sys.modules, "kubernetes", None)
    with pytest.raises(eb.LaunchError, match=r"pip install '.\[kubernetes\]'"):
        eb.KubeCluster("train.py", image="image")
    assert not list(Path().glob("elasticboard-logs/*"))


def pod(phase, state, *conditions, **status):
    conditions = [dict(zip(("type", "status", "reason"), item, strict=True)) for item in conditions]
    containers = [{"name": "sidecar", "state": {"running": {}}}, {"name": "agent", "state": state}]
    status |= {"phase": phase, "conditions": conditions, "containerStatuses": containers}
    return {"metadata": {"name": "pod"}, "spec": {}, "status": status}


TAINTED = ("DisruptionTarget", "True", "DeletionByTaintManager")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (pod("Pending", {"waiting": {"reason": "ErrImagePull", "message": "i/o timeout"}}), "queued"),
        (pod("Pending", {"waiting": {"reason": "InvalidImageName"}}), "cannot_start"),
        (pod("Failed", {"terminated": {"exitCode": 128, "reason": "StartError"}}), "cannot_start"),
        (pod("Running", {"running": {}}, TAINTED), "running"),  # it is saving
        (pod("Running", {"running": {}}, TAINTED, ("Ready", "False", "")), "node_failure"),
        (
            pod("Failed", {"terminated": {"exitCode": 137}}, reason="Evicted", message="low on disk"),
            "evicted",
        ),
        (pod("Failed", {}, reason="UnexpectedAdmissionError"), "evicted"),
        (pod("Failed", {"terminated": {"exitCode": 139}}), "killed"),
        (pod("Running", {"terminated": {"exitCode": 0}}), "exited"),  # its sidecar lives on
        (pod("Succeeded", {"terminated": {"exitCode": 0}}, TAINTED), "exited"),  # it finished just in time
    ],
)
def test_what_only_a_real_kubelet_reports(given, expected):
    status = status_of(given)
    assert (status.cause if status.phase == "ended" else status.phase) == expected


@pytest.mark.parametrize(
    ("agent", "expected"),
    [({"running": {}}, ("running", None)), ({"terminated": {"exitCode": 0}}, ("ended", 0))],
)
def test_a_sidecars_end_is_not_the_nodes(agent, expected):
    pod = {
        "metadata": {"name": "train"},
        "spec": {"initContainers": [{"name": "proxy", "restartPolicy": "Always"}]},
        "status": {
            "phase": "Running",
            "initContainerStatuses": [{"name": "proxy", "state": {"terminated": {"exitCode": 143}}}],
            "containerStatuses": [{"name": "agent", "state": agent}],
        },
    }
    status = status_of(pod)
    assert (status.phase, status.exit_code) == expected


def test_the_volumes_are_found_behind_a_container_that_a_webhook_has_put_first():
    pod = objects(volumes={"/shared": "claim"})["Pod"]
    pod["spec"]["containers"].insert(0, {"name": "proxy"})
    assert list(shared_volumes(pod)) == ["/shared"]
