"""Loads a pickle of plain data, and refuses anything else.

Refusing imports is not enough: a few bytes can make Python's unpickler allocate gigabytes for its memo, or
hash a tuple so deep that the C stack overflows. So every opcode is checked first, against a list of those
that build plain data, and each tuple is turned into a list as soon as it is made. What is left cannot be
hashed, and so is never walked by the unpickler.
"""

import io
import pickle
import re

from elasticboard.importers.limits import MAX_CONTAINERS, MAX_NESTING, Unreadable


def _counted(padding: bytes, lengths: range) -> bytes:
    return b"|".join(b"\\x%02x%s.{%d}" % (length, padding, length) for length in lengths)


# A run of opcodes that need no check. It is bounded, since the matcher keeps a note of each repetition.
_PLAIN = re.compile(
    rb"(?:[hqK].|[\]}(eausN\x88\x89\x94]|M..|J.{4}|G.{8}|[jr]..[\0-\x1f]\0|\x80[\x02-\x05]"
    + rb"|\x8a(?:%s)" % _counted(b"", range(9))
    + rb"|X(?:%s)" % _counted(rb"\0\0\0", range(64))
    + rb"|\x8c(?:%s)){1,1000}" % _counted(b"", range(64)),
    re.S,
)
_TUPLES = b")t\x85\x86\x87"
_LENGTH_BYTES = {pickle.BINUNICODE[0]: 4, pickle.SHORT_BINUNICODE[0]: 1}
_WITH_ARGUMENT = b"hqKMJGjr\x80\x8a"
_LONGEST_OPCODE = 10  # bytes, strings apart


class _Loader(pickle.Unpickler):
    def __init__(self, data: bytes | bytearray) -> None:
        super().__init__(io.BytesIO(data))
        self.unfinished: list[list[object]] = []

    def find_class(self, module: str, name: str) -> object:
        raise pickle.UnpicklingError("it imports code")

    def persistent_load(self, value: object) -> object:
        if isinstance(value, list):
            self.unfinished.append(value)
            return None
        assert isinstance(value, tuple)
        return list(value)


def _end_of_plain(data: bytes, start: int) -> int:
    """Returns the offset of the first opcode from `start` on that needs a check."""
    while plain := _PLAIN.match(data, start):
        start = plain.end()
    return start


def _checked(data: bytes) -> tuple[bytearray, bool]:
    """Returns the checked opcodes, and whether the pickle is whole.

    A call of `persistent_load` is inserted after each tuple.
    """
    safe, start, stops = bytearray(), 0, 0
    while (end := _end_of_plain(data, start)) < len(data):
        safe += data[start:end]
        opcode, start = data[end], end + 1
        if (stops := stops + 1) > MAX_CONTAINERS // 4:  # these take far longer than the plain ones
            raise Unreadable("has more tuples and long strings than any dump.")
        if opcode == pickle.STOP[0]:
            return safe + pickle.STOP, True
        if opcode in _TUPLES:
            safe += data[end:start] + pickle.BINPERSID
        elif opcode == pickle.FRAME[0]:
            start += 8
        elif width := _LENGTH_BYTES.get(opcode):
            start += width + int.from_bytes(data[start : start + width], "little")
            safe += data[end:start] if start <= len(data) else b""
        elif (opcode in _WITH_ARGUMENT and len(data) - end < _LONGEST_OPCODE) or opcode == 0:
            return safe, False
        else:
            raise Unreadable(
                f"holds more than plain data (opcode 0x{opcode:02x} at byte {end:,}), so it is no dump."
            )
    return safe + data[start:], False


def _salvaged(safe: bytearray) -> dict[object, object]:
    """Returns what a truncated pickle has of its outer dictionary, and its last list's whole entries."""
    loader = _Loader(safe + (pickle.LIST + pickle.BINPERSID) * MAX_NESTING + pickle.STOP)
    try:
        loader.load()
    except pickle.UnpicklingError:  # no level is left open
        levels = [level[:-1] if index else level for index, level in enumerate(loader.unfinished)][::-1]
    else:
        raise Unreadable(f"is nested more than {MAX_NESTING} deep.")
    outer = levels[0] if levels else []
    found = dict(zip(outer[::2], outer[1::2], strict=False))
    if len(levels) > 1 and outer[-2:-1] == ["entries"] and isinstance(outer[-1], list):
        outer[-1] += levels[1][:-1]
    return found


def load(data: bytes) -> tuple[object, bool]:
    """Returns the pickle's value, and whether the pickle is whole."""
    safe, whole = _checked(data)
    try:
        return _Loader(safe).load() if whole else _salvaged(safe), whole
    except (pickle.UnpicklingError, ValueError, TypeError, AttributeError, LookupError, EOFError) as error:
        raise Unreadable(f"is a damaged pickle: {error}.") from None
