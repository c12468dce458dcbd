"""A real etcd cluster of this process's own."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.nodes import free_port

ETCD = (
    os.environ.get("ETCD") or shutil.which("etcd") or shutil.which("etcd", path=Path(sys.executable).parent)
)


class Etcd:
    def __init__(self, folder: Path, members=1, *, host="127.0.0.1", scheme="http", flags=(), within=()):
        """`within` is a command that enters a network namespace, in which `host` is an address."""
        self._folder, self._within = folder, within
        folder.mkdir(parents=True, exist_ok=True)
        ports: set[int] = set()
        while len(ports) < 2 * members:
            ports.add(free_port())
        self.members = [f"{host}:{ports.pop()}" for _ in range(members)]
        peers = [f"http://127.0.0.1:{port}" for port in ports]
        self._commands = [
            [
                ETCD,
                f"--name=m{index}",
                f"--data-dir={folder}/m{index}",
                f"--listen-client-urls={scheme}://{member}",
                f"--advertise-client-urls={scheme}://{member}",
                f"--listen-peer-urls={peers[index]}",
                f"--initial-advertise-peer-urls={peers[index]}",
                "--initial-cluster=" + ",".join(f"m{number}={peer}" for number, peer in enumerate(peers)),
                *flags,
            ]
            for index, member in enumerate(self.members)
        ]
        self.processes: dict[int, subprocess.Popen] = {}
        self.start()

    @property
    def endpoints(self) -> str:
        return ",".join(self.members)

    def start(self) -> None:
        """Starts the members that are not running, and waits until they serve."""
        outputs = {}
        for index, command in enumerate(self._commands):
            if index not in self.processes:
                outputs[index] = self._folder / f"m{index}.out"
                env = {key: value for key, value in os.environ.items() if not key.startswith("ETCD")}
                with outputs[index].open("w") as file:
                    self.processes[index] = subprocess.Popen(
                        [*self._within, *command], env=env, stdin=subprocess.DEVNULL, stdout=file, stderr=file
                    )
        deadline = time.monotonic() + 60
        for index, output in outputs.items():
            while "ready to serve client requests" not in output.read_text():
                if self.processes[index].poll() is not None or time.monotonic() > deadline:
                    self.kill()
                    raise RuntimeError(f"etcd did not start:\n{output.read_text()[-2000:]}")
                time.sleep(0.02)

    def kill(self, *members: int) -> None:
        for index in members or list(self.processes):
            process = self.processes.pop(index)
            process.kill()
            process.wait()

    def __enter__(self) -> "Etcd":
        return self

    def __exit__(self, *_) -> None:
        self.kill()
