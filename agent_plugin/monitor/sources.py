"""Adds source text to frames on the node, where the files are, so that a log explains itself anywhere."""

import ast
import functools
import os
import re
import tokenize
import traceback
import warnings
from typing import Any

from agent_plugin.probe.frames import Place
from elasticboard.events.text import pack_ranks

MAX_FILE = 2 << 20  # bytes; anything larger is generated
MAX_JUMPS = 6
_JUMPS = ast.Break | ast.Continue | ast.Return | ast.Raise | ast.Expr
_JUMP = re.compile(r"(break|continue|return|raise SystemExit|exit|quit)\b")
MAX_SOURCE = 200  # characters of a line
_WAIT = re.compile(r"\b(wait|item|cpu|tolist|synchronize)\(")
MAX_TRACEBACK = 8_000  # characters; the end says the most
_RANK_TEST = re.compile(
    r"rank|is_(main|master|primary|leader|chief|root)|global_zero|process_(index|zero)", re.I
)


@functools.lru_cache(maxsize=64)
def _lines(file: str) -> list[str]:
    try:
        if os.path.isfile(file) and os.path.getsize(file) <= MAX_FILE:
            with tokenize.open(file) as text:  # honours a BOM and a coding line
                return text.read().split("\n")
    except (OSError, SyntaxError, ValueError):
        pass
    return []


@functools.lru_cache(maxsize=16)
def _tree(file: str) -> ast.AST:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse("\n".join(_lines(file)))
    except (SyntaxError, ValueError, RecursionError):
        return ast.Pass()


@functools.lru_cache(maxsize=64)
def _rank_branches(file: str) -> list[tuple[int, int, str]]:
    """(first line, last line, condition) of the branches that only some ranks take, outermost first."""
    branches = []
    for node in ast.walk(_tree(file)):
        if isinstance(node, ast.If) and _RANK_TEST.search(test := ast.unparse(node.test)):
            for body, condition in ((node.body, test), (node.orelse, f"not ({test})")):
                if body:
                    branches.append((body[0].lineno, body[-1].end_lineno or 0, condition[:MAX_SOURCE]))
    return branches


@functools.lru_cache(maxsize=64)
def _jump_lines(file: str, line: int) -> list[int] | None:
    """The statements that leave the loops around a line. None if it is in no loop."""
    loops = (node for node in ast.walk(_tree(file)) if isinstance(node, ast.For | ast.While))
    if not (
        outermost := next((loop for loop in loops if loop.lineno <= line <= (loop.end_lineno or 0)), None)
    ):
        return None
    statements = (node for node in ast.walk(outermost) if isinstance(node, _JUMPS))
    jumps = (node for node in statements if _JUMP.match(ast.unparse(node)))
    return sorted(jump.lineno for jump in jumps)[:MAX_JUMPS]


def _jumps(frames: list[dict[str, Any]]) -> list[dict[str, Any]]:
    for frame in frames:
        if (lines := _jump_lines(frame["file"], frame["line"])) is not None:
            return [annotate(frame | {"line": line}) for line in lines]
    return []


def forget() -> None:
    """The script may have been edited between rounds."""
    for cached in (_lines, _tree, _rank_branches, _jump_lines):
        cached.cache_clear()


def source_line(file: str, line: int) -> str:
    lines = _lines(file)
    return lines[line - 1].strip()[:MAX_SOURCE] if 0 < line <= len(lines) else ""


def may_wait(place: Place) -> bool:
    """Whether the line has a call that waits for a pending collective."""
    return bool(_WAIT.search(source_line(place[0], place[1])))


def _traceback(error: dict[str, Any]) -> str:
    """An exception as Python prints it, after those that led to it."""
    parts = []
    for link in (*reversed(error.get("causes", ())), error):
        places = [(frame["file"], frame["line"], frame["function"]) for frame in reversed(link["frames"])]
        lines = traceback.format_list([(*place, source_line(*place[:2])) for place in places])
        parts.append(f"Traceback (most recent call last):\n{''.join(lines)}{link['type']}: {link['message']}")
    return "\n\nThat led to this exception:\n\n".join(parts)[-MAX_TRACEBACK:]


def annotate(frame: dict[str, Any]) -> dict[str, Any]:
    line = frame["line"]
    if source := source_line(frame["file"], line):
        frame["source"] = source
    for first, last, condition in _rank_branches(frame["file"]) if frame.get("user") else ():
        if first <= line <= last:
            frame["guard"] = condition
    return frame


def complete(data: Any) -> Any:
    """Turns a probe's plain data into the log's: source text on the frames that matter, packed rank lists."""
    if isinstance(data, list):
        return [complete(item) for item in data]
    if not isinstance(data, dict):
        return data
    for key, value in data.items():
        if key == "frames":
            data[key] = [
                annotate(frame) if frame["user"] or not index else frame for index, frame in enumerate(value)
            ]
        elif key in ("where", "left_at"):
            data[key] = annotate(value) if value else None
        elif key in ("error", "printed") and isinstance(value, dict):
            data[key] = complete(value) | {"traceback": _traceback(value)}
        elif key == "jumps":
            data[key] = _jumps(value)
        elif key == "members":
            data[key] = pack_ranks(value)
        elif key == "groups":
            data[key] = {name: pack_ranks(members) for name, members in value.items()}
        else:
            data[key] = complete(value)
    return data
