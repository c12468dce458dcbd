"""The supervisor in its pod: `elasticboard kube-supervisor FILE`."""

import contextlib
import os
import sys
import time
from pathlib import Path
from typing import NoReturn

import msgspec

from elasticboard import events as ev
from elasticboard.alerts.receivers import BadReceiver, receivers_of
from elasticboard.launcher.config import SupervisorConfig
from elasticboard.launcher.kube import pods
from elasticboard.launcher.kube.client import Api, owner_reference
from elasticboard.launcher.kube.manifest import (
    FINAL_EXIT_CODE,
    RENDEZVOUS_PORT,
    JobFile,
    python_version,
)
from elasticboard.launcher.kube.scheduler import KubeScheduler
from elasticboard.launcher.kube.submission import RBAC_ADVICE
from elasticboard.launcher.kube.workload import object_name
from elasticboard.launcher.rendezvous import HostedRendezvous
from elasticboard.launcher.scheduler import Refused, Unreachable
from elasticboard.launcher.supervisor import INTERRUPTED_EXIT_CODE, Supervisor
from elasticboard.log import DirectoryLog, Log, LogError, Recorder, open_log
from elasticboard.reading.feed import CommandError, Feed

POLL = 0.5  # seconds between two questions about pods


def _check_log(log: Log, job: str, submitters_log: str) -> None:
    """Raises Refused unless this pod can write to the log in which the job was submitted."""
    try:
        if isinstance(log, DirectoryLog):  # by its name, since NFS may list a new folder late
            folder = os.path.join(log.source, job)
            is_there, is_writable = os.path.isdir(folder), os.access(folder, os.W_OK)
        else:
            is_there, is_writable = any(entry.id == job for entry in log.jobs()), True
    except LogError as error:
        raise Refused(
            f"The pods cannot open the log. {error} If they need another address, give `log_in_pods`."
        ) from None
    if not is_there:
        raise Refused(
            f"The log is not shared: the job is in {submitters_log} where it was submitted, but not in "
            f"{log.source} in the pods. Check `volumes`, or give its place in the pods as `log_in_pods`."
        )
    if not is_writable:
        raise Refused(
            f"The pods run as user {os.getuid()}, who may not write to {log.source}. Set runAsUser in the "
            "securityContext of `pod`."
        )


def _check_script(file: JobFile) -> None:
    """Raises Refused if the nodes, which have this pod's image and volumes, could not run the script."""
    if not os.path.isfile(file.plan.script):
        raise Refused(
            f"There is no script {file.plan.script}, neither where the job was submitted nor in the pods, "
            f"whose working folder is {os.getcwd()}."
        )
    if file.python not in ("", python_version()):
        raise Refused(
            f"A function from Python {file.python} cannot run in this image, which has Python "
            f"{python_version()}. Use an image with the same version, or run a script."
        )


def _open_scheduler(api: Api, file: JobFile) -> KubeScheduler:
    name = object_name(file.job)
    try:
        service = api.get("Service", name)
    except Refused as reason:
        raise Refused(f"{reason}. {RBAC_ADVICE}") from None
    while not service and api.get("Job", name):  # it is made a moment after the Job
        time.sleep(POLL)
        service = api.get("Service", name)
    if not service:
        raise Refused(f"The Job {name} has been deleted.")
    # `kubectl drain` refuses pods without a controller, and a Job would disown pods that it has not made.
    return KubeScheduler(api, name, file.node_pod, owner_reference(service) | {"controller": True})


def _hand_over(api: Api, config: SupervisorConfig) -> None:
    """Lets the script save before this pod goes, and the rendezvous with it."""
    name, log = object_name(config.job), open_log(config.source)
    job = api.get("Job", name)  # a deletion in the foreground keeps it until its pods are gone
    if job and "deletionTimestamp" not in job["metadata"]:  # its next pod takes the nodes over
        with contextlib.suppress(CommandError):  # as it is where the script has no save function
            Feed(log, config.job, replays=False).run("save", origin="python")
        return
    while any(pod["status"]["phase"] == "Running" for pod in api.pods(pods.selector_of(name, "node"))[0]):
        time.sleep(POLL)  # they are being deleted too, and this pod's grace period bounds the wait
    if not Feed(log, config.job, replays=False).refresh().job.end:
        recorder = Recorder(log, node="")
        recorder.attach(config.job)
        recorder.emit(ev.JobEnded("stopped", "its Job was deleted"))
        recorder.close()


def _supervise(path: Path) -> int:
    api = Api(own_account=True)
    file = msgspec.yaml.decode(path.read_bytes(), type=JobFile)
    log, submitter = open_log(os.environ["PET_BOARD_LOG"]), path.with_name(pods.SUBMITTER_FILE)
    config = SupervisorConfig(
        file.plan, log.location, file.job, receivers=receivers_of(None), board_url=file.board_url
    )
    scheduler = _open_scheduler(api, file)
    if not scheduler.poll():  # a later supervisor must not end a running job over storage that is away
        _check_script(file)
        if submitter.exists():
            _check_log(log, file.job, submitter.read_text(encoding="utf-8"))
        else:  # kubectl has applied the manifest, so nobody has begun the job's log
            log.writer(file.job, "owner").append([])
    rendezvous = HostedRendezvous(os.environ[pods.POD_IP_VARIABLE], RENDEZVOUS_PORT)
    code = Supervisor(config, scheduler, rendezvous).run()
    if code == INTERRUPTED_EXIT_CODE:
        with contextlib.suppress(Refused, Unreachable, LogError):
            _hand_over(api, config)
    return FINAL_EXIT_CODE if code == 1 else code


def main(path: str = f"{pods.CONFIG_FOLDER}/{pods.CONFIG_FILE}") -> NoReturn:
    """Runs the job that the file describes. After any other error than a refusal, its Job tries again."""
    try:
        code = _supervise(Path(path))
    except (Refused, BadReceiver) as reason:
        print(reason, file=sys.stderr, flush=True)  # which the pod's status passes on to the submitter
        code = FINAL_EXIT_CODE
    os._exit(code)  # unloading torch takes longer than all the rest
