"""Reads one dump file into typed records, whichever version of torch wrote it."""

import contextlib
import functools
import json
import re
from dataclasses import dataclass
from typing import Annotated

import msgspec

from elasticboard.events.text import format_bytes
from elasticboard.importers.dumps import pickles
from elasticboard.importers.files import BROKEN_STREAM, File, encoding_of, unpacked
from elasticboard.importers.limits import (
    MAX_CONTAINERS,
    MAX_DUMP,
    MAX_ENTRIES,
    MAX_FIELDS,
    MAX_WORLD,
    Unreadable,
)

Name = Annotated[str, msgspec.Meta(max_length=500)]
Count = Annotated[int, msgspec.Meta(ge=-1, le=(1 << 63) - 1)]
_Ranks = list[Annotated[int, msgspec.Meta(ge=0, lt=MAX_WORLD)]]
MAX_MEMBERS = 8 * MAX_WORLD  # of all of a rank's groups together


class Entry(msgspec.Struct):
    """One recorded entry. Its lists are read only in part, since a pickle may repeat a huge one."""

    profiling_name: Name
    process_group: tuple[Name, Name] | None = None
    pg_id: Count = 0
    record_id: Count = -1
    thread_name: Name = ""
    collective_seq_id: Count | None = None
    seq_id: Count = 0  # before torch 2.4
    p2p_seq_id: Count = 0
    is_p2p: bool = False
    state: Name = ""
    retired: bool = False
    time_created_ns: Annotated[float, msgspec.Meta(ge=0, le=1e20)] = 0  # jq rounds it to a float
    timeout_ms: Count = 0
    input_sizes: object = None
    input_dtypes: object = None
    frames: object = None

    @property
    def group(self) -> str:
        return self.process_group[0] if self.process_group else str(self.pg_id)

    @property
    def position(self) -> int:
        return max(0, self.seq_id if self.collective_seq_id is None else self.collective_seq_id)


class Status(msgspec.Struct):
    """The numbers of a group's latest operations. Sends and receives put their own here."""

    last_enqueued_collective: Count = -1
    last_started_collective: Count = -1
    last_completed_collective: Count = -1


class _Group(msgspec.Struct):
    ranks: object = "[]"


class _Content(msgspec.Struct):
    entries: list[Entry] = []
    pg_config: dict[Name, _Group] = {}
    pg_status: dict[int, Status] = {}


@dataclass(frozen=True)
class Trace:
    entries: list[Entry]  # oldest first
    groups: dict[str, tuple[int, ...]]
    status: dict[int, Status]  # by the process's own number for the group
    whole: bool  # otherwise the newest entries are missing


def _json(data: bytes) -> tuple[object, bool]:
    text = data.decode(encoding_of(data), errors="replace").strip("\0")
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(text), True
    entries, decoder, between = [], json.JSONDecoder(), re.compile(r"[\s,]*")
    if not (start := re.search(r'"entries"\s*:\s*\[', text)):
        raise Unreadable("is damaged JSON, or was cut short before its first entry.")
    end = start.end()
    with contextlib.suppress(ValueError):
        while gap := between.match(text, end):
            entry, end = decoder.raw_decode(text, gap.end())
            entries.append(entry)
    return {"entries": entries}, False


def _bytes(file: File) -> bytes:
    data = bytearray()
    with contextlib.suppress(*BROKEN_STREAM), unpacked(file.path) as (content, _):  # then it is cut short
        while file.size <= MAX_DUMP >= len(data) and (block := content.read1(1 << 20)):
            data += block
    if max(file.size, len(data)) > MAX_DUMP:
        raise Unreadable(f"is larger than {format_bytes(MAX_DUMP)}, the limit for a dump.")
    return bytes(data)


@functools.lru_cache(maxsize=64)
def _listed(ranks: str) -> tuple[int, ...]:
    """Returns a group's members. Cached, since every rank's dump repeats the large groups."""
    return tuple(msgspec.json.decode(ranks or "[]", type=_Ranks))


def _groups(config: dict[str, _Group]) -> dict[str, tuple[int, ...]]:
    groups, room = {}, MAX_MEMBERS
    for name, group in config.items():
        told = group.ranks
        groups[name] = _listed(told) if isinstance(told, str) else tuple(msgspec.convert(told, _Ranks))
        if (room := room - max(len(groups[name]), len(told) // 8 if isinstance(told, str) else 0)) < 0:
            raise Unreadable(f"lists more than {MAX_MEMBERS:,} members of groups.")
    return groups


def _check_shape(value: dict[object, object]) -> None:
    """Refuses too many or too large records. A pickle can repeat one, and each copy would be read."""
    for key in ("entries", "pg_config", "pg_status"):
        records = value.get(key)
        listed = (
            records.values() if isinstance(records, dict) else records if isinstance(records, list) else ()
        )
        if len(listed) > MAX_ENTRIES:
            raise Unreadable(f"has more than {MAX_ENTRIES:,} records in `{key}`.")
        if any(isinstance(record, dict) and len(record) > MAX_FIELDS for record in listed):
            raise Unreadable(f"has a record of more than {MAX_FIELDS} fields in `{key}`.")


def parse(data: bytes, pickled: bool) -> Trace:
    # Counting the bytes that may open one errs on the high side, and takes no memory.
    if sum(map(data.count, b"]}X\x8c" if pickled else b"[{")) > MAX_CONTAINERS:
        raise Unreadable(f"has more than {MAX_CONTAINERS:,} lists and dictionaries.")
    try:
        value, whole = pickles.load(data) if pickled else _json(data)
        if isinstance(value, list):  # torch 2.2 wrote the entries alone
            value = {"entries": value}
        if not isinstance(value, dict) or not value.keys() & {"entries", "pg_config", "pg_status"}:
            raise Unreadable(
                "is no Flight Recorder dump." if whole else "was cut short before its first entry."
            )
        _check_shape(value)
        content = msgspec.convert(value, _Content, strict=False, str_keys=True)
        return Trace(content.entries, _groups(content.pg_config), content.pg_status, whole)
    except RecursionError:
        raise Unreadable("is nested too deeply for a dump.") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Unreadable(f"is no Flight Recorder dump: {str(error)[:200]}.") from None


def load(file: File) -> Trace:
    return parse(_bytes(file), file.kind == "pickle")
