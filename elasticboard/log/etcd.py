"""Stores the log in etcd, for clusters with no shared file system. See docs/log-format.md."""

import re
import secrets
from functools import cached_property
from urllib.parse import parse_qsl, quote, unquote, urlencode

from elasticboard.etcd import Client, EtcdError, parse_address, under
from elasticboard.etcd.address import OPTIONS
from elasticboard.etcd.compat import require_etcd3
from elasticboard.events import Command
from elasticboard.events.codec import encode
from elasticboard.log.etcd_streams import EtcdCommands, EtcdReader, EtcdWriter, as_log_error
from elasticboard.log.names import check_job_id
from elasticboard.log.protocol import (
    CLAIM_LIFETIME,
    JobEntry,
    LogError,
    read_header,
)

RETRY_FOR = 2.0  # seconds; whoever uses a log tries again by itself
DEFAULT_QUOTA = 2 * 1024**3  # etcd's own


class EtcdLog:
    """The jobs under one prefix of an etcd cluster, named by a URL:

    `etcd://[USER:PASSWORD@]HOST[:PORT][,HOST[:PORT]…][/PREFIX][?OPTION=VALUE&…]`
    """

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
        with as_log_error():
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
        return Client(self._address, RETRY_FOR)

    def key(self, *parts: str) -> bytes:
        return "/".join((self._prefix, *parts)).encode(errors="replace")

    def jobs(self) -> list[JobEntry]:
        with as_log_error():
            found, _ = self.client.scan(start := self.key("jobs", ""))
        named = {
            item.key.removeprefix(start).decode(errors="replace"): read_header(item.value) for item in found
        }
        entries = [
            JobEntry(job, header.created if header else 0.0)
            for job, header in named.items()
            if "/" not in job
        ]
        return sorted(entries, key=lambda job: (job.created, job.id), reverse=True)

    def reader(self, job: str) -> EtcdReader:
        return EtcdReader(self, check_job_id(job))

    def writer(self, job: str, writer: str) -> EtcdWriter:
        return EtcdWriter(self, check_job_id(job), writer)

    def commands(self, job: str) -> EtcdCommands:
        return EtcdCommands(self, self.key("commands", check_job_id(job), ""))

    def send(self, job: str, command: Command) -> None:
        key = self.key("commands", check_job_id(job), secrets.token_hex(8))
        try:
            client = self.client
            client.txn([client.put(key, encode(command))], when=[client.absent(key)])
        except EtcdError as error:
            raise LogError(f"Cannot send a command: {error}") from None

    def claim(self, launch: str, proposal: str) -> str:
        with as_log_error():
            client, key = self.client, self.key("claims", launch)
            known = client.range(key).kvs
            if known and client.refresh(known[0].lease):
                return str(known[0].value.decode())
            put = client.put(key, proposal.encode(), client.grant(int(CLAIM_LIFETIME)))
            reply = client.txn([put], when=[client.absent(key)], otherwise=[client.get(key)])
        return proposal if reply.succeeded else str(reply.responses[0].response_range.kvs[0].value.decode())

    def release(self, launch: str) -> None:
        with as_log_error():
            self.client.txn([self.client.delete(self.key("claims", launch))])

    def read_clock(self, job: str) -> bytes | None:
        with as_log_error():
            return next((item.value for item in self.client.range(self.key("clocks", job)).kvs), None)

    def write_clock(self, job: str, tick: bytes, first: bool) -> None:
        with as_log_error():
            client, key = self.client, self.key("clocks", job)
            client.txn([client.put(key, tick)], when=[client.absent(key)] if first else [])

    def remove(self, job: str) -> None:
        with as_log_error():
            client = self.client
            ranges = [under(self.key(kind, check_job_id(job), "")) for kind in ("data", "commands")]
            keys = [client.delete(self.key(kind, job)) for kind in ("jobs", "clocks")]
            client.txn([*keys, *(client.delete(**span) for span in ranges)])
