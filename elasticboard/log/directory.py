"""Stores the log as a directory of JSON Lines files, one for each writer. See docs/log-format.md."""

import contextlib
import copy
import math
import os
import shutil
import time
from pathlib import Path

from elasticboard.events import Command, Measurements, Pulse, Record
from elasticboard.events.codec import decode_command, encode, encode_lines
from elasticboard.log.folder_reader import (
    EVENTS,
    LATEST,
    MEASUREMENTS,
    OUTLINE,
    PULSES,
    SPIKES,
    STREAMS,
    Detail,
    FolderReader,
)
from elasticboard.log.lines import MAX_LINE, LineFollower
from elasticboard.log.measurement_files import MeasurementFiles
from elasticboard.log.names import check_job_id
from elasticboard.log.outline import Outliner
from elasticboard.log.output import OutputFolder
from elasticboard.log.protocol import (
    CLAIM_LIFETIME,
    Header,
    JobEntry,
    LogError,
    StreamDeleted,
    creation_time,
    new_header,
    read_header,
)

HEADER = "job.json"
COMMANDS = "commands.jsonl"
CLOCK = ".clock"
TRACES = "profiles"  # a folder
TRACE_SUFFIX = ".pt.trace.json.gz"  # as torch.profiler names its own for TensorBoard


def _stored_header(path: Path) -> Header | None:
    with contextlib.suppress(OSError):
        if path.is_file():  # opening a pipe would block
            with path.open("rb") as file:
                return read_header(file.read(MAX_LINE).removeprefix(b"\xef\xbb\xbf"))
    return None


def _header(folder: Path) -> Header | None:
    """Returns the job's header, or None where the folder holds no job.

    What a damaged one lacks is taken from the streams.
    """
    header = _stored_header(folder / HEADER)
    if header and header.created:
        return header
    with contextlib.suppress(OSError):
        if streams := list(folder.glob(f"*{EVENTS}")):
            header = header or new_header()
            header.created = creation_time(min(path.stat().st_mtime for path in streams))
    return header


def _replace(path: Path, data: bytes, writer: str) -> None:
    """Replaces a file atomically."""
    temporary = path.with_name(f".{writer}.tmp")
    temporary.write_bytes(data + b"\n")
    temporary.replace(path)


class DirectoryLog:
    """A folder of jobs, or the folder of one job."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._root = Path(path).expanduser().absolute()

    @property
    def source(self) -> str:
        return str(self._root)

    location = source

    def _folder(self, job: str) -> Path:
        check_job_id(job)
        return self._root if job == self._root.name and _header(self._root) else self._root / job

    def folder(self, job: str) -> Path:
        """Returns where a job's files are."""
        return self._folder(job)

    def traces(self, job: str) -> list[Path]:
        """Returns the traces that `profile` has left in a job's folder. A link could lead to any file."""
        folder = self._folder(job) / TRACES
        found = () if folder.is_symlink() else folder.glob(f"*{TRACE_SUFFIX}")
        return sorted(path for path in found if path.is_file() and not path.is_symlink())

    def slurm_folder(self, job: str) -> Path:
        """Returns where a SlurmCluster keeps its scripts, settings and output. It goes with the job."""
        return self._folder(job) / "slurm"

    def jobs(self) -> list[JobEntry]:
        if own := _header(self._root):
            return [JobEntry(self._root.name, own.created)]
        try:
            names = [path for path in self._root.iterdir() if not path.name.startswith(".")]
            found = [JobEntry(path.name, header.created) for path in names if (header := _header(path))]
            # An empty folder may be a job that is being created this instant.
            if not found and any(not path.is_dir() or any(path.glob("[!.]*")) for path in names):
                raise LogError(
                    f"{self._root} is not an elasticboard log: none of its folders has a {HEADER}. "
                    "Give the folder that --board-log named (by default ./elasticboard-logs)."
                )
        except FileNotFoundError:
            return []
        except NotADirectoryError:
            raise LogError(f"{self._root} is a file. An elasticboard log is a folder.") from None
        except OSError as error:
            raise LogError(f"Cannot read {self._root}: {error.strerror}.") from None
        return sorted(found, key=lambda job: (job.created, job.id), reverse=True)

    def size_and_time(self, job: str) -> tuple[int, float]:
        """Returns the bytes in a job's folder, and when the newest of its files was written."""
        size, written = 0, 0.0
        try:
            with os.scandir(self._folder(job)) as files:
                for file in files:
                    with contextlib.suppress(OSError):  # replaced this instant
                        status = file.stat()
                        size, written = size + status.st_size, max(written, status.st_mtime)
        except OSError as error:
            raise LogError(f"Cannot read {error.filename}: {error.strerror}.") from None
        return size, written

    def reader(self, job: str, detail: Detail = "all") -> FolderReader:
        if header := _header(self._folder(job)):
            header.check(job)
        return FolderReader(self._folder(job), detail)

    def measurements(self, job: str, start: float = 0.0, end: float = math.inf) -> MeasurementFiles:
        """Returns a reader of the job's measurements, which `reader` leaves out."""
        return MeasurementFiles(self._folder(job), start, end)

    def output(self, job: str) -> OutputFolder:
        return OutputFolder(self._folder(job))

    def writer(self, job: str, writer: str) -> "_Writer":
        return _Writer(self._folder(job), writer)

    def commands(self, job: str) -> "_Commands":
        return _Commands(self._folder(job) / COMMANDS)

    def send(self, job: str, command: Command) -> None:
        path = self._folder(job) / COMMANDS
        try:
            with path.open("ab", buffering=0) as file:
                file.write(b"\n" + encode(command) + b"\n")  # the first newline ends a torn line
        except OSError as error:
            raise LogError(f"Cannot send a command through {path}: {error.strerror}.") from None

    def claim(self, launch: str, proposal: str) -> str:
        marker = self._root / f".waiting-{launch}"
        self._root.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            if time.time() - marker.lstat().st_mtime > CLAIM_LIFETIME:
                marker.unlink()
        with contextlib.suppress(FileExistsError):
            marker.symlink_to(proposal)  # atomic with its content, also on NFS
        os.utime(marker, follow_symlinks=False)
        return os.readlink(marker)

    def release(self, launch: str) -> None:
        (self._root / f".waiting-{launch}").unlink(missing_ok=True)

    def read_clock(self, job: str) -> bytes | None:
        try:
            with (self._folder(job) / CLOCK).open("rb", buffering=0) as file:
                return file.read(64)
        except OSError:
            return None

    def write_clock(self, job: str, tick: bytes, first: bool) -> None:
        """Writes the tick in place.

        NFS shows a file's new content at the next open, but may hide a rename.
        """
        folder = self._folder(job)
        if first:
            folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            flags = os.O_WRONLY | os.O_CREAT | (os.O_EXCL if first else 0)
            descriptor = os.open(folder / CLOCK, flags, 0o666)
            with open(descriptor, "wb", buffering=0) as file:
                file.write(tick)

    def remove(self, job: str) -> None:
        """Deletes a job. Files that somebody else has put in its folder stay."""
        folder = self._folder(job)
        try:
            self.output(job).remove()
            shutil.rmtree(self.slurm_folder(job), ignore_errors=True)
            streams = [path for path in folder.iterdir() if path.name.endswith(STREAMS)]
            for path in (
                *streams,
                *self.traces(job),
                folder / TRACES,
                *folder.glob(".*.tmp"),
                folder / CLOCK,
                folder / COMMANDS,
                folder / HEADER,
            ):
                if path.is_symlink() or not path.is_dir():
                    path.unlink(missing_ok=True)
                elif not any(path.iterdir()):
                    path.rmdir()
            if not any(folder.iterdir()) and not folder.is_symlink():
                folder.rmdir()
        except OSError as error:
            raise LogError(f"Cannot delete {error.filename}: {error.strerror}.") from None


class _Writer:
    """One process's files in a job's folder."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._name = name
        self._torn: set[str] = set()
        self._outliner = Outliner()
        self._begun = False

    def _prepare(self) -> None:
        """Creates the job's folder if it is missing.

        Runs before every write, so that a log that was deleted comes back.
        """
        if not (self._folder / HEADER).exists():
            self._folder.mkdir(parents=True, exist_ok=True)
            _replace(self._folder / HEADER, encode(new_header()), self._name)
            (self._folder / COMMANDS).touch()  # NFS can hide a new file from other hosts for a minute

    def append(self, records: list[Record]) -> None:
        if self._begun and not (self._folder / f"{self._name}{EVENTS}").exists():
            self._begun = False
            raise StreamDeleted("it was deleted")
        self._prepare()
        outliner = copy.copy(self._outliner)  # a call that fails is repeated
        self._write(OUTLINE, outliner.pick(records))
        self._outliner = outliner
        # These come first, so that whoever sees a worker's exit can read its last values.
        measured = [item for item in records if isinstance(item, Measurements)]
        self._write(MEASUREMENTS, [item for item in measured if not item.has_spikes])
        self._write(SPIKES, [item for item in measured if item.has_spikes])
        self._write(EVENTS, [item for item in records if not isinstance(item, Pulse | Measurements)])
        self._write(PULSES, [item for item in records if isinstance(item, Pulse)])

    def _write(self, suffix: str, records: list[Record]) -> None:
        if records:
            start = b"\n" if suffix in self._torn else b""
            self._torn.add(suffix)
            with (self._folder / f"{self._name}{suffix}").open("ab") as file:
                file.write(start + encode_lines(records))
            self._torn.discard(suffix)
            self._begun |= suffix == EVENTS

    def publish(self, pulse: Pulse) -> None:
        self._prepare()
        _replace(self._folder / f"{self._name}{LATEST}", encode(pulse), self._name)

    def discard(self) -> None:
        for suffix in STREAMS:
            (self._folder / f"{self._name}{suffix}").unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            if {path.name for path in self._folder.iterdir()} <= {HEADER, COMMANDS, CLOCK}:
                (self._folder / CLOCK).unlink(missing_ok=True)
                (self._folder / HEADER).unlink(missing_ok=True)
                (self._folder / COMMANDS).unlink(missing_ok=True)
                self._folder.rmdir()


class _Commands:
    """Follows a job's file of commands."""

    def __init__(self, path: Path) -> None:
        self._lines = LineFollower(str(path), decode_command)

    def poll(self) -> list[Command]:
        try:
            return list(self._lines.read())
        except OSError as error:
            raise LogError(f"Cannot read {error.filename}: {error.strerror}.") from None
