"""Text logs: torchelastic's agent, tracebacks, NCCL's watchdog, gloo, Horovod and Slurm."""

from collections.abc import Sequence

from elasticboard import events as ev
from elasticboard.importers.files import File, Progress
from elasticboard.importers.stream import Stream
from elasticboard.importers.text.events import outcome, round_events
from elasticboard.importers.text.reader import Reader
from elasticboard.importers.text.rounds import rounds


def _scanned(files: Sequence[File], notes: list[str], progress: Progress | None) -> Reader:
    reader, done, total = Reader(), 0, sum(file.size for file in files)

    def moved(position: int) -> None:
        if progress:
            progress(done + position, total)

    for file in files:
        reader.read(file, notes, moved)
        done += file.size
    return reader


def read(files: Sequence[File], notes: list[str], progress: Progress | None) -> list[ev.Event]:
    """Nothing if no line is recognised."""
    reader, stream = _scanned(files, notes, progress), Stream()
    writers = list(reader.writers.values())
    if not (found := rounds(writers, reader.lengths, notes)):
        return []
    latest = 0.0
    for number, parts in found.items():
        events = list(round_events(parts))
        times = [spot.time or reader.times[spot.file] for _, _, spot in events if spot]
        began = min(times, default=reader.times[parts[0].writer.file])
        budget = next((part for part in parts if part.writer.max_restarts is not None), None)
        if budget and not latest:
            started = ev.NodeStarted(
                budget.writer.file, budget.name, 0, max_restarts=budget.writer.max_restarts or 0
            )
            stream.add(started, budget.name, 0, began)
        for event, node, spot in events:
            stream.add(event, node, number, spot.time or began if spot else began, str(spot or ""))
        latest = max(latest, began, *times)
    if ended := outcome(parts):
        stream.add(ev.JobEnded(ended), events[0][1], number, latest)
    sized = any(part.attempt.world_size for part in parts)
    return stream.finished(ev.FilesRead("text", len(files), sized, tuple(notes)))
