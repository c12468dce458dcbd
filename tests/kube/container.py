"""A pod's first container as a process, with its own host name, process ids and mounts.

The network is this machine's, where each pod has a loopback address. Names resolve only through a file.
"""

import base64
import contextlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import psutil

from tests.conftest import MARK, QUICK_IMPORTS

UNSHARE = ("unshare", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc")
IMAGE_ENV = {
    "PATH": f"{Path(sys.executable).parent}:{os.defpath}",
    "PYTHONPATH": QUICK_IMPORTS,
    "LANG": "C.UTF-8",
    "HOME": "/run/home",
    "TMPDIR": "/run/tmp",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "GRPC_DNS_RESOLVER": "native",
}


def expand(text, variables):
    """Does to a command's word or a variable's value what the kubelet does: $(NAME) is replaced, $$ is $."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)",
        lambda found: "$" if found[0] == "$$" else variables.get(found[1], found[0]),
        text,
    )


class MissingObject(Exception):
    """The pod refers to a Secret, a ConfigMap or a claim that does not exist."""


class Container:
    def __init__(self, plane, pod, address, folder, hosts_file, hidden):
        """`hidden` are folders of this machine that the pod sees only as far as its volumes show them."""
        self._plane, self._pod, self._address, self._folder = plane, pod, address, folder
        self._namespace, spec = pod["metadata"]["namespace"], pod["spec"]
        container = spec["containers"][0]
        folder.mkdir(exist_ok=True)
        (folder / "nsswitch.conf").write_text("hosts: files\n")
        variables = self._variables(container)
        words = [expand(word, variables) for word in container["command"] + container.get("args", [])]
        volumes = {volume["name"]: volume for volume in spec.get("volumes", [])}
        mounts = {
            mount["mountPath"]: self._folder_of(volumes[mount["name"]]) / mount.get("subPath", "")
            for mount in container.get("volumeMounts", [])
            if "projected" not in volumes[mount["name"]]  # the service account, which KUBECONFIG stands for
        }
        working_folder = container.get("workingDir", "/run/home")
        for target in (*mounts, working_folder):  # making any other would change this machine
            assert Path(target).is_dir() or any(map(Path(target).is_relative_to, ("/run", *hidden))), target
        steps = [
            ["hostname", spec.get("hostname") or pod["metadata"]["name"]],
            ["mount", "-n", "--bind", hosts_file, "/etc/hosts"],
            ["mount", "-n", "--bind", folder / "nsswitch.conf", "/etc/nsswitch.conf"],
            ["mount", "-n", "-t", "tmpfs", "own", "/run"],
            ["mkdir", "/run/home", "/run/tmp"],
        ]
        for number, source in enumerate(mounts.values()):
            steps += [["mkdir", f"/run/{number}"], ["mount", "-n", "--bind", source, f"/run/{number}"]]
        steps += [["mount", "-n", "-t", "tmpfs", "own", each] for each in hidden]
        for number, target in enumerate(mounts):
            steps += [["mkdir", "-p", target], ["mount", "-n", "--bind", f"/run/{number}", target]]
        steps += [["mkdir", "-p", working_folder], ["cd", working_folder]]
        # With a shared namespace, process 1 is Kubernetes's own. The shell plays that part.
        self._depth = 2 if spec.get("shareProcessNamespace") else 1
        steps += [words, ["exit"]] if self._depth == 2 else [["exec", *words]]
        # The client in a pod is given this control plane by name, so that it never looks for another.
        kubeconfig = plane.kubeconfig_of(self._namespace, spec["serviceAccountName"])
        own = {"KUBECONFIG": str(kubeconfig), MARK: os.environ.get(MARK, "")}
        with (folder / "output").open("w") as output:
            self._process = subprocess.Popen(
                [*UNSHARE, "sh", "-c", " && ".join(shlex.join(map(str, step)) for step in steps)],
                env=IMAGE_ENV | variables | own,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd="/",
                start_new_session=True,
            )

    def _get(self, kind, name):
        answer = self._plane.request("GET", f"/api/v1/namespaces/{self._namespace}/{kind}s/{name}")
        if not answer.ok:
            raise MissingObject(f'{kind} "{name}" not found')
        return answer.json()

    def _secret(self, name):
        return {
            key: base64.b64decode(value) for key, value in self._get("secret", name).get("data", {}).items()
        }

    def _field(self, path):
        if found := re.fullmatch(r"metadata\.(labels|annotations)\['(.*)'\]", path):
            return self._pod["metadata"].get(found[1], {}).get(found[2], "")
        part, name = path.split(".")
        return self._address if path == "status.podIP" else self._pod[part][name]

    def _variables(self, container):
        variables = {}
        for source in container.get("envFrom", []):
            secret = self._secret(source["secretRef"]["name"])
            variables |= {key: value.decode() for key, value in secret.items()}
        for item in container.get("env", []):
            match item.get("valueFrom"):
                case {"fieldRef": {"fieldPath": path}}:
                    variables[item["name"]] = self._field(path)
                case {"secretKeyRef": {"name": name, "key": key}}:
                    variables[item["name"]] = self._secret(name)[key].decode()
                case None:
                    variables[item["name"]] = expand(item.get("value", ""), variables)
                case other:
                    raise NotImplementedError(other)
        return variables

    def _folder_of(self, volume):
        """Returns the folder of this machine that holds a volume."""
        if claim := volume.get("persistentVolumeClaim"):
            name = self._get("persistentvolumeclaim", claim["claimName"])["spec"]["volumeName"]
            volume = self._plane.call("GET", f"/api/v1/persistentvolumes/{name}")["spec"]
        if "hostPath" in volume:
            return Path(volume["hostPath"]["path"])
        folder = self._folder / volume["name"]
        folder.mkdir(exist_ok=True)
        if source := volume.get("secret"):
            files = self._secret(source["secretName"])
            for item in source.get("items") or [{"key": key, "path": key} for key in files]:
                (folder / item["path"]).parent.mkdir(parents=True, exist_ok=True)
                (folder / item["path"]).write_bytes(files[item["key"]])
        elif source := volume.get("configMap"):
            for name, text in self._get("configmap", source["name"])["data"].items():
                (folder / name).write_text(text)
        elif "emptyDir" not in volume:
            raise NotImplementedError(volume)
        return folder

    @property
    def output(self):
        return (self._folder / "output").read_text(errors="replace")

    @property
    def exit_code(self):
        code = self._process.poll()
        return 128 - code if code is not None and code < 0 else code

    def terminate(self):
        """Sends SIGTERM to the container's first process, and returns whether there is one yet."""
        with contextlib.suppress(psutil.Error, ValueError):
            process = psutil.Process(self._process.pid)
            for _ in range(self._depth):
                process = min(process.children(), key=lambda child: child.pid)
            process.terminate()
            return True
        return False

    def kill(self):
        self._process.kill()  # and the kernel then ends every process in its namespace
        self._process.wait()
