"""Reads one node's earlier health readings, which a large job no longer holds in memory."""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterable
from itertools import groupby

from msgspec.structs import replace

from elasticboard import events as ev
from elasticboard.log import FolderReader
from elasticboard.state import Job

SAMPLES = 300  # of a node's whole life; a chart has no room for more
RECENT = 3_600.0  # seconds of which every reading is taken
FRESH = 10.0  # seconds for which a node's file is not read again
CACHED_NODES = 32
MAX_KEPT = 10_000  # readings of all nodes in memory, of about 2 kB with 8 GPUs


def _has_health(record: ev.Record) -> bool:
    return type(record) is ev.Pulse and record.health is not None


def _readings(records: Iterable[ev.Record]) -> list[ev.Pulse]:
    """Returns the kept pulses that tell of health, without their ranks."""
    return [
        replace(item, ranks=()) for item in records if type(item) is ev.Pulse and item.kept and item.health
    ]


class FolderHealth:
    """Reads a sample of one node's readings from its files. It is safe to share between threads."""

    def __init__(self, reader: FolderReader) -> None:
        self._reader = reader
        self._lock = threading.Lock()
        # By node: when they were read, up to which time of the job, and the pulses.
        self._cache: OrderedDict[str, tuple[float, float, list[ev.Pulse]]] = OrderedDict()

    def pulses(self, job: Job, node: str) -> list[ev.Pulse]:
        """Returns the node's pulses with health, up to about the last time that `job` heard of it."""
        writers = {name: state.heard for name, state in job.writers.items() if state.node == node}
        if not writers:
            return []
        end = max(writers.values())
        with self._lock:
            read_at, read_to, pulses = self._cache.pop(node, (float("-inf"), float("-inf"), []))
            if end != read_to and (time.monotonic() - read_at > FRESH or not 0 < end - read_to < FRESH):
                records = self._reader.sampled_pulses(writers, end, _has_health, SAMPLES, RECENT)
                read_at, read_to, pulses = time.monotonic(), end, sorted(_readings(records), key=ev.order)
            self._cache[node] = read_at, read_to, pulses
            if len(self._cache) > CACHED_NODES:
                self._cache.popitem(last=False)
            return pulses


class KeptHealth:
    """Keeps a bounded share of every node's readings, for a log in which a time cannot be looked up."""

    def __init__(self) -> None:
        self._pulses: dict[str, list[ev.Pulse]] = {}
        self._gap = 1.0  # seconds between a node's readings, at least; it doubles when there are too many

    def add(self, records: Iterable[ev.Record]) -> None:
        """Takes in what a reader has found. It is for one thread at a time."""
        if not (fresh := sorted(_readings(records), key=lambda pulse: (pulse.node, pulse.time))):
            return
        pulses = dict(self._pulses)  # other threads may be reading the old one
        for node, own in groupby(fresh, lambda pulse: pulse.node):
            pulses[node] = self._spaced([*pulses.get(node, ()), *own])
        while sum(map(len, pulses.values())) > max(MAX_KEPT, 2 * len(pulses)):
            self._gap *= 2
            pulses = {node: self._spaced(own) for node, own in pulses.items()}
        self._pulses = pulses

    def _spaced(self, pulses: list[ev.Pulse]) -> list[ev.Pulse]:
        """Returns the last pulse of each stretch of `_gap` seconds."""
        return list({pulse.time // self._gap: pulse for pulse in pulses}.values())

    def pulses(self, job: Job, node: str) -> list[ev.Pulse]:
        """Returns the node's pulses with health, up to the last time that `job` heard of anybody."""
        return [pulse for pulse in self._pulses.get(node, ()) if pulse.time <= job.heard]
