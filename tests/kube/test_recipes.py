"""The Kubernetes and Kubeflow files in docs/recipes."""

import shutil

import psutil
import pytest

from agent_plugin.startup.run import parse
from benchmarks.nodes import free_port
from elasticboard.events import REPEAT_EXIT_CODE
from elasticboard.launcher import Plan
from elasticboard.reading.feed import Feed
from tests.kube.container import expand
from tests.kube.namespace import WORKER, recipe
from tests.kube.operators import pytorchjob_pods, trainjob_objects
from tests.real.conftest import finds
from tests.waiting import wait_for

STALE_SIZE = """import pathlib, time
import torch.distributed as dist
dist.init_process_group("gloo", world_size=2)
pathlib.Path("formed").touch()
time.sleep(1000)
"""


def indexed_job():
    return recipe("kubernetes-indexed-job.yaml")[-1]


def trainer_job():
    return trainjob_objects(*recipe("kubeflow-trainjob.yaml"))[1]


def pytorchjob_pod():
    return pytorchjob_pods(*recipe("kubeflow-pytorchjob.yaml"))[1]


def flags_of(pod, monkeypatch):
    """Returns the flags as the agent in this pod reads them, from its command and its environment."""
    [container] = pod["spec"]["containers"]
    variables = {item["name"]: item.get("value", "1") for item in container["env"]}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    program, command, *words = container["command"] + container.get("args", [])
    assert (program, command) == ("elasticboard", "run")
    flags = parse([expand(word, variables) for word in words])
    assert (flags.training_script.removeprefix("/shared/"), flags.nproc_per_node, flags.max_restarts) == (
        "train.py",
        "8",
        3,
    )
    plan = Plan(script="train.py", save_timeout=flags.save_timeout)
    assert pod["spec"]["terminationGracePeriodSeconds"] == plan.stop_grace + plan.save_grace
    assert flags.drain_on_sigterm
    return flags


@pytest.mark.parametrize("make_job", [indexed_job, trainer_job])
def test_a_job_replaces_a_drained_pod_and_not_one_whose_budget_is_spent(make_job, monkeypatch):
    spec = make_job()["spec"]
    flags = flags_of(spec["template"], monkeypatch)
    rules = [rule for rule in spec["podFailurePolicy"]["rules"] if "onExitCodes" in rule]
    assert {code: rule["action"] for rule in rules for code in rule["onExitCodes"]["values"]} == {
        flags.drain_exit_code: "Ignore",
        flags.final_exit_code: "FailJob",
        REPEAT_EXIT_CODE: "FailJob",
    }


def test_a_pytorchjob_takes_its_rendezvous_from_the_operator(monkeypatch):
    flags = flags_of(pytorchjob_pod(), monkeypatch)
    assert (flags.nnodes, flags.rdzv_backend, flags.rdzv_endpoint) == ("2:4", "c10d", "train-worker-0:23456")
    assert flags.final_exit_code < 128 <= flags.drain_exit_code  # the operator retries from 128 on


def test_the_api_server_accepts_the_recipes(namespace):
    items = [
        *recipe("kubernetes.yaml"),
        *recipe("kubernetes-etcd.yaml"),
        indexed_job(),
        trainer_job(),
        pytorchjob_pod(),
    ]
    accepted = namespace.apply(items, dryRun="All")  # strictly: an unknown field is an error
    assert [item["kind"] for item in accepted] == [item["kind"] for item in items]


def test_a_trainjob_with_a_late_master_an_eviction_and_a_script_that_fails(namespace, no_leaks):
    """Its pods also have a log each, as they do where nobody has thought of it, and a range of ports."""
    shutil.copy(WORKER, namespace.shared / "train.py")
    edits = {
        "/shared/elasticboard-logs": "/run/log",
        "/shared": namespace.shared,
        "- --max-restarts=3": f"- --max-restarts=1\n{' ' * 24}- --port-range=19410-19419",
        "numNodes: 4": "numNodes: 2",
        "numProcPerNode: 8": "numProcPerNode: 1",
    }
    master, other, port, kubelet = "train-node-0-0", "train-node-0-1", free_port(), namespace.kubelet
    kubelet.holds = lambda pod: pod["spec"]["hostname"] == master
    namespace.apply(trainjob_objects(*recipe("kubeflow-trainjob.yaml", edits), port))
    waiting = f"Waiting for the rendezvous host {master}.train:{port}: its name does not resolve"
    wait_for(lambda: waiting in kubelet.output(other), "the wait for the master")
    kubelet.holds = lambda pod: False

    for host, peer in ((master, other), (other, master)):
        told = f"The log is not shared: nothing from {peer} has appeared in /run/log on {host}."
        wait_for(lambda host=host, told=told: told in kubelet.output(host), "the warning")
    assert {place["host"]: place["RANK"] for place in namespace.places()} == {master: "0", other: "1"}

    namespace.evict(namespace.pod(other))  # in a job of fixed size, that spends a restart
    wait_for(lambda: len(namespace.places()) == 4, "a round with the pod's replacement")
    assert int(namespace.places()[-1]["MASTER_PORT"]) in range(19410, 19420)
    sockets = [item for process in no_leaks() for item in process.net_connections("tcp")]
    listening = {item.laddr.port for item in sockets if item.status == psutil.CONN_LISTEN}
    assert len(listening) > 3 and listening - set(range(19410, 19420)) == {port}

    (namespace.shared / "exit").write_text("3")
    ending = namespace.ending_of_job()
    assert (ending["reason"], "exit code 71" in ending["message"]) == ("PodFailurePolicy", True)
    assert len(namespace.places()) == 4


def test_a_pytorchjob_is_scaled_down_and_its_script_still_expects_the_old_size(namespace):
    (namespace.shared / "train.py").write_text(STALE_SIZE)
    edits = {
        "/shared": namespace.shared,
        '"8"\n': '"1"\n',
        "minReplicas: 2": "minReplicas: 1",
        "maxReplicas: 4": "maxReplicas: 2",
        "replicas: 4": "replicas: 2",
    }
    namespace.apply(pytorchjob_pods(*recipe("kubeflow-pytorchjob.yaml", edits), free_port()))
    wait_for((namespace.shared / "formed").exists, "two ranks")
    feed = Feed.open(namespace.shared / "elasticboard-logs")
    namespace.plane.call("DELETE", f"/api/v1/namespaces/{namespace.name}/pods/train-worker-1")
    finding = finds(feed, "world_size_mismatch")
    assert (finding.round, finding.locations[0].line) == (2, 3)
    assert "The log is not shared" not in namespace.kubelet.output("train")
