"""File systems that hang or fill up, in a mount namespace that lives as long as a process of the test's."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.skipping import skip_outside_ci


class Mounts:
    """Only commands that begin with `within` see these mounts, and only by absolute paths."""

    def __init__(self):
        if os.geteuid() or not os.access("/dev/fuse", os.W_OK):
            pytest.skip("a file system that hangs needs root and /dev/fuse")
        if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
            skip_outside_ci("this machine does not let root make mount namespaces")
        command = ["unshare", "--mount", "sh", "-c", "echo; exec cat"]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._holder.stdout.readline()
        self.within = ("nsenter", f"--target={self._holder.pid}", "--mount", "--wd=.")
        self._unanswered = {}

    def _run(self, *command, **options):
        subprocess.run([*self.within, *map(str, command)], check=True, **options)

    def from_outside(self, path):
        return Path(f"/proc/{self._holder.pid}/root{path}")

    def small(self, folder, size="2m"):
        self._run("mount", "-t", "tmpfs", "-o", f"size={size}", "small", folder)

    def hang(self, folder):
        """Covers a folder with a FUSE mount whose server never answers. Calls on it can still be killed."""
        self._unanswered[folder] = device = os.open("/dev/fuse", os.O_RDWR)
        options = f"fd={device},rootmode=40000,user_id=0,group_id=0"
        self._run("mount", "-icn", "-t", "fuse.dead", "-o", options, "filer:/vol", folder, pass_fds=[device])

    def heal(self, folder):
        """Uncovers the folder. The calls that were waiting fail."""
        self._run("umount", "-icnl", folder)
        os.close(self._unanswered.pop(folder))

    def close(self):
        for device in self._unanswered.values():
            os.close(device)
        self._holder.communicate()
