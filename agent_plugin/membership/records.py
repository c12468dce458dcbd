"""Reads and writes typed values in the rendezvous store. No call here waits for a key."""

from collections.abc import Callable
from typing import TypeVar

import msgspec
from torch.distributed import DistError, PrefixStore, Store
from torch.distributed.elastic.rendezvous import RendezvousConnectionError

from elasticboard.events.codec import encode

T = TypeVar("T")

STORE_ERRORS = (DistError, RendezvousConnectionError, ConnectionError)


class Records:
    """Reads and writes JSON values under a prefix of the store."""

    def __init__(self, store: Store, prefix: str) -> None:
        self.store = PrefixStore(prefix, store)

    def under(self, prefix: str) -> "Records":
        return Records(self.store, prefix)

    def get(self, key: str, kind: type[T]) -> T | None:
        return msgspec.json.decode(self.store.get(key), type=kind) if self.store.check([key]) else None

    def get_all(self, keys: list[str], kind: type[T]) -> list[T] | None:
        """Returns the values of all these keys, or None if any is missing."""
        if not self.store.check(keys):
            return None
        return [msgspec.json.decode(value, type=kind) for value in self.store.multi_get(keys)]

    def put(self, key: str, value: object) -> None:
        self.store.set(key, encode(value).decode())

    def propose(self, key: str, value: T) -> T:
        """Sets the key unless it has a value, and returns the value that it then has.

        The first proposal wins.
        """
        return msgspec.json.decode(self.store.compare_set(key, "", encode(value).decode()), type=type(value))

    def update(self, key: str, default: T, change: Callable[[T], T]) -> T:
        """Changes a value atomically, and returns the new one. `change` may be called more than once."""
        raw = self.store.get(key) if self.store.check([key]) else b""
        while True:
            value = msgspec.json.decode(raw, type=type(default)) if raw else default
            if (changed := change(value)) == value:
                return value
            wanted = encode(changed)
            raw = self.store.compare_set(key, raw.decode(), wanted.decode())
            if raw == wanted:
                return changed

    def add(self, key: str, amount: int) -> int:
        return self.store.add(key, amount)
