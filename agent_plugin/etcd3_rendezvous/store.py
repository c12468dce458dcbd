"""Implements torch's `Store` on etcd.

A request whose answer is lost is sent again, so `add` cannot be an increment. Each client keeps its own
total under the key, and the key's value is the sum.
"""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from torch.distributed import DistStoreError, Store
from torch.distributed.elastic.rendezvous import RendezvousConnectionError

from agent_plugin.etcd3_rendezvous.keyspace import EXPIRED, Keyspace, as_rendezvous_error

OPERATIONS = 64  # in one transaction; etcd allows 128
WATCH_FOR = 5.0  # seconds, after which a wait looks again, as a watch can die silently


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


def _value(found: Sequence[Any]) -> bytes | None:
    if len(found) > 1:
        return b"%d" % sum(int(item.value) for item in found)
    return bytes(found[0].value) if found else None


class Etcd3Store(Store):
    """A key-value store with TCPStore's behaviour, under one job's keys."""

    timeout: timedelta  # torch's own property

    def __init__(self, keyspace: Keyspace, timeout: timedelta) -> None:
        super().__init__()
        self._space = keyspace
        self._client = keyspace.client
        self._start = keyspace.keys + b"store/"
        self._totals: Counter[bytes] = Counter()
        self._adding = threading.Lock()
        self.set_timeout(timeout)

    def leave(self) -> None:
        self._space.leave()

    def clone(self) -> "Etcd3Store":
        return self

    def _key(self, key: str | bytes) -> bytes:
        return self._start + _bytes(key)

    def _whole(self, key: str) -> Any:
        """Returns an operation that reads the key and the clients' totals."""
        return self._client.get(self._key(key), range_end=self._key(key) + b"\1")

    def _replace(self, key: str, value: str | bytes) -> list[Any]:
        client, name = self._client, self._key(key)
        return [client.put(name, _bytes(value), self._space.lease), client.delete(name + b"\0", name + b"\1")]

    def _txn(self, then: list[Any], when: Sequence[Any] = ()) -> Any:
        if self._space.expired:
            raise RendezvousConnectionError(EXPIRED)
        with as_rendezvous_error():
            return self._client.txn(then, when)

    def _read(self, keys: Sequence[str]) -> tuple[list[bytes | None], int]:
        """Returns the values, and a revision from before any of them was read."""
        replies = [
            self._txn([self._whole(key) for key in keys[start : start + OPERATIONS]])
            for start in range(0, len(keys), OPERATIONS)
        ]
        values = [_value(part.response_range.kvs) for reply in replies for part in reply.responses]
        return values, replies[0].header.revision if replies else 0

    def _await(self, keys: Sequence[str], timeout: timedelta) -> list[bytes]:
        """Waits until all these keys exist, and returns their values."""
        deadline = time.monotonic() + timeout.total_seconds()
        while True:
            values, revision = self._read(keys)
            missing = [key for key, value in zip(keys, values, strict=True) if value is None]
            if not missing:
                return [value for value in values if value is not None]
            if (left := deadline - time.monotonic()) <= 0:
                raise DistStoreError(f"wait timeout after {timeout.total_seconds():g} s, keys: {missing[:8]}")
            wanted = {self._key(key) for key in missing}
            with as_rendezvous_error():
                watch = self._client.watch(min(wanted), max(wanted) + b"\1", revision)
            with contextlib.closing(watch):
                for events in watch.changes(min(left, WATCH_FOR)):
                    wanted -= {event.kv.key.partition(b"\0")[0] for event in events}
                    if not wanted:
                        break
                else:
                    time.sleep(min(left, 0.1))

    def set(self, key: str, value: str | bytes) -> None:
        self.multi_set([key], [value])

    def multi_set(self, keys: Sequence[str], values: Sequence[str | bytes]) -> None:
        pairs = list(dict(zip(keys, values, strict=True)).items())
        for start in range(0, len(pairs), OPERATIONS // 2):
            self._txn(
                [part for pair in pairs[start : start + OPERATIONS // 2] for part in self._replace(*pair)]
            )

    def get(self, key: str) -> bytes:
        return self._await([key], self.timeout)[0]

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        return self._await(keys, self.timeout)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        self._await(keys, self.timeout if timeout is None else timeout)

    def check(self, keys: Sequence[str]) -> bool:
        return all(
            None not in self._read(keys[start : start + OPERATIONS])[0]
            for start in range(0, len(keys), OPERATIONS)
        )

    def add(self, key: str, value: int) -> int:
        """Adds to a counter and returns its new value. `add(key, 0)` only reads."""
        if not value:
            return int(self._read([key])[0][0] or 0)
        client, own = self._client, self._key(key) + b"\0" + self._space.id
        with self._adding:
            while True:
                total = self._totals[own] + value
                put = client.put(own, b"%d" % total, self._space.lease)
                # A `set` or a `delete_key` has removed the totals if this client's is gone.
                exists = client.rpc.Compare(key=own, result=client.rpc.Compare.GREATER, version=0)
                reply = self._txn([put, self._whole(key)], [exists] if own in self._totals else [])
                if reply.succeeded:
                    self._totals[own] = total
                    return int(_value(reply.responses[1].response_range.kvs) or 0)
                del self._totals[own]

    def compare_set(self, key: str, expected_value: str | bytes, desired_value: str | bytes) -> bytes:
        """Sets the key if it has the expected value.

        As TCPStore does, it returns the value afterwards, or `expected_value` for a key that stays missing.
        """
        client, name, expected = self._client, self._key(key), _bytes(expected_value)
        while True:
            (current,), revision = self._read([key])
            if (current or b"") != expected:
                return expected if current is None else current
            compare = client.rpc.Compare
            untouched = compare(
                key=name,
                range_end=name + b"\1",
                target=compare.MOD,
                result=compare.LESS,
                mod_revision=revision + 1,
            )
            if self._txn(self._replace(key, desired_value), [untouched]).succeeded:
                return _bytes(desired_value)

    def delete_key(self, key: str) -> bool:
        reply = self._txn([self._client.delete(self._key(key), self._key(key) + b"\1")])
        return bool(reply.responses[0].response_delete_range.deleted)

    def num_keys(self) -> int:
        with as_rendezvous_error():
            return len({item.key.partition(b"\0")[0] for item in self._client.scan(self._start)[0]})

    deleteKey, getNumKeys = delete_key, num_keys  # as torch's C++ side looks them up
