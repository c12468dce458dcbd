"""The log as a directory of JSON Lines files, one writer a file. See docs/log-format.md."""

import contextlib
import os
import time
from pathlib import Path

import msgspec

from elasticboard.events import Command, Pulse, Record
from elasticboard.events.codec import DamagedLine, decode, decode_command, encode
from elasticboard.log.lines import MAX_LINE, LineFollower
from elasticboard.log.protocol import FORMAT_VERSION, Batch, JobEntry, LogError

HEADER = "job.json"
COMMANDS = "commands.jsonl"
EVENTS, PULSES, LATEST = ".events.jsonl", ".pulses.jsonl", ".latest.json"
CLAIM_LIFETIME = 10.0  # seconds; waiting nodes renew their claim far more often


class _Header(msgspec.Struct):
    format: str
    version: float
    created: float = 0.0


def _small_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_LINE).removeprefix(b"\xef\xbb\xbf")


def _header(folder: Path) -> _Header | None:
    """None where the folder holds no job. Streams without a readable header still open."""
    with contextlib.suppress(OSError, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        header = msgspec.json.decode(_small_file(folder / HEADER), type=_Header)
        return header if header.format == "elasticboard" else None
    with contextlib.suppress(OSError):
        if streams := list(folder.glob(f"*{EVENTS}")):
            return _Header("elasticboard", FORMAT_VERSION, min(path.stat().st_mtime for path in streams))
    return None


def _replace(path: Path, data: bytes, writer: str) -> None:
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

    def _folder(self, job: str) -> Path:
        if not job or "/" in job or "\0" in job or job.startswith("."):
            raise LogError(f"{job!r} is not a job id.")
        return self._root if job == self._root.name and _header(self._root) else self._root / job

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

    def reader(self, job: str) -> "_Reader":
        header = _header(self._folder(job))
        if header and header.version >= FORMAT_VERSION + 1:
            raise LogError(
                f"Job {job} is in log format {header.version:g}, and this elasticboard reads format "
                f"{FORMAT_VERSION}. Upgrade elasticboard to open it."
            )
        return _Reader(self._folder(job))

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


class _Writer:
    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._name = name
        self._torn: set[str] = set()

    def _prepare(self) -> None:
        """Runs before every write, so that a log that was deleted comes back."""
        if not (self._folder / HEADER).exists():
            self._folder.mkdir(parents=True, exist_ok=True)
            header = _Header("elasticboard", FORMAT_VERSION, time.time())
            _replace(self._folder / HEADER, encode(header), self._name)
            (self._folder / COMMANDS).touch()  # NFS can hide a new file from other hosts for a minute

    def append(self, records: list[Record]) -> None:
        self._prepare()
        for suffix in (EVENTS, PULSES):
            lines = [encode(item) for item in records if isinstance(item, Pulse) == (suffix == PULSES)]
            if lines:
                start = b"\n" if suffix in self._torn else b""
                self._torn.add(suffix)
                with (self._folder / f"{self._name}{suffix}").open("ab") as file:
                    file.write(start + b"\n".join(lines) + b"\n")
                self._torn.discard(suffix)

    def publish(self, pulse: Pulse) -> None:
        self._prepare()
        _replace(self._folder / f"{self._name}{LATEST}", encode(pulse), self._name)

    def discard(self) -> None:
        for suffix in (EVENTS, PULSES, LATEST):
            (self._folder / f"{self._name}{suffix}").unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            if {path.name for path in self._folder.iterdir()} <= {HEADER, COMMANDS}:
                (self._folder / HEADER).unlink()
                (self._folder / COMMANDS).unlink()
                self._folder.rmdir()


class _Reader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._streams: dict[str, LineFollower[Record]] = {}
        self._latest: dict[str, bytes] = {}

    def poll(self) -> Batch:
        batch = Batch()
        try:
            # Pulses are read first: no pulse is then newer than the events that came with it.
            for name in sorted(os.listdir(self._folder), key=lambda name: name.endswith(EVENTS)):
                if name.endswith((EVENTS, PULSES)):
                    self._follow(name, batch)
                elif name.endswith(LATEST):
                    self._read_latest(name, batch)
        except FileNotFoundError:
            raise LogError(f"The job's folder {self._folder} does not exist.") from None
        except OSError as error:
            raise LogError(f"Cannot read {error.filename or self._folder}: {error.strerror}.") from None
        return batch

    def _follow(self, name: str, batch: Batch) -> None:
        if name not in self._streams:
            self._streams[name] = LineFollower(str(self._folder / name), decode)
        stream = self._streams[name]
        before = stream.damaged
        batch.records.extend(stream.read())
        batch.damaged += stream.damaged - before

    def _read_latest(self, name: str, batch: Batch) -> None:
        try:
            data = _small_file(self._folder / name)
        except OSError:  # replaced this instant, which NFS reports as a stale handle
            return
        if data != self._latest.get(name):
            self._latest[name] = data
            try:
                if record := decode(data):
                    batch.records.append(record)
            except DamagedLine:
                batch.damaged += 1


class _Commands:
    def __init__(self, path: Path) -> None:
        self._lines = LineFollower(str(path), decode_command)

    def poll(self) -> list[Command]:
        return list(self._lines.read())
