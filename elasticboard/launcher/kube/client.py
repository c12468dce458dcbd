"""The few calls to the API server that a job needs, on the official client's connection and credentials."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from elasticboard.launcher.scheduler import Refused, Unreachable

# A Kubernetes object as its JSON. The client's own models differ between its versions, and drop newer fields.
Resource = dict[str, Any]

TIMEOUT = 15.0  # seconds for an answer
REPLAY_FOR = 1  # seconds that a watch stays open for changes that have already happened
NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_PLURALS = {
    "Job": "jobs",
    "Pod": "pods",
    "Service": "services",
    "Secret": "secrets",
    "ConfigMap": "configmaps",
    "PersistentVolumeClaim": "persistentvolumeclaims",
}


class NotFound(Refused):
    """The object, or its namespace, does not exist."""


def require_client() -> None:
    """Raises Refused if the extra is not installed."""
    try:
        import kubernetes  # noqa: F401
    except ImportError:
        raise Refused(
            "Kubernetes needs its Python client. Run `pip install '.[kubernetes]'` in elasticboard's folder, "
            "both here and for the image."
        ) from None


def owner_reference(resource: Resource) -> Resource:
    """Returns what makes another object depend on this stored one, and be deleted with it."""
    metadata = resource["metadata"]
    return {
        "apiVersion": resource["apiVersion"],
        "kind": resource["kind"],
        "name": metadata["name"],
        "uid": metadata["uid"],
    }


def runs_in_pod() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ


def _load_settings(kubeconfig: str | None, context: str | None, own_account: bool) -> tuple[Any, str]:
    """Returns the client's configuration and the default namespace, found in the order that kubectl uses."""
    from kubernetes import client, config

    settings, path = (
        client.Configuration(),
        os.path.expanduser(kubeconfig or "") or os.environ.get("KUBECONFIG"),
    )
    in_home = os.path.expanduser("~/.kube/config")
    if not path and not own_account and (os.path.exists(in_home) or not runs_in_pod()):
        path = in_home
    try:
        if not path:
            config.load_incluster_config(settings)
            return settings, NAMESPACE_FILE.read_text(encoding="utf-8").strip()
        config.load_kube_config(path, context, settings)
        contexts, current = config.list_kube_config_contexts(path)
    except Exception as error:  # the client raises whatever a malformed file or a login plugin leads to
        where = f"the kubeconfig {path}" if path else "this pod's service account"
        raise Refused(f"Cannot connect to Kubernetes with {where}: {error}") from None
    chosen = next((item for item in contexts if item["name"] == context), current)
    return settings, chosen["context"].get("namespace") or "default"


def _message(error: Any) -> str:
    """Returns the API server's own words for a request that it has turned down."""
    with contextlib.suppress(ValueError, TypeError, KeyError):
        return str(json.loads(error.body)["message"])
    return f"{error.status} {error.reason}"


class Api:
    """One namespace of a cluster. Every call may raise Refused, with the server's message, or Unreachable."""

    def __init__(
        self,
        namespace: str | None = None,
        kubeconfig: str | None = None,
        context: str | None = None,
        *,
        own_account: bool = False,
    ) -> None:
        """With `own_account`, a kubeconfig that happens to be in the home folder is passed over."""
        require_client()
        from kubernetes import client, dynamic

        settings, usual_namespace = _load_settings(kubeconfig, context, own_account)
        settings.retries = False  # the callers know which requests are safe to repeat
        self.namespace = namespace or usual_namespace
        self._server = settings.host
        # Discovery would cost dozens of requests and a cache file, to find paths that never change.
        self._client = dynamic.DynamicClient(client.ApiClient(settings), discoverer=lambda *_: None)

    def _path(self, kind: str, name: str = "") -> str:
        group = "/apis/batch/v1" if kind == "Job" else "/api/v1"
        folder = f"{group}/namespaces/{quote(self.namespace, safe='')}/{_PLURALS[kind]}"
        return f"{folder}/{quote(name, safe='')}" if name else folder

    @contextlib.contextmanager
    def _request(
        self, method: str, path: str, body: Resource | None = None, **query: object
    ) -> Iterator[Any]:
        from kubernetes.client.rest import ApiException
        from urllib3.exceptions import HTTPError

        try:
            with self._client.request(
                method,
                path,
                body,
                query_params=list(query.items()),
                serialize=False,
                _request_timeout=(TIMEOUT, TIMEOUT),
            ) as response:
                yield response
        except ApiException as error:
            if error.status == 404:
                raise NotFound(_message(error)) from None
            is_race = error.status == 409 and "try again" in _message(error)  # as of two pods for one quota
            if is_race or error.status in (0, 408, 429) or error.status >= 500:
                raise Unreachable(f"{self._server}: {_message(error)}") from None
            raise Refused(_message(error)) from None
        except (HTTPError, OSError) as error:
            raise Unreachable(f"{self._server}: {error}") from None

    def _call(self, method: str, path: str, body: Resource | None = None, **query: object) -> Resource:
        with self._request(method, path, body, **query) as response:
            return dict(json.loads(response.data))

    def create(self, resource: Resource, *, dry_run: bool = False) -> Resource:
        """Returns the object as it was stored. An unknown field is refused, and not dropped."""
        query = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        return self._call("POST", self._path(resource["kind"]), resource, **query)

    def get(self, kind: str, name: str) -> Resource | None:
        """Returns None if there is no such object."""
        with contextlib.suppress(NotFound):
            return self._call("GET", self._path(kind, name))
        return None

    def delete(self, kind: str, name: str, *, grace_seconds: int | None = None) -> None:
        """Deletes an object and whatever it owns. One that is already gone is no error."""
        options: Resource = {"propagationPolicy": "Background"}
        if grace_seconds is not None:
            options["gracePeriodSeconds"] = grace_seconds
        with contextlib.suppress(NotFound):
            self._call("DELETE", self._path(kind, name), options)

    def pods(self, selector: str) -> tuple[list[Resource], str]:
        """Returns the pods with these labels, and the version of that listing."""
        listing = self._call("GET", self._path("Pod"), labelSelector=selector)
        return listing["items"], listing["metadata"]["resourceVersion"]

    def deleted_pods(self, selector: str, since: str) -> list[Resource]:
        """Returns the last state of the pods that were deleted after the listing of this version."""
        query = {"watch": "true", "resourceVersion": since, "timeoutSeconds": REPLAY_FOR}
        with self._request("GET", self._path("Pod"), None, labelSelector=selector, **query) as response:
            changes = [json.loads(line) for line in response.data.splitlines()]
        return [change["object"] for change in changes if change["type"] == "DELETED"]
