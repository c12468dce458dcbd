"""Adds source text to frames on the node, where the files are, so that a log explains itself anywhere."""

import ast
import functools
import os
import re
import threading
import tokenize
import traceback
import warnings
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from agent_plugin.monitor.slow_files import without_hanging
from agent_plugin.probe import messages as probe_messages
from elasticboard.events import Error, Frame

MAX_FILE = 2 << 20  # bytes; anything larger is generated
MAX_JUMPS = 6
_JUMPS = ast.Break | ast.Continue | ast.Return | ast.Raise | ast.Expr
_JUMP = re.compile(r"(break|continue|return|raise SystemExit|exit|quit)\b")
MAX_SOURCE = 200  # characters of a line
MAX_TRACEBACK = 8_000  # characters; the end says the most
_RANK_TEST = re.compile(
    r"rank|is_(main|master|primary|leader|chief|root)|global_zero|process_(index|zero)", re.I
)
_parsing = threading.Lock()  # Python 3.11 raises SystemError if two threads are in `ast.parse` at once


@functools.lru_cache(maxsize=256)
def _lines(file: str) -> list[str]:
    return without_hanging(file, lambda: _read(file), [], late=forget)


def _read(file: str) -> list[str]:
    try:
        if os.path.isfile(file) and os.path.getsize(file) <= MAX_FILE:
            with tokenize.open(file) as text:  # honours a BOM and a coding line
                return text.read().split("\n")
    except (OSError, SyntaxError, ValueError):
        pass
    return []


@functools.lru_cache(maxsize=16)
def syntax_tree(file: str) -> ast.AST:
    """Returns a file's syntax tree, or an empty one if it cannot be read."""
    text = text_of(file)
    try:
        with _parsing, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Pass()


@functools.lru_cache(maxsize=256)
def _rank_branches(file: str) -> list[tuple[int, int, str]]:
    """Returns (first line, last line, condition) of the branches that depend on the rank, outermost first."""
    if not _RANK_TEST.search("\n".join(_lines(file))):
        return []  # parsing every library file of a call path would delay the first snapshot
    branches = []
    for node in ast.walk(syntax_tree(file)):
        if isinstance(node, ast.If) and _RANK_TEST.search(test := ast.unparse(node.test)):
            for body, condition in ((node.body, test), (node.orelse, f"not ({test})")):
                if body:
                    branches.append((body[0].lineno, body[-1].end_lineno or 0, condition[:MAX_SOURCE]))
    return branches


@functools.lru_cache(maxsize=64)
def _jump_lines(file: str, line: int) -> list[int] | None:
    """Returns the statements that leave the loops around a line, or None if it is in no loop."""
    loops = (node for node in ast.walk(syntax_tree(file)) if isinstance(node, ast.For | ast.While))
    if not (
        outermost := next((loop for loop in loops if loop.lineno <= line <= (loop.end_lineno or 0)), None)
    ):
        return None
    statements = (node for node in ast.walk(outermost) if isinstance(node, _JUMPS))
    jumps = (node for node in statements if _JUMP.match(ast.unparse(node)))
    return sorted(jump.lineno for jump in jumps)[:MAX_JUMPS]


def jumps(frames: Iterable[Frame]) -> tuple[Frame, ...]:
    """Returns the statements that leave the loops around the innermost user's frame that is in one."""
    for frame in frames:
        if frame.user and (lines := _jump_lines(frame.file, frame.line)) is not None:
            return tuple(with_source(replace(frame, line=line)) for line in lines)
    return ()


def forget() -> None:
    """Drops the cached files, since the script may have been edited between rounds."""
    for cached in (_lines, syntax_tree, _rank_branches, _jump_lines):
        cached.cache_clear()


def text_of(file: str) -> str:
    """Returns a source file's text, or nothing if it cannot be read."""
    return "\n".join(_lines(file))


def source_line(file: str, line: int) -> str:
    lines = _lines(file)
    return lines[line - 1].strip()[:MAX_SOURCE] if 0 < line <= len(lines) else ""


def _traceback(error: Error) -> str:
    """Returns an exception as Python prints it, after those that led to it."""
    parts = []
    for link in (*reversed(error.causes), error):
        places = [(frame.file, frame.line, frame.function) for frame in reversed(link.frames)]
        lines = traceback.format_list([(*place, source_line(*place[:2])) for place in places])
        parts.append(f"Traceback (most recent call last):\n{''.join(lines)}{link.type}: {link.message}")
    return "\n\nThat led to this exception:\n\n".join(parts)[-MAX_TRACEBACK:]


def with_source(frame: Frame) -> Frame:
    """Returns a frame with its line's text, and with the innermost test of the rank around that line."""
    guards = [test for first, last, test in _rank_branches(frame.file) if first <= frame.line <= last]
    return replace(frame, source=source_line(frame.file, frame.line), guard=guards[-1] if guards else "")


def annotate(frame: probe_messages.Frame) -> Frame:
    """Returns the log's form of a frame that `Ownership` has made, with its source."""
    return with_source(Frame(**frame))


def stack(frames: Sequence[Frame]) -> tuple[Frame, ...]:
    """Returns a stack with source text on the user's frames and on the innermost one."""
    annotated = [with_source(frame) if frame.user else frame for frame in frames]
    if frames and not frames[0].user:
        annotated[0] = replace(frames[0], source=source_line(frames[0].file, frames[0].line))
    return tuple(annotated)


def error(raised: Error) -> Error:
    """Returns an exception with its source text and its traceback."""
    causes = tuple(replace(cause, frames=stack(cause.frames)) for cause in raised.causes)
    return replace(raised, frames=stack(raised.frames), causes=causes, traceback=_traceback(raised))
