"""Stacks as plain data, and whose code each frame is."""

import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType

from .channel import Message

Place = tuple[str, int, str]  # file, line, function

MAX_FRAMES = 100
MAX_CAUSES = 4
MAX_TEXT = 8_000  # characters of a traceback; the end says the most
_PLUGIN = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_PACKAGES = ("/site-packages/", "/dist-packages/")


def is_ours(file: str) -> bool:
    return file.startswith(_PLUGIN)


def in_torch(file: str) -> bool:
    """Also where torch is a source checkout and not an installed package."""
    folders = getattr(sys.modules.get("torch"), "__path__", ())
    return any(file.startswith(folder + os.sep) for folder in folders)


class Ownership:
    """Tells the user's code from libraries."""

    def __init__(self, stdlib: str, main: str) -> None:
        self.stdlib = stdlib
        self.main = main  # the script's folder is the user's even if it is installed

    def is_user(self, file: str) -> bool:
        if file.startswith("<"):
            return file in ("<string>", "<stdin>") and not self.main
        if any(part in self.main for part in _PACKAGES) and file.startswith(self.main + os.sep):
            return True
        library = file.startswith(self.stdlib + os.sep) or any(part in file for part in _PACKAGES)
        return not (library or in_torch(file) or is_ours(file) or "/torchinductor_" in file)

    def frame(self, place: Place) -> Message:
        file, line, function = place
        path = file if file.startswith("<") else os.path.abspath(file)
        return {"file": path, "line": line, "function": function, "user": self.is_user(file)}

    def frames(self, places: Iterable[Place]) -> list[Message]:
        kept = [place for place in places if not is_ours(place[0])]
        if len(kept) > MAX_FRAMES:  # deep recursion: the outermost frames are the user's
            kept = kept[: MAX_FRAMES - 20] + kept[-20:]
        return [self.frame(place) for place in kept]

    def where(self, places: Iterable[Place]) -> Message | None:
        return next((self.frame(place) for place in places if self.is_user(place[0])), None)

    def error(self, error: BaseException) -> Message:
        causes: list[Message] = []
        link = error
        while len(causes) < MAX_CAUSES and (cause := link.__cause__ or link.__context__):
            causes.append(self._one_error(link := cause))
        text = "".join(traceback.format_exception(error))[-MAX_TEXT:]
        return self._one_error(error) | {"traceback": text, "causes": causes}

    def _one_error(self, error: BaseException) -> Message:
        steps = traceback.walk_tb(error.__traceback__)
        places = [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in steps]
        return {
            "type": type(error).__name__,
            "message": str(error)[:2_000],
            "frames": self.frames(reversed(places)),
        }


def walk(frame: FrameType | None) -> Iterator[Place]:
    """Innermost first."""
    while frame:
        code = frame.f_code
        yield code.co_filename, frame.f_lineno or 0, code.co_name
        frame = frame.f_back
