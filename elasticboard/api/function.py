"""A function as a training script: pickled into a folder, beside a few lines that call it."""

import linecache
import marshal
import os
import pickle
import re
import sys
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from types import CodeType
from typing import NamedTuple

import cloudpickle

from elasticboard.api import cells
from elasticboard.launcher import LaunchError
from elasticboard.system.reaper import Reaper

_RUNNER = """\
import pathlib
import pickle
import sys

sys.path[:0] = {path!r}
function, args = pickle.loads(pathlib.Path(__file__).with_name("function.pickle").read_bytes())
function(*args)
"""


class _Source(NamedTuple):
    """The file that holds the source of some code."""

    path: str
    shift: int = 0  # lines by which code moves down, to be where the notebook's editor shows it


class _Pickler(cloudpickle.Pickler):
    """Gives code from cells a real file, since nodes read source lines by file name."""

    folder: Path
    files: dict[str, _Source]

    def reducer_override(self, item: object) -> object:
        if isinstance(item, CodeType):
            return marshal.loads, (marshal.dumps(self._moved(item)),)
        return super().reducer_override(item)

    def _moved(self, code: CodeType) -> CodeType:
        """Returns the code with its file name and lines pointing at a real file."""
        inner = tuple(self._moved(item) if isinstance(item, CodeType) else item for item in code.co_consts)
        if code.co_filename not in self.files:
            self.files[code.co_filename] = self._source(code.co_filename)
        path, shift = self.files[code.co_filename]
        return code.replace(co_filename=path, co_firstlineno=code.co_firstlineno + shift, co_consts=inner)

    def _source(self, name: str) -> _Source:
        number, lines = cells.cell_number(name), linecache.getlines(name)
        if not lines or (number is None and os.path.exists(name)):
            return _Source(name)
        if number is None:
            path, shift = self.folder / f"cell_{len(self.files) + 1}_.py", 0
        else:
            path, shift = self.folder / f"cell_{number}.py", cells.dropped_lines(number, lines)
        path.write_text("\n" * shift + "".join(lines), encoding="utf-8")
        return _Source(str(path), shift)


class FunctionScript:
    """A script that calls a function. Its folder goes with `close`, with this object or with this process."""

    def __init__(self, function: Callable[..., object], args: Sequence[object]) -> None:
        folder = Path(tempfile.mkdtemp(prefix="elasticboard-"))
        self._finalizer = weakref.finalize(self, Reaper(str(folder)).close)
        self.name = re.sub(r"\W", "", getattr(function, "__name__", "")) or "function"
        self.path = str(folder / "call.py")
        Path(self.path).write_text(_RUNNER.format(path=[*map(os.path.abspath, sys.path)]), encoding="utf-8")
        try:
            with (folder / "function.pickle").open("wb") as file:
                pickler = _Pickler(file)
                pickler.folder, pickler.files = folder, {}
                pickler.dump((function, tuple(args)))
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            self.close()
            raise LaunchError(
                f"{self.name} cannot be sent to the workers: {error}. Make that inside the function."
            ) from error

    def close(self) -> None:
        self._finalizer()
