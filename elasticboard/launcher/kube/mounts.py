"""Which folders the pods have in common with the process that submits them."""

import os
import socket
from collections.abc import Iterable
from dataclasses import replace
from pathlib import PurePath

from elasticboard.launcher.kube.client import Api, Resource, runs_in_pod
from elasticboard.launcher.kube.options import KubeOptions
from elasticboard.launcher.scheduler import Refused

_OWN_TO_A_POD = ("emptyDir", "ephemeral", "secret", "configMap", "projected", "downwardAPI", "image")
_MAIN_CONTAINERS = ("agent", "notebook")  # ours and JupyterHub's; a service mesh may put its own first


def shared_volumes(pod: Resource) -> dict[str, Resource]:
    """Returns the source of each volume of the main container that other pods can have too, by its path."""
    containers = pod["spec"]["containers"]
    main = next((item for item in containers if item["name"] in _MAIN_CONTAINERS), containers[0])
    sources = {volume["name"]: volume for volume in pod["spec"].get("volumes", [])}
    found = {}
    for mount in main.get("volumeMounts", []):
        source = {key: value for key, value in sources.get(mount["name"], {}).items() if key != "name"}
        if source and source.keys().isdisjoint(_OWN_TO_A_POD):
            found[mount["mountPath"]] = source | ({"subPath": mount["subPath"]} if "subPath" in mount else {})
    return found


def mount_holding(path: str, mount_paths: Iterable[str]) -> str | None:
    """Returns the innermost of these folders that holds the path."""
    return max(
        (folder for folder in mount_paths if PurePath(path).is_relative_to(folder)), key=len, default=None
    )


def with_own_pods_settings(api: Api, options: KubeOptions, log_folder: str | None) -> KubeOptions:
    """Where this process runs in a pod of the namespace, gives the job what it lacks of that pod's.

    That is its service account, and the volumes that hold the log and the working folder. Raises Refused
    if the log is on a claim that other machines cannot mount.
    """
    own = api.get("Pod", socket.gethostname()) if runs_in_pod() else None
    if not own:
        return options
    available, volumes = shared_volumes(own), dict(options.volumes)
    for folder in filter(None, (log_folder, os.getcwd())):
        path = mount_holding(folder, available)
        if not path or mount_holding(folder, map(os.fspath, volumes)):
            continue
        if not (claim := _unshareable_claim(api, available[path])):
            volumes[path] = available[path]
        elif folder == log_folder:
            raise Refused(
                f"The pods cannot share the log in {folder}: it is on the claim {claim}, which is not "
                "ReadWriteMany. Give `log` a folder on a claim that is, or an etcd:// URL."
            )
    account = own["spec"].get("serviceAccountName")
    account = options.service_account or (None if account == "default" else account)  # that one has no rights
    return replace(options, volumes=volumes, service_account=account)


def _unshareable_claim(api: Api, source: Resource) -> str | None:
    """Returns the name of this volume's claim if only one machine can write to it."""
    name = source.get("persistentVolumeClaim", {}).get("claimName")
    claim = api.get("PersistentVolumeClaim", name) if name else None
    return name if claim and "ReadWriteMany" not in claim["spec"]["accessModes"] else None
