"""Submits a job to Kubernetes, finds it again, and removes it."""

import contextlib
import time
from functools import cached_property

import msgspec

from elasticboard.launcher.cluster import STOP_MARGIN, LaunchError
from elasticboard.launcher.config import SupervisorConfig
from elasticboard.launcher.kube import pods
from elasticboard.launcher.kube.client import Api, Resource, owner_reference, runs_in_pod
from elasticboard.launcher.kube.manifest import (
    FINAL_EXIT_CODE,
    JobFile,
    Manifest,
    build_manifest,
)
from elasticboard.launcher.kube.mounts import mount_holding, shared_volumes, with_own_pods_settings
from elasticboard.launcher.kube.options import KubeOptions
from elasticboard.launcher.kube.payload import FILES_FOLDER
from elasticboard.launcher.kube.pod_status import status_of
from elasticboard.launcher.kube.standalone import build_standalone
from elasticboard.launcher.kube.workload import Workload, object_name
from elasticboard.launcher.plan import Plan
from elasticboard.launcher.scheduler import Refused, Unreachable
from elasticboard.launcher.submission import Submission
from elasticboard.log import Source, open_log
from elasticboard.reading.feed import Feed
from elasticboard.system.stderr import warn

POLL = 0.5  # seconds between two questions about pods
TELL_AFTER = 5.0  # seconds of waiting for the supervisor's pod, after which the user is told why
RBAC_ADVICE = "An administrator can grant the rights that a job needs with docs/recipes/kubernetes-rbac.yaml."


class KubeSubmission(Submission):
    """A job on Kubernetes. Its Job owns all its other objects, so deleting that ends everything."""

    def __init__(self, config: SupervisorConfig, options: KubeOptions) -> None:
        super().__init__(config)
        self._options = options
        self._name = object_name(config.job)

    @classmethod
    def find(cls, job_id: str | None, options: KubeOptions, log: Source | None) -> "KubeSubmission":
        """Returns the handle on a job by its id or its Job's name. One that has ended needs only its log."""
        if job_id is None:
            job_id = Feed.open(log).job_id
        try:
            api = Api(options.namespace, options.kubeconfig, options.context)
            found = api.get("ConfigMap", object_name(job_id))
        except (Refused, Unreachable) as error:
            raise LaunchError(str(error)) from None
        plan, data = Plan(script=""), found.get("data", {}) if found else {}
        if pods.CONFIG_FILE in data:
            file = msgspec.yaml.decode(data[pods.CONFIG_FILE], type=JobFile)
            job_id, plan = file.job, file.plan
            variables = file.node_pod["spec"]["containers"][0]["env"]
            in_pods = next(item["value"] for item in variables if item["name"] == "PET_BOARD_LOG")
            log = log or data.get(pods.SUBMITTER_FILE) or in_pods.replace("$$", "$")
        opened = open_log(log)
        if not any(entry.id == job_id for entry in opened.jobs()):
            if found:
                raise LaunchError(
                    f"Job {job_id} is in the namespace {api.namespace}, but its log is not in "
                    f"{opened.source}. Give `log` the folder or the URL at which this machine reaches it."
                )
            raise LaunchError(
                f"There is no job {job_id!r} in the namespace {api.namespace} or in {opened.source}."
            )
        return cls(SupervisorConfig(plan, opened.location, job_id), options)

    @cached_property
    def _api(self) -> Api:
        return Api(self._options.namespace, self._options.kubeconfig, self._options.context)

    @property
    def files_folder(self) -> str:
        return FILES_FOLDER

    @property
    def _log_folder(self) -> str | None:
        """The log's folder in the pods, unless the log is in etcd."""
        location = self._options.log_in_pods or self.config.source
        return None if location.startswith("etcd://") else location

    @cached_property
    def _workload(self) -> Workload:
        options = self._options
        if runs_in_pod():
            options = with_own_pods_settings(self._api, options, self._log_folder)
        return Workload(self.config, options, self.files)

    def preview(self, show_secrets: bool = False, standalone: bool = False) -> str:
        try:
            return (build_standalone if standalone else build_manifest)(self._workload).as_yaml(show_secrets)
        except (Refused, Unreachable) as error:
            raise LaunchError(str(error)) from None

    def start_supervisor(self) -> None:
        manifest = build_manifest(self._workload)
        # The supervisor then knows that the job must be in the log already, if it sees the same one.
        config_map = pods.merged(manifest.config_map, {"data": {pods.SUBMITTER_FILE: self.feed.log.source}})
        owned = [item for item in (manifest.secret, config_map, manifest.service) if item]
        self._try_out(manifest, owned)
        owner = owner_reference(self._api.create(manifest.job))
        for item in owned:
            self._api.create(pods.merged(item, {"metadata": {"ownerReferences": [owner]}}))
        self._wait_for_supervisor()

    def _try_out(self, manifest: Manifest, owned: list[Resource]) -> None:
        """Has the API server judge everything before anything is made.

        That includes the pods, since a quota or a policy that refuses a Job's pod says so only in an event.
        """
        supervisor = pods.node_pod(manifest.job["spec"]["template"], f"{self._name}-trial", "")
        node = pods.node_pod(manifest.node_template, f"{self._name}-node-0", "node-0")
        try:
            admitted = [
                self._api.create(item, dry_run=True) for item in (manifest.job, *owned, supervisor, node)
            ]
        except Refused as reason:
            lacks_rights = "cannot create resource" in str(reason) or "service account" in str(reason)
            raise Refused(f"{reason}. {RBAC_ADVICE}" if lacks_rights else reason) from None
        # A webhook may have added volumes, so this looks at the pod as it was admitted.
        if self._log_folder and not mount_holding(self._log_folder, shared_volumes(admitted[-1])):
            raise Refused(
                f"The pods could not write to the log, because {self._log_folder} is on none of their "
                "volumes. Put the log on a ReadWriteMany volume that this machine has too, as in "
                "log='/shared/logs', volumes={'/shared': 'my-claim'}. Or keep it in etcd, as in "
                "log='etcd://HOST:PORT/jobs'."
            )

    def _supervisor_pods(self) -> list[Resource]:
        return self._api.pods(pods.selector_of(self._name, "supervisor"))[0]

    def _wait_for_supervisor(self) -> None:
        """Waits until its container starts. Until then nobody writes to the log, so it tells the user why."""
        began, told, reason = time.monotonic(), "", "its Job has made no pod"
        while (waited := time.monotonic() - began) < self._options.start_timeout:
            with contextlib.suppress(Unreachable):
                for status in map(status_of, self._supervisor_pods()):
                    if status.phase != "queued":
                        return self.check_supervisor()
                    reason = (status.reason or "Pending").rstrip(".")
            if waited > TELL_AFTER and reason != told:
                warn(f"Waiting for the supervisor's pod of {self._name}: {(told := reason)}.")
            time.sleep(POLL)
        raise Refused(
            f"The supervisor's pod has not started within start_timeout ({self._options.start_timeout:g} s): "
            f"{reason}."
        )

    def check_supervisor(self) -> None:
        for status in map(status_of, self._supervisor_pods()):
            if status.phase != "ended" or status.cause not in ("exited", "cannot_start", "out_of_memory"):
                continue  # its Job replaces one that is evicted
            last_line = status.output.strip().rpartition("\n")[2]
            if status.exit_code == FINAL_EXIT_CODE and last_line:
                raise Refused(last_line)
            why = status.reason or status.output.strip() or f"it exited with code {status.exit_code}"
            raise Refused(
                f"The supervisor's pod could not start: {why}\nIt needs the image {self._options.image}, "
                "with this version of elasticboard[kubernetes] and the command `elasticboard` on its PATH."
            )

    def remove(self) -> None:
        # Deleting the Job would do for a submission, but not for a manifest that kubectl has applied.
        for kind in ("Job", "Service", "ConfigMap", "Secret"):
            self._api.delete(kind, self._name)
        plan = self.config.plan
        deadline = time.monotonic() + plan.stop_grace + plan.save_grace + STOP_MARGIN
        while time.monotonic() < deadline:
            left = self._api.pods(f"{pods.JOB_LABEL}={self._name}")[0]
            if all(
                "deletionTimestamp" in pod["metadata"] and status_of(pod).phase != "running" for pod in left
            ):
                return
            time.sleep(POLL)
