"""Turns Flight Recorder dumps and text logs into events. See docs/importing.md."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from elasticboard.events import Event
from elasticboard.importers import dumps, text
from elasticboard.importers.combining import Dumped, combined
from elasticboard.importers.files import File, Progress, find_files
from elasticboard.importers.limits import Unreadable
from elasticboard.importers.stream import abridged

__all__ = ["Progress", "Unreadable", "read"]

_NOTHING = (
    "There is nothing recognisable: no traceback, no known failure, and no word of the job's end. "
    "That does not show that the job is well."
)


def _with_texts(
    recorded: list[Event], texts: Sequence[File], notes: list[str], progress: Progress | None
) -> list[Event]:
    """Returns the dumps' events, together with those of the text logs that are of the same job."""
    dumped = Dumped(recorded)
    try:
        told = text.read(texts, notes, progress, dumped.fits)
    except Unreadable as error:
        told = []
        notes.append(f"The text logs are left out. {error}")
    if told and (events := combined(dumped, told, notes)):
        return events
    return [replace(dumped.read, notes=abridged(notes)), *recorded[1:]]


def read(paths: Sequence[Path], progress: Progress | None = None) -> list[Event]:
    """Returns the events of the one job that these files and folders tell of."""
    found = find_files(paths)
    notes = [f"{file.name} {file.trouble}" for file in found if file.trouble]
    recorded = [file for file in found if file.kind in ("pickle", "json")]
    texts = [file for file in found if file.kind == "text"]
    if events := dumps.read(recorded, notes, progress):
        return _with_texts(events, texts, notes, progress)
    if events := text.read(texts, notes, progress):
        return events
    named = ", ".join(map(str, paths[:3])) + (", …" if len(paths) > 3 else "")
    lead = f"Cannot read {named}"
    if len(paths) == 1 and paths[0].is_dir():
        lead = f"{named} is not an elasticboard log, and has no usable dump or text log"
    causes = notes[:3] + [_NOTHING] * bool(texts or not notes)
    if any(file.path.is_fifo() for file in texts):
        causes.append("A pipe is read as text, so give dumps as files.")
    raise Unreadable(f"{lead}: {' '.join(causes)}")
