"""Turns text logs into events: those of torchrun, Python, NCCL's watchdog, gloo, Horovod and Slurm."""

from collections.abc import Callable, Sequence

from elasticboard import events as ev
from elasticboard.importers.files import File, Progress
from elasticboard.importers.stream import Stream
from elasticboard.importers.text.events import outcome, round_events
from elasticboard.importers.text.jobs import of_other_jobs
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


def _of_other_jobs(reader: Reader, fits: Callable[[int], bool]) -> dict[str, int]:
    """Returns the files that state world sizes of which none fits, each with the last size that it states."""
    sizes: dict[str, list[int]] = {}
    for writer in reader.writers.values():
        for attempt in writer.attempts:
            if attempt.world_size:
                sizes.setdefault(writer.file, []).append(attempt.world_size)
    return {file: stated[-1] for file, stated in sizes.items() if not any(map(fits, stated))}


def read(
    files: Sequence[File],
    notes: list[str],
    progress: Progress | None,
    fits: Callable[[int], bool] | None = None,
) -> list[ev.Event]:
    """Returns the events that the logs tell of, or nothing if no line is recognised.

    With dumps, `fits` says whether a world size can be that of their job. Logs of other jobs are left out.
    """
    reader, stream = _scanned(files, notes, progress), Stream()
    foreign = _of_other_jobs(reader, fits) if fits else {}
    for file, size in foreign.items():
        notes.append(f"{file} is left out: it is of another job, with a world size of {size}.")
    writers = [writer for writer in reader.writers.values() if writer.file not in foreign]
    uneventful = [] if fits else reader.uneventful_writers()
    others = of_other_jobs([file for file in files if file.name not in foreign], writers + uneventful, notes)
    writers = [writer for writer in writers if writer.file not in others]
    found = rounds(writers, reader.lengths, notes)
    if not found:
        writers = [writer for writer in uneventful if writer.file not in others]
        found = rounds(writers, reader.lengths, notes)
    if not found:
        return []
    used = len({writer.file for writer in writers}) if others else len(files) - len(foreign)
    latest = 0.0
    for number, parts in found.items():
        events = list(round_events(parts))
        times = [origin.time or reader.times[origin.file] for _, _, origin in events if origin]
        began = min(times, default=reader.times[parts[0].writer.file])
        budget = next((part for part in parts if part.writer.max_restarts is not None), None)
        if budget and not latest:
            started = ev.NodeStarted(
                budget.writer.file, budget.name, 0, max_restarts=budget.writer.max_restarts or 0
            )
            stream.add(started, budget.name, 0, began)
        for event, node, origin in events:
            stream.add(event, node, number, origin.time or began if origin else began, str(origin or ""))
        latest = max(latest, began, *times)
    if ended := outcome(parts):
        stream.add(ev.JobEnded(ended), events[0][1], number, latest)
    sized = any(part.attempt.world_size for part in parts)
    return stream.finished(ev.FilesRead("text", used, sized, tuple(notes)))
