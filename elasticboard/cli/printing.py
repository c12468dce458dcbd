"""Prints tables, times and JSON on a terminal."""

import sys
import time
from collections.abc import Sequence

import msgspec

from elasticboard.events.codec import encode
from elasticboard.events.text import printable
from elasticboard.reading.feed import Moment


def say(text: str = "") -> None:
    """Prints text with control characters escaped, whatever stdout's encoding is."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, errors="replace").decode(encoding), flush=True)


def complain(problem: object) -> None:
    """Prints a problem to stderr."""
    print(f"elasticboard: {printable(str(problem))}", file=sys.stderr)


def say_json(value: object, indent: int = 2) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(
        (msgspec.json.format(encode(value), indent=indent) if indent else encode(value)) + b"\n"
    )
    sys.stdout.buffer.flush()


def json_head(moment: Moment) -> dict[str, object]:
    """Returns the keys that every command's JSON begins with."""
    job = moment.job
    head = {"job": job.id, "state": moment.state, "round": job.round_number, "world_size": job.world_size}
    if read := job.imported:
        head["imported"] = {
            "from": read.way,
            "files": read.files,
            "world_size_stated": read.sized,
            "notes": read.notes,
        }
    return head


def say_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [list(header), *([str(cell).replace("\n", " ") for cell in row] for row in rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(header))]
    say("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))


def clock(moment: float, date: bool = False) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S" if date else "%H:%M:%S", time.localtime(moment))
