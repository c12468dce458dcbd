"""Turns stacks into plain data, and tells the user's frames from those of libraries."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from os import getcwd
from os.path import join, normpath
from types import FrameType

from .messages import Error, Frame

Place = tuple[str, int, str]  # file, line, function

MAX_FRAMES = 100
OUTERMOST_FRAMES = 20  # of those, in a deeper stack
MAX_CAUSES = 4
MAX_MESSAGE = 2_000  # characters of an exception's text
_PLUGIN = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_HASHED = re.compile(r"/[a-z0-9]{2}/c[a-z0-9]{31,}\.")
_PACKAGES = ("/site-packages/", "/dist-packages/")


def absolute(path: str) -> str:
    """Returns the absolute path, or the path as it is if the working folder has been deleted."""
    try:
        return normpath(path if path.startswith(os.sep) else join(getcwd(), path))
    except OSError:
        return path


def is_ours(file: str) -> bool:
    return file.startswith(_PLUGIN)


def in_torch(file: str) -> bool:
    """Whether a file is torch's, also where that is a source checkout."""
    folders = getattr(sys.modules.get("torch"), "__path__", ())
    return any(file.startswith(folder + os.sep) for folder in folders)


def shortened(places: list[Place]) -> list[Place]:
    """Returns a deep stack without its middle. The outermost frames stay, since they are the user's."""
    if len(places) <= MAX_FRAMES:
        return places
    return places[: MAX_FRAMES - OUTERMOST_FRAMES] + places[-OUTERMOST_FRAMES:]


def _is_generated(file: str) -> bool:
    """Whether torch.compile has written this file."""
    cache = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    if cache and file.startswith(folder := absolute(cache) + os.sep):
        # The script itself may lie in that folder. Inductor's files are named by a hash.
        return bool(_HASHED.search(file, len(folder) - 1))
    return "/torchinductor_" in file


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
        return not (library or in_torch(file) or is_ours(file) or _is_generated(file))

    def frame(self, place: Place) -> Frame:
        file, line, function = place
        path = file if file.startswith("<") else absolute(file)
        return {"file": path, "line": line, "function": function, "user": self.is_user(file)}

    def frames(self, places: Iterable[Place]) -> list[Frame]:
        return [
            self.frame(place) for place in shortened([place for place in places if not is_ours(place[0])])
        ]

    def where(self, places: Iterable[Place]) -> Frame | None:
        return next((self.frame(place) for place in places if self.is_user(place[0])), None)

    def here(self) -> Frame | None:
        """Returns the innermost line of the user's that the calling thread is in."""
        return self.where(walk(sys._getframe()))

    def error(self, error: BaseException) -> Error:
        """Returns an exception with those that led to it."""
        causes: list[Error] = []
        cause = _cause(error)
        while cause and len(causes) < MAX_CAUSES:
            causes.append(self._one_error(cause, []))
            cause = _cause(cause)
        return self._one_error(error, causes)

    def _one_error(self, error: BaseException, causes: list[Error]) -> Error:
        places, link = [], error.__traceback__
        while link:
            code = link.tb_frame.f_code
            places.append((code.co_filename, link.tb_lineno or 0, code.co_name))
            link = link.tb_next
        try:
            message = str(error)[:MAX_MESSAGE]
        except Exception:  # its own __str__ is at fault
            message = ""
        frames = self.frames(reversed(places))
        return {"type": type(error).__name__, "message": message, "frames": frames, "causes": causes}


def _cause(error: BaseException) -> BaseException | None:
    """Returns what it was raised from or during, or the first exception of a group."""
    if type(error).__name__.endswith("ExceptionGroup"):
        return next(iter(getattr(error, "exceptions", ())), None)
    return error.__cause__ or error.__context__


def calling_file() -> str:
    """Returns the file of the code that has called into the probe."""
    return next((file for file, _, _ in walk(sys._getframe()) if not is_ours(file)), "")


def walk(frame: FrameType | None) -> Iterator[Place]:
    """Yields the calling thread's own frames, innermost first. `sampling.py` reads those of other threads."""
    while frame:
        code = frame.f_code
        yield code.co_filename, frame.f_lineno or 0, code.co_name
        frame = frame.f_back
