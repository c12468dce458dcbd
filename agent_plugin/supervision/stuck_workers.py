"""Tells a worker that is stuck on a hung file server from one that is stuck on its own node."""

import contextlib
from collections.abc import Collection, Iterator

import psutil

from agent_plugin.monitor.file_waits import file_wait, with_mount
from agent_plugin.supervision.stopping import live_members
from elasticboard.events import FileWait

_OWN_DISK = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs")  # types of file system


def _file_waits(workers: Collection[int]) -> Iterator[FileWait]:
    """Yields the waits for storage of all threads in these workers' process groups."""
    for process in live_members(workers):
        with contextlib.suppress(psutil.Error):
            yield from filter(None, (file_wait(process.pid, thread.id) for thread in process.threads()))


def is_held_by_shared_storage(workers: Collection[int]) -> bool:
    """Whether one of these workers waits for a file that is not known to be on this node's own disk.

    Such a wait can outlast SIGKILL on any node, so it is no reason to exclude this one.
    """
    return any(with_mount(wait).type not in _OWN_DISK for wait in _file_waits(workers))
