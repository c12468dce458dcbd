"""Learns where a node's checkpoints go, so that those file systems are watched."""

import os
import threading
from collections.abc import Callable

from agent_plugin.health.disks import Disk
from elasticboard import events as ev

MAX_FOLDERS = 4  # of checkpoints that are watched at once
_RESUMES = ("state", "optimizer")  # the contents of a load; weights alone may be a pretrained model's


def lasting_folder(path: str) -> str:
    """Returns the folder of a checkpoint's file, or the one above if that is named for a step."""
    folder = os.path.dirname(path)
    if any(map(str.isdigit, os.path.basename(folder))) and os.path.dirname(folder) != "/":
        return os.path.dirname(folder)
    return folder


class CheckpointDisks:
    """Takes a node's saves and loads. `follow` is given each new place.

    Until the first save, there is at most one place, and it is only expected: the folder that the script's
    arguments name, or else the one that it has resumed from.
    """

    def __init__(self, follow: Callable[[Disk], None]) -> None:
        self._follow = follow
        self._lock = threading.Lock()
        self._has_saved = False
        self.disks: list[Disk] = []

    def expect(self, folder: str, size: int) -> None:
        """Takes the folder that the script's arguments name, and the bytes of its weights."""
        with self._lock:
            if self._has_saved:
                return
            self.disks = [disk for disk in self.disks if f"{disk.folder}/".startswith(f"{folder}/")]
            disk = self.disks[0] if self.disks else self._add(folder)
            disk.next_checkpoint.expect(size)

    def note(self, event: ev.Event) -> None:
        with self._lock:
            match event:
                case ev.CheckpointBegan(op="save") if event.path.startswith("/"):
                    self._begin_save(event)
                case ev.CheckpointEnded(op="save"):
                    for disk in self.disks:
                        disk.next_checkpoint.end(event)
                case ev.CheckpointEnded(op="load", outcome="ok") if event.content in _RESUMES:
                    self._resume(event)
                case ev.CheckpointMoved() if found := self._disk_of(event.path):
                    found.next_checkpoint.note_rename()
                case ev.CheckpointRemoved() if found := self._disk_of(event.path):
                    found.next_checkpoint.note_removal(event.step)

    def _add(self, folder: str) -> Disk:
        disk = Disk(folder, "checkpoints")
        self.disks = [*self.disks, disk]
        self._follow(disk)
        return disk

    def _disk_of(self, path: str) -> Disk | None:
        return next((disk for disk in self.disks if path.startswith(disk.folder.rstrip("/") + "/")), None)

    def _resume(self, loaded: ev.CheckpointEnded) -> None:
        if self._has_saved or not loaded.path.startswith("/"):
            return
        disk = self._disk_of(loaded.path) if self.disks else self._add(lasting_folder(loaded.path))
        if disk:
            disk.next_checkpoint.note_resume(loaded)

    def _begin_save(self, began: ev.CheckpointBegan) -> None:
        disk = self._disk_of(began.path)
        if not self._has_saved and not disk:  # it was expected elsewhere
            self.disks = []
        self._has_saved = True
        if not disk and len(self.disks) < MAX_FOLDERS:
            disk = self._add(lasting_folder(began.path))
        if disk:
            disk.begin_save(began)
