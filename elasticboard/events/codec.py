"""Records and commands as lines of JSON."""

import functools
import json
import operator

import msgspec

from elasticboard.events.base import Event, Record
from elasticboard.events.commands import Command
from elasticboard.events.pulses import Pulse

_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_LATEST_TIME = 1e11  # seconds since the epoch; later ones overflow date libraries and can only be damage


class DamagedLine(ValueError):
    """The line is not what any version would have written."""


class _Kind(msgspec.Struct):
    kind: str


@functools.cache
def _types() -> dict[str, type[Record]]:
    classes: list[type[Record]] = [*Event.__subclasses__(), Pulse]
    return {str(cls.__struct_config__.tag): cls for cls in classes}


@functools.cache
def _decoder() -> msgspec.json.Decoder[Record]:
    return msgspec.json.Decoder(functools.reduce(operator.or_, _types().values()))


def encode(item: object) -> bytes:
    try:
        return msgspec.json.encode(item)
    except UnicodeEncodeError:  # a path that is not valid UTF-8
        return json.dumps(msgspec.to_builtins(item), ensure_ascii=False).encode(errors="replace")


def decode(line: bytes) -> Record | None:
    """The record on this line, or None for a kind that only a later version knows."""
    try:
        record = _decoder().decode(line)
    except _UNREADABLE as error:
        try:
            if msgspec.json.decode(line, type=_Kind).kind not in _types():
                return None
        except _UNREADABLE:
            pass
        raise DamagedLine(str(error)) from None
    if not 0 <= record.time < _LATEST_TIME:
        raise DamagedLine(f"impossible time {record.time}")
    return record


def decode_command(line: bytes) -> Command:
    try:
        return msgspec.json.decode(line, type=Command)
    except _UNREADABLE as error:
        raise DamagedLine(str(error)) from None
