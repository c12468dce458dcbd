"""The objects that are submitted for a job: the supervisor's Job, its Service, a ConfigMap and a Secret."""

import sys
from dataclasses import dataclass

import msgspec
import yaml

from elasticboard.events import REPEAT_EXIT_CODE
from elasticboard.launcher.agent_command import agent_command
from elasticboard.launcher.config import SupervisorConfig
from elasticboard.launcher.kube import pods
from elasticboard.launcher.kube.client import Resource
from elasticboard.launcher.kube.pod_status import DRAINED_EXIT_CODE
from elasticboard.launcher.kube.workload import Workload
from elasticboard.launcher.plan import Plan

RENDEZVOUS_PORT = 29400  # torchrun's default
FINAL_EXIT_CODE = 71  # of a pod whose job has failed, was stopped or cannot start
KEPT_FOR = 86_400  # seconds for which Kubernetes keeps the objects of a job that has ended by itself
SUPERVISOR_RETRIES = 6  # after crashes; evictions are not counted
HIDDEN = "(hidden)"


class JobFile(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What the supervisor reads from the ConfigMap. It holds no secret."""

    job: str
    plan: Plan
    board_url: str = ""
    python: str = ""  # the version that has pickled the function, where one is run
    node_pod: Resource


def python_version() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


class _Dumper(yaml.SafeDumper):
    """Writes text of several lines as a block, and no anchors."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def _to_yaml(*documents: object) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1000)


@dataclass(frozen=True)
class Manifest:
    """A job's objects, and the template of its nodes' pods."""

    job: Resource
    service: Resource
    config_map: Resource | None
    secret: Resource | None
    node_template: Resource

    def as_yaml(self, show_secrets: bool = False) -> str:
        secret = self.secret
        if secret and not show_secrets:
            secret = secret | {"data": dict.fromkeys(secret["data"], HIDDEN)}
        return _to_yaml(*filter(None, (secret, self.config_map, self.service, self.job)))


def job_spec(template: Resource, retries: int) -> Resource:
    """Returns the spec of a Job that replaces a pod which was told to go, and none whose job has ended."""
    container = template["spec"]["containers"][0]["name"]
    final = {"containerName": container, "operator": "In", "values": [REPEAT_EXIT_CODE, FINAL_EXIT_CODE]}
    rules = [
        {"action": "FailJob", "onExitCodes": final},
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "Ignore", "onExitCodes": final | {"values": [DRAINED_EXIT_CODE]}},
    ]
    return {
        "backoffLimit": retries,
        "podFailurePolicy": {"rules": rules},
        "ttlSecondsAfterFinished": KEPT_FOR,
        "template": template,
    }


def _job_file(config: SupervisorConfig, template: Resource, is_function: bool) -> str:
    plan = msgspec.structs.replace(config.plan, env={}, args=())  # both are in the template
    python = python_version() if is_function else ""
    file = JobFile(
        job=config.job,
        plan=plan,
        board_url=config.board_url.partition("?")[0],
        python=python,
        node_pod=template,
    )
    fields, defaults = msgspec.to_builtins(file), msgspec.to_builtins(Plan(script=""))
    fields["plan"] = {key: value for key, value in fields["plan"].items() if value != defaults[key]}
    return _to_yaml(fields)


def headless_service(workload: Workload, role: str) -> Resource:
    """Returns the Service through which the pods of this role have names."""
    spec = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,  # a pod that is told to go still serves the others' last save
        "selector": {pods.JOB_LABEL: workload.name, pods.ROLE_LABEL: role},
        "ports": [{"name": "rendezvous", "port": RENDEZVOUS_PORT}],
    }
    return workload.resource("v1", "Service", spec=spec)


def build_manifest(workload: Workload) -> Manifest:
    """Returns the objects of a job with a supervisor, without asking the cluster."""
    endpoint = f"{workload.name}:{RENDEZVOUS_PORT}"  # the Service
    words = agent_command(workload.config, endpoint, flags={"drain-exit-code": DRAINED_EXIT_CODE})
    template = workload.template(words, [pods.NODE_NAME])
    supervisor = pods.supervisor_template(workload.name, template, workload.options, workload.alerts)
    job_file = _job_file(workload.config, template, workload.runs_function)
    return Manifest(
        job=workload.resource("batch/v1", "Job", spec=job_spec(supervisor, SUPERVISOR_RETRIES)),
        service=headless_service(workload, "supervisor"),
        config_map=workload.resource("v1", "ConfigMap", data={pods.CONFIG_FILE: job_file}),
        secret=workload.secret,
        node_template=template,
    )
