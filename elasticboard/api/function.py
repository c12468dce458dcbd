"""Turns a function into a training script, by pickling it into a folder with a few lines that call it."""

import io
import linecache
import marshal
import os
import pickle
import re
import sys
import tempfile
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import NamedTuple

import cloudpickle

from elasticboard.api import cells
from elasticboard.launcher import LaunchError
from elasticboard.system.reaper import Reaper

SCRIPT = "call.py"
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

    folder: str  # where the nodes will find those files
    files: dict[str, _Source]  # by the code's own file name
    texts: dict[str, str]  # by the new file's name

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
            file, shift = f"cell_{len(self.files) + 1}_.py", 0
        else:
            file, shift = f"cell_{number}.py", cells.dropped_lines(number, lines)
        self.texts[file] = "\n" * shift + "".join(lines)
        return _Source(f"{self.folder}/{file}", shift)


@dataclass(frozen=True)
class FunctionCall:
    """A function and its arguments, for every worker to call."""

    function: Callable[..., object]
    args: Sequence[object]

    @property
    def name(self) -> str:
        return re.sub(r"\W", "", getattr(self.function, "__name__", "")) or "function"

    def files(self, folder: str, python_path: bool = True) -> dict[str, bytes]:
        """Returns the files that make the call, by name. The nodes find them in `folder`, and run SCRIPT.

        With `python_path`, the nodes also import from this process's `sys.path`, and otherwise from their
        working folder.
        """
        pickled = io.BytesIO()
        pickler = _Pickler(pickled)
        pickler.folder, pickler.files, pickler.texts = folder, {}, {}
        try:
            pickler.dump((self.function, tuple(self.args)))
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise LaunchError(
                f"{self.name} cannot be sent to the workers: {error}. Make that inside the function."
            ) from error
        runner = _RUNNER.format(path=[*map(os.path.abspath, sys.path)] if python_path else [""])
        texts = {name: text.encode() for name, text in (pickler.texts | {SCRIPT: runner}).items()}
        return texts | {"function.pickle": pickled.getvalue()}


class FunctionScript:
    """A script that makes a call. Its folder goes with `close`, with this object or with this process."""

    def __init__(self, function: Callable[..., object], args: Sequence[object]) -> None:
        call = FunctionCall(function, args)
        self.name = call.name
        folder = Path(tempfile.mkdtemp(prefix="elasticboard-"))
        self._finalizer = weakref.finalize(self, Reaper(str(folder)).close)
        self.path = str(folder / SCRIPT)
        try:
            for name, content in call.files(str(folder)).items():
                (folder / name).write_bytes(content)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._finalizer()
