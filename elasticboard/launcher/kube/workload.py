"""What a job's nodes run and need, whoever makes their pods."""

import base64
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from elasticboard.alerts.receivers import VARIABLE as ALERT_VARIABLE
from elasticboard.launcher.config import SupervisorConfig
from elasticboard.launcher.kube import pods
from elasticboard.launcher.kube.client import Resource
from elasticboard.launcher.kube.mounts import mount_holding, shared_volumes
from elasticboard.launcher.kube.options import KubeOptions
from elasticboard.launcher.kube.payload import FILES_FOLDER, Payload
from elasticboard.launcher.plan import Plan
from elasticboard.launcher.scheduler import Refused

LONGEST_NAME = 49  # leaves room for "-node-255-ab12" in a host name's 63 characters
_ID_SUFFIX = len("-20260105-101500-ab12")


def object_name(job_id: str) -> str:
    """Returns the name of a job's objects. Given such a name, it returns it unchanged."""
    name = re.sub(r"[^a-z0-9]+", "-", job_id.lower()).strip("-")
    name = name if name[:1].isalpha() else f"job-{name}"
    if len(name) <= LONGEST_NAME:
        return name
    return name[: LONGEST_NAME - _ID_SUFFIX].rstrip("-") + name[-_ID_SUFFIX:]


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


class Workload:
    """Works out where the script is in the pods, and what has to travel there in the Secret."""

    def __init__(self, config: SupervisorConfig, options: KubeOptions, files: Mapping[str, bytes]) -> None:
        """`files` call a function, if the job runs one."""
        if not options.image:
            raise Refused("Kubernetes needs an `image` that has torch and elasticboard[kubernetes].")
        self.name, self.options, self.runs_function = object_name(config.job), options, bool(files)
        self._payload = payload = Payload(self.name)
        for path, content in files.items():
            payload.add_file(path, content)
        self.log = options.log_in_pods or config.source
        variables = payload.log_variables(self.log, as_here=not options.log_in_pods)
        for name, value in {**config.plan.env, **options.secrets}.items():
            variables.append(payload.variable(name, str(value), secret=name in options.secrets))
        urls = " ".join(receiver.url for receiver in config.receivers)
        self.alerts = [payload.variable(ALERT_VARIABLE, urls, secret=True)] if urls else []
        self._template = pods.node_template(self.name, config.plan, options, variables)
        self._shared = shared_volumes(pods.merged(self._template, options.pod))
        script = _place_script(config.plan, options, self._shared, payload)
        self.config = replace(config, plan=replace(config.plan, script=script))

    def template(self, words: Sequence[str], variables: Sequence[Resource]) -> Resource:
        """Returns the nodes' pod template, with these words after `elasticboard` and more variables."""
        container = {
            "name": "agent",
            "command": ["elasticboard", *map(pods.as_text, words)],
            "workingDir": os.getcwd() if mount_holding(os.getcwd(), self._shared) else None,
            "env": variables,
        }
        template = pods.merged(self._template, {"spec": {"containers": [container]}})
        if self._payload.paths:
            template = pods.with_volume(template, "files", FILES_FOLDER, self._payload.volume())
        return pods.with_overrides(template, self.options.pod)

    def resource(self, version: str, kind: str, **fields: object) -> Resource:
        """Returns an object of this job. All have the same name."""
        namespace = {"namespace": self.options.namespace} if self.options.namespace else {}
        metadata = {"name": self.name, **namespace, "labels": {pods.JOB_LABEL: self.name}}
        return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}

    @property
    def secret(self) -> Resource | None:
        data = {key: base64.b64encode(value).decode() for key, value in self._payload.values.items()}
        return self.resource("v1", "Secret", data=data) if data else None
