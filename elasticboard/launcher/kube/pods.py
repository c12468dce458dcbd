"""The pods of a job: a template for its nodes, and the supervisor's, which is derived from that."""

import copy
import math
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from elasticboard.launcher.kube.client import Resource
from elasticboard.launcher.kube.options import KubeOptions
from elasticboard.launcher.kube.pod_status import NODE_LABEL
from elasticboard.launcher.plan import Plan

JOB_LABEL = "elasticboard/job"
ROLE_LABEL = "elasticboard/role"
CONFIG_FOLDER = "/run/elasticboard/config"
CONFIG_FILE = "job.yaml"
SUBMITTER_FILE = "submitters-log"  # beside it: the log as the process that has submitted the job reaches it
POD_IP_VARIABLE = "PET_LOCAL_ADDR"  # torchrun's, for --local-addr
DEFAULT_SERVICE_ACCOUNT = "elasticboard"
GPU_RESOURCE = "nvidia.com/gpu"
# Seconds before the pod of a machine that has stopped answering is given up. Kubernetes would wait for 300.
UNREACHABLE_FOR = 30
# The supervisor imports torch for the rendezvous store, and follows the whole log.
SUPERVISOR_RESOURCES = {"requests": {"cpu": "250m", "memory": "1Gi"}, "limits": {"cpu": "1", "memory": "4Gi"}}
# What the supervisor needs of the nodes' settings, to get the same image and the same access to the log.
_INHERITED_BY_POD = ("imagePullSecrets", "securityContext", "priorityClassName", "tolerations", "volumes")
_INHERITED_BY_CONTAINER = (
    "image",
    "imagePullPolicy",
    "workingDir",
    "securityContext",
    "envFrom",
    "env",
    "volumeMounts",
    "terminationMessagePolicy",
)


def as_text(text: str) -> str:
    """Returns a command's word or a variable's value in a form in which the kubelet expands no $(NAME)."""
    return text.replace("$", "$$")


def labels_of(job_name: str, role: str) -> dict[str, str]:
    return {"app.kubernetes.io/part-of": "elasticboard", JOB_LABEL: job_name, ROLE_LABEL: role}


def selector_of(job_name: str, role: str) -> str:
    return f"{JOB_LABEL}={job_name},{ROLE_LABEL}={role}"


def merged(base: Any, changes: Any) -> Any:
    """Returns `base` with these changes, much as `kubectl patch` would make them.

    Dictionaries are merged, and None removes a key. Lists of dictionaries are joined, merging the items that
    have the same name. Anything else is replaced.
    """
    if isinstance(changes, Mapping):
        result = dict(base) if isinstance(base, dict) else {}
        for key, value in changes.items():
            result[key] = merged(result.get(key), value)
        return {key: value for key, value in result.items() if value is not None}
    if not isinstance(changes, list | tuple):
        return os.fspath(changes) if isinstance(changes, os.PathLike) else changes
    if not isinstance(base, list) or not all(isinstance(item, Mapping) for item in changes):
        return [merged(None, item) for item in changes]
    items = list(base)
    for item in changes:
        identity = "mountPath" if "mountPath" in item else "name"  # one volume may be mounted twice
        same = (
            place
            for place, old in enumerate(items)
            if identity in item and old.get(identity) == item[identity]
        )
        if (place := next(same, None)) is None:
            items.append(merged(None, item))
        else:
            items[place] = merged(items[place], item)
    return items


def _from_field(name: str, path: str) -> Resource:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


NODE_NAME = _from_field("PET_BOARD_NODE", f"metadata.labels['{NODE_LABEL}']")


def with_volume(template: Resource, name: str, path: str, source: Mapping[str, Any]) -> Resource:
    """Returns the template with a volume mounted in its first container. `source` may have a "subPath"."""
    mount = {"name": name, "mountPath": path, "subPath": source.get("subPath")}
    container = {"name": template["spec"]["containers"][0]["name"], "volumeMounts": [mount]}
    volume = {"name": name, **source, "subPath": None}
    return dict(merged(template, {"spec": {"containers": [container], "volumes": [volume]}}))


def node_template(job_name: str, plan: Plan, options: KubeOptions, variables: Sequence[Resource]) -> Resource:
    """Returns the nodes' pod template, as yet without a command and the user's `pod`."""
    amounts = {GPU_RESOURCE: options.gpus_per_node} if options.gpus_per_node else {}
    if any(name.endswith("/gpu") for name in options.resources):  # such as amd.com/gpu
        amounts = {}
    limits = {name: str(amount) for name, amount in {**amounts, **options.resources}.items()}
    container = {
        "name": "agent",
        "image": options.image,
        "env": [_from_field(POD_IP_VARIABLE, "status.podIP"), *variables],
        "resources": {"limits": limits} if limits else None,  # which are then its requests too
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    impatience = [
        {"key": taint, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": UNREACHABLE_FOR}
        for taint in ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
        if not any(item.get("key") == taint for item in options.tolerations)
    ]
    spec = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": math.ceil(plan.stop_grace + plan.save_grace),
        "activeDeadlineSeconds": options.time_limit,
        "shareProcessNamespace": True,  # as process 1, the agent would have to reap orphans
        "nodeSelector": dict(options.node_selector) or None,
        "tolerations": [*options.tolerations, *impatience],
        "containers": [container],
    }
    # Istio's proxy would keep a pod alive after its agent, and stand between the ranks.
    labels = labels_of(job_name, "node") | {"sidecar.istio.io/inject": "false"}
    template = merged(None, {"metadata": {"labels": labels}, "spec": spec})
    volumes = {"/dev/shm": {"emptyDir": {"medium": "Memory"}}, **options.volumes}  # the default has 64 MB
    for number, (path, source) in enumerate(volumes.items()):
        claim = {"persistentVolumeClaim": {"claimName": source}}
        template = with_volume(
            template, f"volume-{number}", os.fspath(path), claim if isinstance(source, str) else source
        )
    return dict(template)


def with_overrides(template: Resource, overrides: Mapping[str, Any]) -> Resource:
    """Returns the template with the user's changes. The labels by which its pods are found stay."""
    labels = {name: template["metadata"]["labels"][name] for name in (JOB_LABEL, ROLE_LABEL)}
    result = merged(merged(template, overrides), {"metadata": {"labels": labels}})
    if result["spec"].get("hostNetwork"):  # or the supervisor's name would not resolve
        result["spec"].setdefault("dnsPolicy", "ClusterFirstWithHostNet")
    return dict(result)


def supervisor_template(
    job_name: str, nodes: Resource, options: KubeOptions, variables: Sequence[Resource]
) -> Resource:
    """Returns the supervisor's pod template. It has the nodes' image and volumes, but none of their GPUs."""
    agent = nodes["spec"]["containers"][0]
    container = {
        "name": "supervisor",
        "command": ["elasticboard", "kube-supervisor", f"{CONFIG_FOLDER}/{CONFIG_FILE}"],
        **{key: agent.get(key) for key in _INHERITED_BY_CONTAINER},
        "resources": SUPERVISOR_RESOURCES,
    }
    container["env"] = [*(item for item in agent["env"] if item != NODE_NAME), *variables]
    spec = {
        "serviceAccountName": options.service_account or DEFAULT_SERVICE_ACCOUNT,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": nodes["spec"].get("terminationGracePeriodSeconds"),
        "containers": [container],
        **{key: nodes["spec"].get(key) for key in _INHERITED_BY_POD},
    }
    metadata = {
        "labels": nodes["metadata"]["labels"] | labels_of(job_name, "supervisor"),
        "annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"},
    }
    template = merged(None, {"metadata": metadata, "spec": spec})
    template = with_volume(template, "config", CONFIG_FOLDER, {"configMap": {"name": job_name}})
    return with_overrides(template, options.supervisor_pod)


def node_pod(template: Resource, name: str, node: str, avoid: Collection[str] = ()) -> Resource:
    """Returns the pod of one node, which the scheduler will keep off the machines in `avoid`."""
    pod = {"apiVersion": "v1", "kind": "Pod", **copy.deepcopy(template)}
    pod["metadata"]["name"] = name
    pod["metadata"]["labels"][NODE_LABEL] = node
    if avoid:
        required = pod["spec"]
        for key in ("affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution"):
            required = required.setdefault(key, {})
        # Any one term admits a machine, so each needs the rule. A field's rule takes only one value.
        for term in required.setdefault("nodeSelectorTerms", [{}]):
            rules = [
                {"key": "metadata.name", "operator": "NotIn", "values": [host]} for host in sorted(avoid)
            ]
            term["matchFields"] = [*term.get("matchFields", []), *rules]
    return pod
