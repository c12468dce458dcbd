"""Records and commands as lines of JSON."""

import functools
import json
import operator

import msgspec

from elasticboard.events.base import LATEST_TIME, Event, Record
from elasticboard.events.commands import Command
from elasticboard.events.measurements import Measurements
from elasticboard.events.pulses import Pulse
from elasticboard.events.sharing import Snapshots, share

_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class DamagedLine(ValueError):
    """The line is not what any version would have written."""


class _Kind(msgspec.Struct):
    kind: str


@functools.cache
def _types() -> dict[str, type[Record]]:
    classes: list[type[Record]] = [*Event.__subclasses__(), Pulse, Snapshots, Measurements]
    return {str(cls.__struct_config__.tag): cls for cls in classes}


@functools.cache
def _decoder() -> msgspec.json.Decoder[Record]:
    return msgspec.json.Decoder(functools.reduce(operator.or_, _types().values()))


def encode(item: object) -> bytes:
    try:
        return msgspec.json.encode(item)
    except UnicodeEncodeError:  # a path that is not valid UTF-8
        return json.dumps(msgspec.to_builtins(item), ensure_ascii=False).encode(errors="replace")


def encode_lines(records: list[Record]) -> bytes:
    return b"".join(encode(item) + b"\n" for item in share(records))


def decode(line: bytes) -> list[Record]:
    """Returns the records on one or more lines. A single line of a kind that is too new gives none."""
    try:
        records = _decoder().decode_lines(line)
    except _UNREADABLE as error:
        try:
            if msgspec.json.decode(line, type=_Kind).kind not in _types():
                return []
        except _UNREADABLE:
            pass
        raise DamagedLine(str(error)) from None
    if Snapshots in map(type, records):
        try:
            records = [
                one for item in records for one in (item.each() if type(item) is Snapshots else [item])
            ]
        except LookupError:
            raise DamagedLine("a snapshot refers to nothing") from None
    if not all(0 <= record.time < LATEST_TIME for record in records):
        raise DamagedLine("impossible time")
    return records


def decode_command(line: bytes) -> list[Command]:
    try:
        return [msgspec.json.decode(line, type=Command)]
    except _UNREADABLE as error:
        raise DamagedLine(str(error)) from None
