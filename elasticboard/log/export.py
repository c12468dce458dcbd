"""Copies a job from any log to a folder."""

import os
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

from elasticboard.events import Pulse, Record
from elasticboard.events.codec import encode
from elasticboard.log.directory import HEADER, TRACES, DirectoryLog
from elasticboard.log.names import safe_name
from elasticboard.log.protocol import Batch, Log, LogError, new_header
from elasticboard.log.traces import stored_traces


def _write(folder: DirectoryLog, job: str, records: list[Record]) -> None:
    streams: defaultdict[str, dict[int, Record]] = defaultdict(dict)
    for record in records:
        known = streams[record.writer].get(record.seq)
        # A pulse of the history comes again as the latest, and then has the workers' output.
        if not (isinstance(known, Pulse) and any(rank.output for rank in known.ranks)):
            streams[record.writer][record.seq] = record
    folder.writer(job, "export").append([])
    for name, stream in streams.items():
        ordered = [record for _, record in sorted(stream.items())]
        writer = folder.writer(job, ".".join(map(safe_name, name.rsplit(".", 1))))
        writer.append([item for item in ordered if not isinstance(item, Pulse) or item.kept])
        if pulses := [item for item in ordered if isinstance(item, Pulse)]:
            writer.publish(pulses[-1])


def export(log: Log, job: str, destination: str) -> tuple[Path, Batch]:
    """Copies a job to a new folder, which appears whole or not at all.

    Returns the folder and what went into it.
    """
    if "://" in destination:
        raise LogError("A job can only be exported to a folder.")
    target = Path(destination).expanduser().absolute() / job
    if os.path.lexists(target):
        raise LogError(f"{target} exists already. Delete it, or export to another folder.")
    created = next((entry.created for entry in log.jobs() if entry.id == job), None)
    batch = log.reader(job).poll()
    records = batch.records
    if isinstance(log, DirectoryLog):
        records = [*records, *log.measurements(job).read(sorted({item.writer for item in records}))]
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".export-", dir=target.parent))
        try:
            _write(DirectoryLog(scratch), job, records)
            if isinstance(log, DirectoryLog):
                log.output(job).copy_to(scratch / job)
            (scratch / job / HEADER).write_bytes(encode(new_header(created)) + b"\n")
            for name, trace in stored_traces(log, job).items():
                (scratch / job / TRACES).mkdir(exist_ok=True)
                shutil.copyfile(trace, scratch / job / TRACES / name)
            (scratch / job).rename(target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise LogError(f"Cannot write to {target.parent}: {error.strerror}.") from None
    return target, batch
