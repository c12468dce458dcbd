"""Keeps the rendezvous state in one key of etcd, and changes it by compare-and-swap."""

import contextlib
import random
import time
import zlib
from datetime import timedelta
from typing import Any

from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousParameters, RendezvousStateError
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import RendezvousBackend, create_handler

from agent_plugin.compat.torch_compat import expire_by_own_clock, summarize_state
from agent_plugin.etcd3_rendezvous.keyspace import Keyspace, as_rendezvous_error
from agent_plugin.etcd3_rendezvous.store import Etcd3Store
from elasticboard.etcd import Client, EtcdError, parse_address

DEFAULTS = {"connect_timeout": 3, "read_timeout": 60, "ttl": 600}  # seconds
DEFAULT_PREFIX = "elasticboard-rendezvous"
STORE_TIMEOUT = timedelta(seconds=300)  # as torch's own stores
TURN = 0.01  # seconds that one node needs to read and write the state


class Etcd3Backend(RendezvousBackend):
    """Keeps torch's rendezvous state in one compressed key of etcd."""

    def __init__(self, keyspace: Keyspace, nodes: int, linger: float) -> None:
        """Sets the backend up. `linger` is how many seconds a joining node waits for the round to form.

        Without that wait, torch would sleep a second between reads.
        """
        self._nodes = nodes
        self._linger = linger
        self._formed = keyspace.keys + b"formed"
        self._space = keyspace
        self._key = keyspace.keys + b"state"
        self._known: tuple[bytes, int] | None = None
        self._collisions = 0

    @property
    def name(self) -> str:
        return "etcd3"

    def _cache(self, found: Any) -> tuple[bytes, int] | None:
        try:
            self._known = (zlib.decompress(found[0].value), found[0].mod_revision) if found else None
        except zlib.error:
            raise RendezvousStateError("The rendezvous state in etcd is damaged.") from None
        return self._known

    def get_state(self) -> tuple[bytes, int] | None:
        """Returns the state and its revision. One that has not changed is not sent again."""
        client, known = self._space.client, self._known
        same = client.unchanged(self._key, known[1] if known else 0)
        with as_rendezvous_error():
            reply = client.txn([], when=[same], otherwise=[client.get(self._key)])
        return known if reply.succeeded else self._cache(reply.responses[0].response_range.kvs)

    def set_state(self, state: bytes, token: Any = None) -> tuple[bytes, int, bool] | None:
        """Writes the state if it is still at revision `token`.

        Returns the state that etcd then has, its revision, and whether the write won.
        """
        client = self._space.client
        revision, began = token if isinstance(token, int) else 0, time.monotonic()
        after, before = summarize_state(state), summarize_state(self._known[0]) if self._known else None
        joined = after.present > (before.present if before else 0)
        puts = [client.put(self._key, zlib.compress(state, 1), self._space.lease)]
        if after.complete and not (before and before.complete):
            puts.append(client.put(self._formed, b"", self._space.lease))
        with as_rendezvous_error():
            reply = client.txn(puts, when=[client.unchanged(self._key, revision)])
        if reply.succeeded:
            self._known, self._collisions = (state, reply.header.revision), 0
            if joined and not after.complete and (seconds := min(self._linger, after.last_call)) > 0:
                with as_rendezvous_error():
                    watch = client.watch(self._formed, b"", reply.header.revision)
                with contextlib.closing(watch):
                    next(watch.changes(seconds), None)
                self.get_state()
            return (*self._known, True) if self._known else None
        # torch tries again at once. Of n nodes that do, n - 1 lose again, so they are spread out.
        self._collisions += 1
        spread = (time.monotonic() - began) * 2 ** min(self._collisions, 10)
        rivals = self._nodes - before.present if joined and before else self._nodes
        time.sleep(random.uniform(0, min(spread, rivals * TURN)))
        return (*current, False) if (current := self.get_state()) else None


def _seconds(params: RendezvousParameters, key: str) -> int:
    if (value := params.get_as_int(key, DEFAULTS[key]) or 0) <= 0:
        raise ValueError(f"--rdzv-conf {key} must be positive, not {value}.")
    return value


def create_etcd3_handler(params: RendezvousParameters) -> RendezvousHandler:
    """Connects to etcd and returns torch's dynamic handler on it."""
    connect, read, ttl = (_seconds(params, key) for key in DEFAULTS)
    try:
        client = Client(parse_address(params.endpoint or "localhost", params.config), connect)
    except EtcdError as error:
        raise ValueError(str(error)) from None
    prefix, rejoin = str(params.get("key_prefix", DEFAULT_PREFIX)), bool(params.get_as_bool("rejoin"))
    with as_rendezvous_error():
        keyspace = Keyspace(client, prefix, params.run_id, ttl, rejoin)
    client.retry_for = read
    store = Etcd3Store(keyspace, STORE_TIMEOUT)
    if params.get_as_bool("stepped"):  # `elasticboard run` does its own waiting and expiring
        return create_handler(store, Etcd3Backend(keyspace, params.max_nodes, linger=0), params)
    linger = min(5, params.get_as_int("keep_alive_interval") or 5)
    handler = create_handler(store, Etcd3Backend(keyspace, params.max_nodes, linger), params)
    expire_by_own_clock(handler, members_send=True)
    return handler
