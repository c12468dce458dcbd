"""Formats lists of ranks, durations and sizes for people."""

import re
from collections.abc import Iterable

MAX_RANKS = 1 << 21  # far beyond any job; stops a damaged range from filling the memory
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _runs(ranks: list[int], strided: bool) -> list[str]:
    runs, start = [], 0
    while start < len(ranks):
        stride = ranks[start + 1] - ranks[start] if strided and start + 1 < len(ranks) else 1
        end = start
        while stride > 0 and end + 1 < len(ranks) and ranks[end + 1] - ranks[end] == stride:
            end += 1
        if end - start < 2:
            end = start
            runs.append(str(ranks[start]))
        else:
            runs.append(f"{ranks[start]}-{ranks[end]}" + (f":{stride}" if stride > 1 else ""))
        start = end + 1
    return runs


def pack_ranks(ranks: Iterable[int]) -> str:
    """Returns a group's members in their order as short text, such as `0-7` or `0-1024:8,2047`."""
    return ",".join(_runs(list(ranks), strided=True))


def unpack_ranks(packed: str) -> list[int]:
    """Returns the ranks in a text from `pack_ranks`. Parts that make no sense are left out."""
    ranks: list[int] = []
    for part in packed.split(","):
        if match := re.fullmatch(r"(\d{1,9})(?:-(\d{1,9})(?::([1-9]\d{0,8}))?)?", part):
            run = range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1))
            if len(ranks) + len(run) <= MAX_RANKS:
                ranks.extend(run)
    return ranks


def format_ranks(ranks: Iterable[int], most: int = 8) -> str:
    """Returns ranks in words: `rank 1`, `ranks 0, 2-63` or `no rank`."""
    ordered = sorted(set(ranks))
    if not ordered:
        return "no rank"
    runs = _runs(ordered, strided=False)
    listed = ", ".join(runs[:most]) + (f", … ({len(ordered):,} in all)" if len(runs) > most else "")
    return f"rank {listed}" if len(ordered) == 1 else f"ranks {listed}"


def format_duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{max(seconds, 0) * 1000:.0f} ms"
    if seconds < 9.95:
        return f"{seconds:.1f} s"
    if seconds < 119.5:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 172_800 else f"{seconds / 86_400:.1f} days"


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size) < 1024:
            return f"{size:.0f} {unit}" if unit == "B" or abs(size) >= 100 else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def printable(text: str) -> str:
    """Returns users' text with control characters escaped, so that it cannot control a terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
