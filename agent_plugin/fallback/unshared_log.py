"""Warns a node whose log folder is its own, as it is in a pod without a shared volume."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Sequence

from elasticboard.diagnosis.wording import node_names
from elasticboard.log import DirectoryLog, Recorder, safe_name
from elasticboard.log.folder_reader import EVENTS
from elasticboard.log.mounts import mount_of
from elasticboard.system.stderr import warn

VISIBLE_WITHIN = 5.0  # seconds from the first round until every member has written to the log
CACHED_VISIBLE_WITHIN = 70.0  # the same where a client caches folder listings; NFS does for up to 60 s
CACHING = ("nfs", "cifs", "smb", "fuse", "virtiofs", "beegfs")  # how those file systems' types begin
LOOK_EVERY = 1.0  # seconds


def unseen_nodes(folder: str, nodes: Sequence[str]) -> list[str]:
    """Returns the nodes that have no stream in a job's folder."""
    streams = (name.removesuffix(EVENTS) for name in os.listdir(folder) if name.endswith(EVENTS))
    writers = {stream.rpartition(".")[0] for stream in streams}
    return [node for node in nodes if safe_name(node) not in writers]


class SharingCheck:
    """Looks once whether the other nodes of a round write to this node's log."""

    def __init__(self, recorder: Recorder, say: Callable[[str], None] = warn) -> None:
        self._recorder = recorder
        self._say = say
        self._begun = False

    def begin_round(self, members: Sequence[str]) -> None:
        """Starts the check in a thread, since the folder may be on storage that hangs."""
        others = [name for name in members if name != self._recorder.node]
        if others and not self._begun and isinstance(self._recorder.log, DirectoryLog):
            self._begun = True
            threading.Thread(
                target=self.check, args=(others,), name="elasticboard-sharing", daemon=True
            ).start()

    def check(self, others: Sequence[str]) -> None:
        """Returns once another node is seen in the log, or warns if none is in time."""
        source = self._recorder.log.source
        mount = mount_of(os.path.realpath(source))
        patience = CACHED_VISIBLE_WITHIN if mount and mount.type.startswith(CACHING) else VISIBLE_WITHIN
        with contextlib.suppress(OSError):  # the recorder says what is wrong with the log
            for _ in range(round(patience / LOOK_EVERY)):
                time.sleep(LOOK_EVERY)
                if len(unseen_nodes(os.path.join(source, self._recorder.job or ""), others)) < len(others):
                    return
            if not self._recorder.calls.failure:
                self._say(
                    f"The log is not shared: nothing from {node_names(sorted(others))} has appeared in "
                    f"{source} on {self._recorder.node}. Training goes on, but the board and `elasticboard "
                    "diagnose` will see one node only. Set ELASTICBOARD_LOG to a folder on a volume that "
                    "all nodes mount, or to etcd://HOST:PORT/PREFIX."
                )
