"""Keeps the monitor's temporary folder, with the probes' socket and the files that they write."""

import os
import tempfile
import threading
from collections.abc import Callable

from agent_plugin.probe import contract
from elasticboard.system.stderr import warn

LONGEST_PARENT = 70  # bytes; a Unix socket's path has room for about 100


class Scratch:
    def __init__(self, listen: Callable[[str], None]) -> None:
        """Creates the folder, and calls `listen` with the path to which it is to bind a socket."""
        parent = tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) < LONGEST_PARENT else "/tmp"
        self.path = os.path.realpath(tempfile.mkdtemp(prefix="elasticboard-", dir=parent))
        self._socket = f"{self.path}/{contract.SOCKET}"
        self._listen = listen
        self._lock = threading.Lock()
        self._wanted = True
        listen(self._socket)

    def restore(self) -> None:
        """Makes the folder again if it has been deleted. The probes then reopen their files."""
        with self._lock:
            if not self._wanted or os.path.exists(self._socket):
                return
            os.makedirs(self.path, mode=0o700, exist_ok=True)
            if os.lstat(self.path).st_uid != os.getuid():
                raise PermissionError(f"{self.path} has been deleted, and is now another user's")
            self._listen(self._socket)
            warn(f"The temporary folder {self.path} was deleted. It has been made again.")

    def release(self) -> None:
        """Lets the folder be deleted for good."""
        with self._lock:
            self._wanted = False
