"""Draws a grid of cells as a PNG, since 16,384 HTML elements would cost a browser most of a second."""

import base64
import io
from collections.abc import Sequence

from PIL import Image


def png_url(cells: Sequence[int], columns: int, palette: Sequence[str]) -> str:
    """Returns the cells as a PNG in a `data:` URL.

    Cells index `palette`, a list of `#rrggbb`; the rest of the last row is clear.
    """
    rows, clear = -(-len(cells) // columns), len(palette)
    image = Image.frombytes("P", (columns, rows), bytes(cells).ljust(rows * columns, bytes([clear])))
    image.putpalette(b"".join(bytes.fromhex(colour[1:]) for colour in (*palette, "#000000")))
    file = io.BytesIO()
    image.save(file, "PNG", transparency=clear)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
