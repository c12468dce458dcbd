"""What the supervisor learns of its pods, which here only sleep. It has its own rights and no more."""

import pytest

from elasticboard.launcher.kube import pods, scheduler
from elasticboard.launcher.kube.client import Api, owner_reference
from elasticboard.launcher.kube.options import KubeOptions
from elasticboard.launcher.plan import Plan
from elasticboard.state import Job
from tests.kube.kubelet import IMAGE, MACHINES
from tests.waiting import wait_for

# Like an agent, it exits with 75 on SIGTERM.
SLEEPER = ["sh", "-c", "trap 'exit 75' TERM; echo ready; sleep 1000 & wait"]


class Nodes:
    def __init__(self, namespace):
        self._namespace = namespace
        self._api = Api(kubeconfig=str(namespace.plane.kubeconfig_of(namespace.name, "elasticboard")))
        service = namespace.create("v1", "Service", "train", spec={"clusterIP": "None"})
        self._owner = owner_reference(service) | {"controller": True}

    def start(self, command=SLEEPER, avoid=(), **options):
        options = KubeOptions(**{"image": IMAGE, "gpus_per_node": 8} | options)
        template = pods.node_template("train", Plan(script=""), options, [])
        template = pods.merged(template, {"spec": {"containers": [{"name": "agent", "command": command}]}})
        self.scheduler = scheduler.KubeScheduler(self._api, "train", template, self._owner)
        self.id = self.scheduler.start("node-0", dict(enumerate(avoid)))

    def status(self, phase, with_reason=False):
        def found():
            statuses = (item for item in self.scheduler.poll() if (item.id, item.phase) == (self.id, phase))
            return next((item for item in statuses if item.reason or not with_reason), None)

        return wait_for(found, f"the pod to be {phase}")

    def running_pod(self):
        self.status("running")
        wait_for(lambda: "ready" in self._namespace.kubelet.output(self.id), "its handler of SIGTERM")
        return self._namespace.pod(self.id)

    def wait_until_gone(self):
        wait_for(lambda: ("Pod", self.id) not in self._namespace.contents(), "the pod's deletion")


@pytest.fixture
def nodes(namespace, submitter):
    return Nodes(namespace)


def test_a_queued_pod_gives_the_schedulers_reason_and_is_cancelled_at_once(nodes):
    nodes.start(gpus_per_node=9)
    assert nodes.status("queued", with_reason=True).reason.endswith("4 Insufficient nvidia.com/gpu.")
    nodes.scheduler.stop([nodes.id])
    nodes.wait_until_gone()


def test_an_eviction_is_known_as_such_although_the_pod_is_gone_before_the_next_poll(nodes, namespace):
    nodes.start()
    namespace.evict(nodes.running_pod())
    nodes.wait_until_gone()
    ended = nodes.status("ended")
    assert (ended.cause, ended.exit_code) == ("evicted", 75) and "EvictionByEvictionAPI" in ended.reason


def test_a_pod_keeps_off_excluded_machines_and_is_preempted_by_a_more_important_one(nodes, namespace):
    nodes.start(avoid=MACHINES[:-1])
    spec = nodes.running_pod()["spec"]
    assert spec["nodeName"] == MACHINES[-1]
    namespace.create("scheduling.k8s.io/v1", "PriorityClass", namespace.name, value=1000)
    container = {"name": "other", "image": "other", "resources": spec["containers"][0]["resources"]}
    urgent = {"priorityClassName": namespace.name, "affinity": spec["affinity"], "containers": [container]}
    namespace.create("v1", "Pod", "urgent", spec=urgent)
    ended = nodes.status("ended")
    assert (ended.cause, ended.exit_code, ended.host) == ("preempted", 75, MACHINES[-1])


def test_a_pod_that_runs_out_of_memory_or_time_or_fails_says_so(nodes, namespace):
    nodes.start()
    namespace.kubelet.run_out_of_memory(nodes.running_pod())
    assert ((ended := nodes.status("ended")).cause, ended.reason) == ("out_of_memory", "OOMKilled")
    nodes.start(time_limit=1)
    assert nodes.status("ended").cause == "time_limit"
    nodes.start(["sh", "-c", "echo No module named torch; exit 1"])
    ended = nodes.status("ended")
    assert (ended.cause, ended.exit_code, ended.output) == ("exited", 1, "No module named torch")


def test_a_pod_whose_image_is_not_found_has_ended_and_gives_its_gpus_back(nodes):
    nodes.start(image="typo")
    ended = nodes.status("ended")
    assert ended.cause == "cannot_start" and 'failed to pull image "typo": not found' in ended.reason
    nodes.wait_until_gone()


def test_a_pod_that_does_not_kill_itself_is_deleted_by_force(nodes, monkeypatch):
    monkeypatch.setattr(scheduler, "SELF_KILL_WITHIN", 0)
    nodes.start(["sh", "-c", "trap '' TERM; echo ready; sleep 1000"])
    nodes.running_pod()
    nodes.scheduler.kill([nodes.id])
    nodes.status("ended")
    nodes.wait_until_gone()


def test_a_replacement_waits_until_the_quota_has_room(nodes, namespace):
    namespace.limit_gpus(8)
    nodes.start()
    nodes.running_pod()
    nodes.scheduler.observe(Job("train"))
    first, nodes.id = nodes.id, nodes.scheduler.start("node-1", {})
    assert nodes.status("queued").reason.startswith("exceeded quota: gpus")
    nodes.scheduler.stop([first])
    nodes.status("running")
