"""The objects that are submitted for a job: the supervisor's Job, its Service, a ConfigMap and a Secret."""

import base64
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec
import yaml

from elasticboard.alerts.receivers import VARIABLE as ALERT_VARIABLE
from elasticboard.events import REPEAT_EXIT_CODE
from elasticboard.launcher.agent_command import agent_command
from elasticboard.launcher.config import SupervisorConfig
from elasticboard.launcher.kube import pods
from elasticboard.launcher.kube.client import Resource
from elasticboard.launcher.kube.mounts import mount_holding, shared_volumes
from elasticboard.launcher.kube.options import KubeOptions
from elasticboard.launcher.kube.payload import FILES_FOLDER, Payload
from elasticboard.launcher.kube.pod_status import DRAINED_EXIT_CODE
from elasticboard.launcher.plan import Plan
from elasticboard.launcher.scheduler import Refused

RENDEZVOUS_PORT = 29400  # torchrun's default
FINAL_EXIT_CODE = 71  # of a supervisor whose job has failed, was stopped or cannot start
KEPT_FOR = 86_400  # seconds for which Kubernetes keeps the objects of a job that has ended by itself
SUPERVISOR_RETRIES = 6  # after crashes; evictions are not counted
LONGEST_NAME = 49  # leaves room for "-node-255-ab12" in a host name's 63 characters
_ID_SUFFIX = len("-20260105-101500-ab12")
HIDDEN = "(hidden)"


class JobFile(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What the supervisor reads from the ConfigMap. It holds no secret."""

    job: str
    plan: Plan
    board_url: str = ""
    python: str = ""  # the version that has pickled the function, where one is run
    node_pod: Resource


def object_name(job_id: str) -> str:
    """Returns the name of a job's objects. Given such a name, it returns it unchanged."""
    name = re.sub(r"[^a-z0-9]+", "-", job_id.lower()).strip("-")
    name = name if name[:1].isalpha() else f"job-{name}"
    if len(name) <= LONGEST_NAME:
        return name
    return name[: LONGEST_NAME - _ID_SUFFIX].rstrip("-") + name[-_ID_SUFFIX:]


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
    """A job's objects, and the template from which its supervisor makes the nodes' pods."""

    job: Resource
    service: Resource
    config_map: Resource
    secret: Resource | None
    node_template: Resource

    def as_yaml(self, show_secrets: bool = False) -> str:
        secret = self.secret
        if secret and not show_secrets:
            secret = secret | {"data": dict.fromkeys(secret["data"], HIDDEN)}
        return _to_yaml(*filter(None, (secret, self.config_map, self.service, self.job)))


def _place_script(plan: Plan, options: KubeOptions, shared: Mapping[str, Resource], payload: Payload) -> str:
    """Returns the script's path in the pods, and adds it to the payload unless they have it already."""
    local = Path(os.path.abspath(os.path.expanduser(plan.script)))
    if local.is_relative_to(FILES_FOLDER):  # it calls a function
        payload.add_local_files(options.files, Path.cwd())
        return plan.script
    if not options.files and mount_holding(str(local), shared):
        return str(local)
    if not options.files and not local.is_file():  # so it should be in the image, as the supervisor checks
        return f"./{plan.script}" if plan.script.startswith("-") else plan.script
    payload.add_local_files([local, *options.files], local.parent)
    return f"{FILES_FOLDER}/{local.name}"


def _supervisor_job(template: Resource) -> Resource:
    final = {"containerName": "supervisor", "operator": "In", "values": [REPEAT_EXIT_CODE, FINAL_EXIT_CODE]}
    rules = [
        {"action": "FailJob", "onExitCodes": final},
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "Ignore", "onExitCodes": final | {"values": [DRAINED_EXIT_CODE]}},
    ]
    return {
        "backoffLimit": SUPERVISOR_RETRIES,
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


def build_manifest(config: SupervisorConfig, options: KubeOptions, files: Mapping[str, bytes]) -> Manifest:
    """Returns a job's objects, without asking the cluster. `files` call a function, if the job runs one."""
    if not options.image:
        raise Refused("Kubernetes needs an `image` that has torch and elasticboard[kubernetes].")
    name = object_name(config.job)
    payload = Payload(name)
    for path, content in files.items():
        payload.add_file(path, content)
    variables = payload.log_variables(options.log_in_pods or config.source, as_here=not options.log_in_pods)
    public = {key: value for key, value in config.plan.env.items() if key not in options.secrets}
    variables += [payload.variable(key, value) for key, value in public.items()]
    variables += [payload.variable(key, str(value), secret=True) for key, value in options.secrets.items()]
    template = pods.node_template(name, config.plan, options, variables)

    shared = shared_volumes(pods.merged(template, options.pod))
    script = _place_script(config.plan, options, shared, payload)
    config = msgspec.structs.replace(config, plan=msgspec.structs.replace(config.plan, script=script))
    endpoint = f"{name}:{RENDEZVOUS_PORT}"  # the Service
    words = agent_command(config, endpoint, flags={"drain-exit-code": DRAINED_EXIT_CODE})
    template = pods.with_command(template, words, os.getcwd() if mount_holding(os.getcwd(), shared) else None)
    if payload.paths:
        template = pods.with_volume(template, "files", FILES_FOLDER, payload.volume())
    template = pods.with_overrides(template, options.pod)

    urls = " ".join(receiver.url for receiver in config.receivers)
    alerts = [payload.variable(ALERT_VARIABLE, urls, secret=True)] if urls else []
    supervisor = pods.supervisor_template(name, template, options, alerts)

    def resource(version: str, kind: str, **fields: object) -> Resource:
        namespace = {"namespace": options.namespace} if options.namespace else {}
        metadata = {"name": name, **namespace, "labels": {pods.JOB_LABEL: name}}
        return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}

    service = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,  # a supervisor that is told to go serves the nodes' last save
        "selector": {pods.JOB_LABEL: name, pods.ROLE_LABEL: "supervisor"},
        "ports": [{"name": "rendezvous", "port": RENDEZVOUS_PORT}],
    }
    data = {key: base64.b64encode(value).decode() for key, value in payload.values.items()}
    return Manifest(
        job=resource("batch/v1", "Job", spec=_supervisor_job(supervisor)),
        service=resource("v1", "Service", spec=service),
        config_map=resource(
            "v1", "ConfigMap", data={pods.CONFIG_FILE: _job_file(config, template, bool(files))}
        ),
        secret=resource("v1", "Secret", data=data) if data else None,
        node_template=template,
    )
