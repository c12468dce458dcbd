"""Keeps the lines outside exceptions that the catalogue knows: NCCL's, the kernel's, Slurm's."""

import re

from elasticboard import catalogue
from elasticboard.importers.text.attempts import KnownLine, Origin, Writer
from elasticboard.importers.text.backends import reporting_rank
from elasticboard.importers.text.prefixes import Line

MAX_TEXT = 400  # characters
BEFORE_SIGN = 160  # characters that are kept of what precedes the sign in a long line
AGAIN_AFTER = 200  # lines after which the same failure is another incident, and replaces the earlier one
MAX_KEPT = 256  # in one attempt
_PROGRESS_BAR = re.compile(r"^.{0,300}\d(?:it/s|s/it)[^\]]{0,200}\]")
NCCL_WRITER = re.compile(
    r"(?:^|\s)(?P<host>(?!\d+:)\w[\w.-]{0,100}):(?P<pid>\d{1,9}):\d{1,9} \[\d{1,3}\] ", re.A
)
_KERNEL_HOST = re.compile(r"(?:^|\s)([A-Za-z][\w.-]{0,100}) kernel: ", re.A)
_FAILED_NODE = re.compile(r"(?:Node failure on|failed node|on node) ([\w.,\[\]-]{1,253})", re.A)


def excerpt(text: str) -> str:
    """Returns the line without a progress bar before it, cut to the part that has the sign."""
    text = _PROGRESS_BAR.sub("", text).strip()
    if len(text) <= MAX_TEXT:
        return text
    first = min((text.find(clue) for clue in catalogue.LINE_CLUES if clue in text), default=0)
    return text[max(0, first - BEFORE_SIGN) :][:MAX_TEXT]


def note(
    writer: Writer, found: catalogue.Match, line: Line, origin: Origin, lost_batch: bool = False
) -> None:
    """Stores the line, unless its writer has just printed the same failure."""
    rank, table = reporting_rank(line)[0], writer.current.known_lines
    key = found.known.name, rank, line.local_rank
    earlier = table.get(key)
    if earlier and origin.line - earlier.latest < AGAIN_AFTER and not earlier.steps_after:
        earlier.latest = origin.line
    elif earlier or len(table) < MAX_KEPT or found.known.proves_hardware:
        text = excerpt(found.line)
        named = _FAILED_NODE.search(text) or NCCL_WRITER.search(text) or _KERNEL_HOST.search(text)
        host = named[1] if named else ""
        table[key] = KnownLine(
            origin, found.known, text, origin.line, rank, line.local_rank, host, lost_batch=lost_batch
        )
