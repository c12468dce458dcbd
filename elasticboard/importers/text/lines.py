"""Reads a log of any size and encoding as blocks of whole lines."""

import codecs
from collections.abc import Callable, Iterator
from itertools import chain, islice

from elasticboard.events.text import format_bytes
from elasticboard.importers.files import BROKEN_STREAM, SAMPLE, File, encoding_of, unpacked
from elasticboard.importers.limits import MAX_LINE, MAX_TEXT, Unreadable

BLOCK = 1 << 16  # bytes


def _chunks(file: File, notes: list[str], moved: Callable[[int], None]) -> Iterator[bytes]:
    size = 0
    try:
        with unpacked(file.path) as (content, disk):
            while data := content.read1(BLOCK):
                size += len(data)
                if max(size, file.size) > MAX_TEXT:
                    raise Unreadable(
                        f"{file.name} is larger than {format_bytes(MAX_TEXT)}, the limit for a log. "
                        "Pass its end, for example from `tail -c 1G`."
                    )
                yield data
                moved(disk.tell() if file.size else 0)
    except BROKEN_STREAM as error:
        notes.append(f"{file.name} breaks off after {format_bytes(size)}: {error}.")


def _decoded(chunks: Iterator[bytes]) -> Iterator[str]:
    start = list(islice(chunks, SAMPLE // BLOCK))
    return codecs.iterdecode(chain(start, chunks), encoding_of(b"".join(start)), errors="replace")


def blocks(file: File, notes: list[str], moved: Callable[[int], None]) -> Iterator[str]:
    """Yields the file's text in blocks of whole lines. `moved` is called with the bytes read so far.

    A carriage return inside a line stays, unless the file has no other line ending.
    """
    rest, skipping, cut, fed = "", False, False, False
    for text in _decoded(_chunks(file, notes, moved)):
        fed = fed or "\n" in text or "%|" in text  # a progress bar's returns end no line
        text = text if fed else text.replace("\r", "\n")
        if skipping:
            ends = [index for index in map(text.find, "\r\n") if index >= 0]
            text, skipping = text[min(ends) :] if ends else "", not ends
        text = rest + text
        end = text.rfind("\n") + 1
        if len(text) - end > MAX_LINE:  # a progress bar redraws itself for long without a line feed
            end = max(end, text.rfind("\r") + 1)
        rest = text[end:]
        if len(rest) > MAX_LINE:
            rest, skipping, cut = rest[:MAX_LINE], True, True
        if end:
            yield text[:end]
    if rest:
        yield rest + "\n"
    if cut:
        notes.append(f"{file.name} has lines of over {MAX_LINE:,} characters; only their starts were read.")
