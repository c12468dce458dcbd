"""The log in etcd, for clusters with no shared file system. See docs/log-format.md."""

import contextlib
import re
import secrets
import time
import zlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode

import msgspec

from elasticboard.etcd import Client, EtcdError, parse_address, under
from elasticboard.etcd.address import OPTIONS
from elasticboard.etcd.compat import require_etcd3
from elasticboard.events import Command, Pulse, Record
from elasticboard.events.codec import DamagedLine, decode, decode_command, encode, encode_lines
from elasticboard.log.lines import MAX_LINE
from elasticboard.log.protocol import (
    CLAIM_LIFETIME,
    Batch,
    Header,
    JobEntry,
    LogError,
    check_job_id,
    new_header,
)

PATIENCE = 2.0  # seconds; whoever uses a log tries again by itself
VALUE_LIMIT = 512 * 1024  # bytes in one request; etcd refuses more than 1.5 MiB
BATCH_LIMIT = 4 * 1024 * 1024  # bytes of lines under one key, before compression
DEFAULT_QUOTA = 2 * 1024**3  # etcd's own
QUOTA_SHARE = 0.8  # a full etcd refuses every write, also those of a rendezvous
SIZE_EVERY = 10.0  # seconds
WATCH_PATIENCE = 2.0  # seconds for a watch to deliver what is known to be written
WATCH_IDLE = 10.0  # seconds without a poll, after which reading the latest beats reading every pulse
_PART = re.compile(rb"(events/.+)\.(\d+)\.(\d+)")


@contextlib.contextmanager
def _as_log_error() -> Iterator[None]:
    try:
        yield
    except EtcdError as error:
        raise LogError(str(error)) from None


class EtcdLog:
    """`etcd://[USER:PASSWORD@]HOST[:PORT][,HOST[:PORT]…][/PREFIX][?OPTION=VALUE&…]`"""

    def __init__(self, url: str) -> None:
        login, _, rest = url.removeprefix("etcd://").rpartition("@")
        if "?" in login:  # the @ belongs to an option
            login, rest = "", url.removeprefix("etcd://")
        place, _, query = rest.partition("?")
        endpoints, _, path = place.partition("/")
        options = dict(parse_qsl(query, keep_blank_values=True))
        if options.keys() - {*OPTIONS, "quota"}:
            raise LogError(f"An etcd:// URL takes only these options: {', '.join(OPTIONS)}, quota.")
        if login:
            options["user"], _, options["password"] = map(unquote, login.partition(":"))
        with _as_log_error():
            self._address = parse_address(endpoints, options)
            require_etcd3()
        if not re.fullmatch(r"[1-9]\d{0,18}", quota := options.get("quota", str(DEFAULT_QUOTA))):
            raise LogError("The quota in an etcd:// URL is a number of bytes.")
        self.quota = int(quota)
        self._prefix = f"/{unquote(path).strip('/') or 'elasticboard'}"
        public = {key: value for key, value in options.items() if key not in ("user", "password")}
        base = f"etcd://{self._address}{quote(self._prefix)}"
        self.source, self.location = (
            base + (f"?{urlencode(shown, safe='/')}" if shown else "") for shown in (public, options)
        )

    @cached_property
    def client(self) -> Client:
        return Client(self._address, PATIENCE)

    def key(self, *parts: str) -> bytes:
        return "/".join((self._prefix, *parts)).encode(errors="replace")

    def jobs(self) -> list[JobEntry]:
        with _as_log_error():
            found, _ = self.client.scan(start := self.key("jobs", ""))
        named = {item.key.removeprefix(start).decode(errors="replace"): _header(item.value) for item in found}
        entries = [
            JobEntry(job, header.created) for job, header in named.items() if header and "/" not in job
        ]
        return sorted(entries, key=lambda job: (job.created, job.id), reverse=True)

    def reader(self, job: str) -> "_Reader":
        return _Reader(self, check_job_id(job))

    def writer(self, job: str, writer: str) -> "_Writer":
        return _Writer(self, check_job_id(job), writer)

    def commands(self, job: str) -> "_Commands":
        return _Commands(self, self.key("commands", check_job_id(job), ""))

    def send(self, job: str, command: Command) -> None:
        key = self.key("commands", check_job_id(job), secrets.token_hex(8))
        try:
            client = self.client
            client.txn([client.put(key, encode(command))], when=[client.absent(key)])
        except EtcdError as error:
            raise LogError(f"Cannot send a command: {error}") from None

    def claim(self, launch: str, proposal: str) -> str:
        with _as_log_error():
            client, key = self.client, self.key("claims", launch)
            known = client.range(key).kvs
            if known and client.refresh(known[0].lease):
                return str(known[0].value.decode())
            put = client.put(key, proposal.encode(), client.grant(int(CLAIM_LIFETIME)))
            reply = client.txn([put], when=[client.absent(key)], otherwise=[client.get(key)])
        return proposal if reply.succeeded else str(reply.responses[0].response_range.kvs[0].value.decode())

    def release(self, launch: str) -> None:
        with _as_log_error():
            self.client.txn([self.client.delete(self.key("claims", launch))])

    def read_clock(self, job: str) -> bytes | None:
        with _as_log_error():
            return next((item.value for item in self.client.range(self.key("clocks", job)).kvs), None)

    def write_clock(self, job: str, tick: bytes, first: bool) -> None:
        with _as_log_error():
            client, key = self.client, self.key("clocks", job)
            client.txn([client.put(key, tick)], when=[client.absent(key)] * first)

    def remove(self, job: str) -> None:
        with _as_log_error():
            client = self.client
            ranges = [under(self.key(kind, check_job_id(job), "")) for kind in ("data", "commands")]
            keys = [client.delete(self.key(kind, job)) for kind in ("jobs", "clocks")]
            client.txn([*keys, *(client.delete(**span) for span in ranges)])


def _header(data: bytes) -> Header | None:
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return msgspec.json.decode(data, type=Header)
    return None


class _Writer:
    """Each key of events is created once and never changed, so a revision tells a reader what is new."""

    def __init__(self, log: EtcdLog, job: str, name: str) -> None:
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
        """Repeated now and then, so that a job that was deleted comes back."""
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
        with _as_log_error():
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
        with _as_log_error():
            client = self._prepare()
            client.txn(
                [client.put(self._key("latest", self._name), data), client.put(self._key("head"), b"")]
            )

    def discard(self) -> None:
        with _as_log_error():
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


class _Reader:
    """Every write touches the job's `head`. A poll asks for its revision, and reads the watch up to there.

    A watch that is broken, compacted or silently dead falls short of it, and the keys are read instead.
    """

    def __init__(self, log: EtcdLog, job: str) -> None:
        self._log = log
        self._job = job
        self._start = log.key("data", job, "")
        self._revision = 0
        self._polled = float("-inf")
        self._watch: Any = None
        self._parts: dict[bytes, dict[int, bytes]] = {}

    def poll(self) -> Batch:
        with _as_log_error():
            changed, revision = self._changes()
        self._revision, self._polled = revision, time.monotonic()
        batch = Batch()
        for item in sorted({item.key: item for item in changed}.values(), key=lambda item: item.mod_revision):
            self._unpack(item.key.removeprefix(self._start), item.value, batch)
        return batch

    def _changes(self) -> tuple[list[Any], int]:
        log, client = self._log, self._log.client
        watch, self._watch = self._watch, None  # it is of use again only if this poll succeeds
        looks = [client.get(log.key("jobs", self._job)), client.get(self._start + b"head")]
        headers, heads = (reply.response_range.kvs for reply in client.txn(looks).responses)
        if not headers and not heads:
            raise LogError(f"There is no job {self._job} in {log.source}.")
        if headers and (header := _header(headers[0].value)):
            header.check(self._job)
        if not heads or heads[0].mod_revision <= self._revision:
            self._watch = watch
            return [], self._revision
        if time.monotonic() - self._polled < WATCH_IDLE:
            watch, changed = watch or client.watch(**under(self._start), after=self._revision), []
            with contextlib.closing(watch.changes(WATCH_PATIENCE)) as replies:
                for events in replies:
                    changed += [event.kv for event in events if event.type == event.PUT]
                    if events[-1].kv.mod_revision >= heads[0].mod_revision:
                        self._watch = watch
                        return changed, events[-1].kv.mod_revision
        if watch:
            watch.close()
        return client.scan(self._start, self._revision)

    def _unpack(self, name: bytes, data: bytes, batch: Batch) -> None:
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


class _Commands:
    def __init__(self, log: EtcdLog, start: bytes) -> None:
        self._log = log
        self._start = start
        self._revision = 0

    def poll(self) -> list[Command]:
        with _as_log_error():
            found, self._revision = self._log.client.scan(self._start, self._revision)
        commands = []
        for item in sorted(found, key=lambda item: item.mod_revision):
            with contextlib.suppress(DamagedLine):
                commands += decode_command(item.value)
        return commands
