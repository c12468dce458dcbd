"""Strips what terminals, schedulers and launchers put around a line, and notes who wrote it."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
from dateutil.parser import isoparse

from elasticboard.importers.limits import MAX_LINE, MAX_WORLD

MOST_PREFIXES = 8
_ESCAPES = re.compile(
    r"(?:\x1b|\^\[|\\x1b|\\033|#033|␛)\[[0-9;?]{0,40}[A-Za-z]|\[[0-9;]{1,12}m(?![\w\]])|[\0\ufeff]"
)
_TYPOGRAPHY = str.maketrans("“”„‘’\u00a0", '"""\'\' ')
# A rank's tag also counts after a progress bar, another rank's words or a prefix that is not known.
# Before those tags, the watchdogs of two ranks ran together at the end of a message.
_GLUED = re.compile(
    r"(?<!^)(?=\[rank\d{1,7}\]:|\[default\d{1,4}\]:|\[[\d,]{1,17}\]<std)|(?<=timing out\.)(?= ?\[)"
)
_DATE = r"\d{4}[-/]\d\d[-/]\d\d[T _]\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?"
_SYSLOG = r"(?:[A-Z][a-z]{2} {1,2}){1,2}\d\d? \d\d:\d\d:\d\d(?: \d{4})?"
_CLOCK = rf"(?:{_DATE}|{_SYSLOG}|\d\d:\d\d:\d\d(?:[.,]\d{{1,9}})?)"
_PREFIX = re.compile(
    r"""
      \ ?\[rank\ ?(?P<rank>\d{1,7})\]:\ ?
    | \[(?:\d{1,9},)?(?P<mpi>\d{1,7})\]\ ?<std(?:out|err)>:\ ?             # horovodrun, mpirun --tag-output
    | \[[a-z_]{1,30}(?P<local>\d{1,4})\]:                                  # torchrun --tee
    | \ {0,9}(?P<task>\d{1,7}):(?:\ |$)(?!\[[^\]]*\]\s*$)                  # srun --label, not Horovod
    | \[(?P<pod>(?:pod/)?[\w.-]{1,253}/[\w.-]{1,63})\](?:\ |$)             # kubectl --prefix
    | (?P<service>[A-Za-z][\w.-]{0,100})\ {1,40}\|(?:\ |$)                 # docker compose
    | (?P<host>(?=[a-z.-]{0,63}\d)[a-z0-9][a-z0-9.-]{0,100}):(?:\ |$)(?!\[[^\]]*\]\s*$)  # pdsh
    | \((?P<actor>[^()]{0,100}pid=\d{1,9}[^()]{0,60})\)(?:\ |$)            # Ray
    | (?:\[CLOCK\]|CLOCK)(?:\ std(?:out|err)\ [FP])?(?::?[\ \t](?:[|-]\ )?|$)
    | \[?[IWEF]\d{3,4}\ [\d:.]{8,20}\ (?P<agent>\d{1,20})\ [\w./-]{1,200}:\d{1,6}\]\ ?  # torchrun itself
    | (?P<unit>[\w.-]{1,100})\ [\w.-]{1,60}\[\d{1,9}\]:(?:\ |$)                # journalctl
    | >\ ?
    """.replace("CLOCK", _CLOCK.replace(" ", r"\ ")),
    re.X | re.A,
)
_WHEN = re.compile(rf"({_DATE})|\b[IWEF](\d\d?)(\d\d) (\d\d:\d\d:\d\d)", re.A)


@dataclass(slots=True)
class Line:
    """A line without its prefixes, and what they say of its writer."""

    text: str  # with its indentation
    label: str = ""  # a scheduler's name for the task, pod or host
    rank: int | None = None
    local_rank: int | None = None
    agent: str = ""  # the pid in a line of torch's logger


class _Wrapped(msgspec.Struct):
    """A line that a log collector has wrapped in JSON."""

    log: str = ""  # Docker's json-file
    message: str = ""


def _without_prefixes(text: str) -> Line:
    line, start = Line(""), 0
    for _ in range(MOST_PREFIXES):
        if not (prefix := _PREFIX.match(text, start)):
            break
        start, kind = prefix.end(), prefix.lastgroup
        if kind in ("rank", "mpi"):
            line.rank = int(prefix[kind]) if int(prefix[kind]) < MAX_WORLD else None
        elif kind == "local":
            line.local_rank = int(prefix[kind])
        elif kind == "agent":
            line.agent = prefix[kind]
        elif kind:
            line.label = line.label or prefix[kind]
    line.text = text[start:].rstrip()
    return line


def lines(raw: str) -> Iterator[Line]:
    """Yields what each writer wrote in one line of the file. Their output may have run together."""
    if raw.startswith('{"'):
        with contextlib.suppress(msgspec.DecodeError, RecursionError, UnicodeError):
            wrapped = msgspec.json.decode(raw, type=_Wrapped)
            raw = (wrapped.log or wrapped.message or raw).replace("\n", "\r")
    label = ""
    for part in filter(None, raw.split("\r")):
        text = _ESCAPES.sub("", part[:MAX_LINE])
        for piece in _GLUED.split(text if text.isascii() else text.translate(_TYPOGRAPHY)):
            line = _without_prefixes(piece)
            line.label = label = line.label or label
            if line.text:
                yield line


def time_in(raw: str, year: int) -> float | None:
    """Returns the time that a line is stamped with, for display only. One without a zone counts as local."""
    with contextlib.suppress(ValueError, OverflowError, OSError):
        if found := _WHEN.search(raw, 0, 300):
            stamp = found[1] or f"{year}-{found[2]:0>2}-{found[3]} {found[4]}"
            return max(0.0, isoparse(stamp.replace("/", "-")).timestamp()) or None
    return None
