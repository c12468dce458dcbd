"""What a job asks of Kubernetes."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

START_TIMEOUT = 900.0  # seconds for the supervisor's pod; a new machine may have to pull an image of 20 GB


@dataclass(frozen=True, kw_only=True)
class KubeOptions:
    """The options of `KubeCluster` that `LocalCluster` lacks. docs/kubernetes.md explains each.

    Only what the API server could not explain is checked here, and raises ValueError or TypeError.
    """

    image: str = ""
    namespace: str | None = None
    gpus_per_node: int = 0
    resources: Mapping[str, object] = field(default_factory=dict)
    volumes: Mapping[str, str | Mapping[str, Any]] = field(default_factory=dict)  # by where they are mounted
    node_selector: Mapping[str, str] = field(default_factory=dict)
    tolerations: Sequence[Mapping[str, Any]] = ()
    time_limit: int | None = None  # seconds, for each pod
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    files: Sequence[str | os.PathLike[str]] = ()
    log_in_pods: str | None = field(default=None, repr=False)
    service_account: str | None = None
    pod: Mapping[str, Any] = field(default_factory=dict)
    supervisor_pod: Mapping[str, Any] = field(default_factory=dict)
    start_timeout: float = START_TIMEOUT
    kubeconfig: str | None = None
    context: str | None = None

    def __post_init__(self) -> None:
        for name in ("log_in_pods", "kubeconfig"):
            if isinstance(value := getattr(self, name), os.PathLike):
                object.__setattr__(self, name, os.fspath(value))
        if not self.start_timeout > 0:
            raise ValueError(
                f"start_timeout must be a positive number of seconds, not {self.start_timeout!r}."
            )
        if self.log_in_pods and not self.log_in_pods.startswith(("/", "etcd://")):
            raise ValueError("log_in_pods must be an absolute path or an etcd:// URL.")
        for name, least in (("gpus_per_node", 0), ("time_limit", 1)):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < least):
                unit = " of seconds," if name == "time_limit" else " of"
                raise ValueError(f"{name} must be a whole number{unit} at least {least}, not {value!r}.")
        for name in ("resources", "volumes", "node_selector", "secrets", "pod", "supervisor_pod"):
            if not isinstance(value := getattr(self, name), Mapping):
                raise TypeError(f"{name} must be a dictionary, not a {type(value).__name__}.")
        for name in ("tolerations", "files"):
            if not isinstance(value := getattr(self, name), list | tuple):
                raise TypeError(f"{name} must be a list, not a {type(value).__name__}.")
        if not all(isinstance(item, Mapping) for item in self.tolerations):
            raise TypeError(
                "Each of the tolerations is a dictionary, such as {'key': 'gpu', 'operator': 'Exists'}."
            )
        for name in ("volumes", "node_selector", "tolerations", "pod", "supervisor_pod"):
            try:
                msgspec.to_builtins(getattr(self, name), enc_hook=os.fspath)
            except TypeError:
                raise TypeError(
                    f"{name} holds something that is not plain data, as YAML would have."
                ) from None
        for path, source in self.volumes.items():
            if not os.path.isabs(path) or not isinstance(source, str | Mapping):
                raise ValueError(
                    "volumes gives a claim's name or a volume source for each absolute path, such as "
                    f"{{'/shared': 'my-claim'}}, and not {{{path!r}: {source!r}}}."
                )
        for name in ("pod", "supervisor_pod"):
            if unknown := getattr(self, name).keys() - {"metadata", "spec"}:
                raise ValueError(f"{name} is a pod template, so {min(unknown)!r} belongs under 'spec'.")
