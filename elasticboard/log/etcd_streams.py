"""Writes and follows one job's keys in etcd."""

import contextlib
import re
import secrets
import time
import zlib
from collections.abc import Iterator
from typing import Any, Protocol

import msgspec

from elasticboard.etcd import Client, EtcdError, under
from elasticboard.events import Command, Pulse, Record
from elasticboard.events.codec import DamagedLine, decode, decode_command, encode, encode_lines
from elasticboard.log.lines import MAX_LINE
from elasticboard.log.protocol import (
    Batch,
    LogError,
    new_header,
    read_header,
)

VALUE_LIMIT = 512 * 1024  # bytes in one request; etcd refuses more than 1.5 MiB
BATCH_LIMIT = 4 * 1024 * 1024  # bytes of lines under one key, before compression
QUOTA_SHARE = 0.8  # a full etcd refuses every write, also those of a rendezvous
SIZE_EVERY = 10.0  # seconds
WATCH_TIMEOUT = 2.0  # seconds for a watch to deliver what is known to be written
WATCH_IDLE = 10.0  # seconds without a poll, after which reading the latest beats reading every pulse
_PART = re.compile(rb"(events/.+)\.(\d+)\.(\d+)")


@contextlib.contextmanager
def as_log_error() -> Iterator[None]:
    """Turns etcd's errors into LogError."""
    try:
        yield
    except EtcdError as error:
        raise LogError(str(error)) from None


class KeyedLog(Protocol):
    """What the streams need of their log."""

    source: str
    quota: int

    @property
    def client(self) -> Client: ...

    def key(self, *parts: str) -> bytes: ...


class EtcdWriter:
    """One process's stream, as compressed batches of records.

    Each key of events is created once and never changed, so a revision tells a reader what is new.
    """

    def __init__(self, log: KeyedLog, job: str, name: str) -> None:
        self._log = log
        self._job = job
        self._name = name
        self._token = secrets.token_hex(3)
        self._count = 0
        self._sent: list[Record] = []  # of a call that has raised, and will be repeated
        self._unsure: list[Record] = []  # may have arrived, so they are sent again under the same key
        self._checked = float("-inf")

    def _key(self, *parts: str) -> bytes:
        return self._log.key("data", self._job, *parts)

    def _prepare(self) -> Client:
        """Returns the client, after writing the job's header and checking the quota.

        That is repeated now and then, so that a job that was deleted comes back.
        """
        log, client = self._log, self._log.client
        if time.monotonic() - self._checked > SIZE_EVERY:
            header = log.key("jobs", self._job)
            client.txn([client.put(header, encode(new_header()))], when=[client.absent(header)])
            size = 0
            with contextlib.suppress(EtcdError):  # some versions tell only root
                size = client.size()
            if size > QUOTA_SHARE * log.quota:
                raise LogError(
                    f"etcd holds {size / 2**20:,.0f} MiB of a quota of {log.quota / 2**20:,.0f}, and the "
                    "rest is left to others. Prune old jobs and compact it, or give its quota in the URL."
                )
            self._checked = time.monotonic()
        return client

    def append(self, records: list[Record]) -> None:
        with as_log_error():
            self._prepare()
            known = [*self._sent, *self._unsure]
            if records[: len(known)] != known:
                self._sent, self._unsure, self._count = [], [], self._count + 1
            while len(self._sent) < len(records):
                self._unsure = self._unsure or _next_batch(records[len(self._sent) :])
                self._store(zlib.compress(encode_lines(self._unsure)))
                self._sent, self._unsure, self._count = self._sent + self._unsure, [], self._count + 1
            self._sent = []

    def _store(self, data: bytes) -> None:
        client, starts = self._log.client, range(0, len(data), VALUE_LIMIT)
        for index, start in enumerate(starts):
            key = self._key("events", self._name, f"{self._token}-{self._count:08}.{index}.{len(starts)}")
            puts = [client.put(key, data[start : start + VALUE_LIMIT]), client.put(self._key("head"), b"")]
            client.txn(puts, when=[client.absent(key)])

    def publish(self, pulse: Pulse) -> None:
        data = zlib.compress(encode(pulse))
        if len(data) > VALUE_LIMIT:
            ranks = tuple(msgspec.structs.replace(rank, output="") for rank in pulse.ranks)
            data = zlib.compress(encode(msgspec.structs.replace(pulse, ranks=ranks)))
        with as_log_error():
            client = self._prepare()
            client.txn(
                [client.put(self._key("latest", self._name), data), client.put(self._key("head"), b"")]
            )

    def discard(self) -> None:
        with as_log_error():
            log, client = self._log, self._log.client
            own = [client.delete(**under(self._key("events", self._name, "")))]
            client.txn([*own, client.delete(self._key("latest", self._name))])
            rest = [log.key("jobs", self._job), log.key("clocks", self._job), self._key("head")]
            empty = [client.absent(**under(self._key(kind, ""))) for kind in ("events", "latest")]
            client.txn([client.delete(key) for key in rest], when=empty)


def _next_batch(records: list[Record]) -> list[Record]:
    size = 0
    for count, record in enumerate(records):
        size += len(encode(record))
        if size > BATCH_LIMIT and count:
            return records[:count]
    return records


class EtcdReader:
    """Follows a job's keys.

    Every write touches the job's `head`. A poll asks for its revision, and reads the watch up to there.

    A watch that is broken, compacted or silently dead falls short of it, and the keys are read instead.
    """

    def __init__(self, log: KeyedLog, job: str) -> None:
        self._log = log
        self._job = job
        self._start = log.key("data", job, "")
        self._revision = 0
        self._polled = float("-inf")
        self._watch: Any = None
        self._parts: dict[bytes, dict[int, bytes]] = {}

    def poll(self) -> Batch:
        with as_log_error():
            changed, revision = self._changes()
        self._revision, self._polled = revision, time.monotonic()
        batch = Batch()
        for item in sorted({item.key: item for item in changed}.values(), key=lambda item: item.mod_revision):
            self._unpack(item.key.removeprefix(self._start), item.value, batch)
        return batch

    def _changes(self) -> tuple[list[Any], int]:
        """Returns the keys that have changed since the last poll, and the revision that they reach."""
        log, client = self._log, self._log.client
        watch, self._watch = self._watch, None  # it is of use again only if this poll succeeds
        reads = [client.get(log.key("jobs", self._job)), client.get(self._start + b"head")]
        headers, heads = (reply.response_range.kvs for reply in client.txn(reads).responses)
        if not headers and not heads:
            raise LogError(f"There is no job {self._job} in {log.source}.")
        if headers and (header := read_header(headers[0].value)):
            header.check(self._job)
        if not heads or heads[0].mod_revision <= self._revision:
            self._watch = watch
            return [], self._revision
        if time.monotonic() - self._polled < WATCH_IDLE:
            watch, changed = watch or client.watch(**under(self._start), after=self._revision), []
            with contextlib.closing(watch.changes(WATCH_TIMEOUT)) as replies:
                for events in replies:
                    changed += [event.kv for event in events if event.type == event.PUT]
                    if events[-1].kv.mod_revision >= heads[0].mod_revision:
                        self._watch = watch
                        return changed, events[-1].kv.mod_revision
        if watch:
            watch.close()
        return client.scan(self._start, self._revision)

    def _unpack(self, name: bytes, data: bytes, batch: Batch) -> None:
        """Adds a key's records to the batch, once all parts of a split value have come."""
        if part := _PART.fullmatch(name):
            parts = self._parts.setdefault(part[1], {})
            parts[int(part[2])] = data
            if len(parts) < int(part[3]):
                return
            data = b"".join(piece for _, piece in sorted(self._parts.pop(part[1]).items()))
        elif not name.startswith(b"latest/"):
            return
        try:
            lines = zlib.decompressobj().decompress(data, BATCH_LIMIT + MAX_LINE).splitlines()
        except zlib.error:
            lines, batch.damaged = [], batch.damaged + 1
        for line in lines:
            try:
                batch.records += decode(line)
            except DamagedLine:
                batch.damaged += 1


class EtcdCommands:
    """Follows a job's commands."""

    def __init__(self, log: KeyedLog, start: bytes) -> None:
        self._log = log
        self._start = start
        self._revision = 0

    def poll(self) -> list[Command]:
        with as_log_error():
            found, self._revision = self._log.client.scan(self._start, self._revision)
        commands = []
        for item in sorted(found, key=lambda item: item.mod_revision):
            with contextlib.suppress(DamagedLine):
                commands += decode_command(item.value)
        return commands
