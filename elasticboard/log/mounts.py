"""Finds the file system that a path is on, without touching that file system."""

import os
import re
from dataclasses import dataclass

MOUNT_TABLE = "/proc/self/mountinfo"

# By the name that each gives as its FUSE subtype or as its source.
OBJECT_STORES = ("s3fs", "gcsfuse", "mountpoint-s3", "blobfuse", "rclone", "goofys", "geesefs")
INSTEAD = (
    "Give --board-log a folder on a shared file system such as NFS or Lustre, or etcd://HOST:PORT/PREFIX. "
    "For a job on one node, a local disk will do."
)


@dataclass(frozen=True)
class Mount:
    point: str
    type: str  # such as "ext4" or "fuse.s3fs"
    source: str

    @property
    def object_store(self) -> str | None:
        """The program that shows a bucket as this mount, if it is one."""
        base, _, subtype = self.type.partition(".")
        if base != "fuse":
            return self.type if self.type in OBJECT_STORES else None
        return next((name for name in OBJECT_STORES if (subtype or self.source).startswith(name)), None)


def _unescaped(text: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), text)


def _mounts() -> list[Mount]:
    try:
        with open(MOUNT_TABLE, encoding="utf-8", errors="surrogateescape") as table:
            halves = [line.partition(" - ") for line in table]
    except OSError:  # it is not Linux
        return []
    rows = [(left.split(" "), right.split(" ")) for left, _, right in halves]
    return [
        Mount(_unescaped(left[4]), *right[:2]) for left, right in rows if len(left) > 4 and len(right) > 1
    ]


def mount_of(path: str) -> Mount | None:
    """Returns the mount that holds a path. It follows no symbolic link, since that could block."""
    folder = os.path.join(os.path.abspath(path), "")
    holding = [mount for mount in _mounts() if folder.startswith(os.path.join(mount.point, ""))]
    # A later mount hides an earlier one at the same point.
    return max(reversed(holding), key=lambda mount: len(mount.point), default=None)


def object_store_problem(folder: str) -> str | None:
    """Returns why a folder cannot hold a log if it is in a mounted bucket. Blocks if its storage does."""
    mount = mount_of(os.path.realpath(folder))
    if not mount or not mount.object_store:
        return None
    return (
        f"{folder} is on an object-store mount ({mount.object_store}), which will not do for the log: "
        "it needs appends, renames and links that other nodes see at once."
    )
