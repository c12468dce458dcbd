"""Tells the user's frames from libraries' by their paths alone, since the files are on another machine."""

import re

from elasticboard.events import Frame

MAX_FRAMES = 100
_LIBRARY = re.compile(
    r"[/\\](site|dist)-packages[/\\]|[/\\]lib(64)?[/\\]python\d|(^|[/\\])torch[/\\]|/torchinductor_"
    r"|^<(?!string>|stdin>|ipython)|^\?*$|\.(c|cc|cpp|cu|h|hpp|so|pyx)$"
    r"|/bin/(torchrun|accelerate|deepspeed|horovodrun)$"
)


def frame(file: str, line: int, function: str, source: str = "") -> Frame:
    file = file[-500:]
    return Frame(file, line, function[:200], not _LIBRARY.search(file), source[:200])
