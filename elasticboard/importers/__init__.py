"""Foreign files to events: Flight Recorder dumps and text logs. See docs/importing.md."""

from collections.abc import Sequence
from pathlib import Path

from elasticboard.events import Event
from elasticboard.importers import dumps, text
from elasticboard.importers.files import Progress, find_files
from elasticboard.importers.limits import Unreadable

__all__ = ["Progress", "Unreadable", "read"]


def read(paths: Sequence[Path], progress: Progress | None = None) -> list[Event]:
    """The events that these files and folders tell of. Where there are dumps, text is left aside."""
    found = find_files(paths)
    notes = [f"{file.name} {file.trouble}" for file in found if file.trouble]
    recorded = [file for file in found if file.kind in ("pickle", "json")]
    texts = [file for file in found if file.kind == "text"]
    if events := dumps.read(recorded, len(texts), notes, progress):
        return events
    if events := text.read(texts, notes, progress):
        return events
    named = ", ".join(map(str, paths[:3])) + (", …" if len(paths) > 3 else "")
    if notes and not texts:
        raise Unreadable(f"Cannot read {named}: {' '.join(notes[:3])}")
    what = "is not an elasticboard log, and holds" if len(paths) == 1 and paths[0].is_dir() else "holds"
    raise Unreadable(
        f"{named} {what} nothing recognisable: no Flight Recorder dump, no traceback, and no message of "
        f"torchelastic, NCCL, gloo or Horovod. That does not show that the job is well. "
        f"{' '.join(notes[:3])}".strip()
    )
