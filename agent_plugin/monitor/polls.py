"""Recognises a small loop in which a thread sleeps until a condition changes, and the file that it tests."""

import ast
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from agent_plugin.monitor import sources
from agent_plugin.monitor.loops import Scope, called_name, counts_to_an_end, covers, enclosing, repeats
from agent_plugin.probe.frames import Place
from agent_plugin.probe.requests import Variables

MAX_LINES = 40  # of a polling loop; filelock's has about 25
MAX_DEPTH = 4  # frames between the loop and the innermost one
MAX_TAIL = 10  # lines of a function after its loop, for its variables to be read; see `_may_read_locals`
_FILE_TESTS = frozenset(
    ("exists", "lexists", "isfile", "isdir", "is_file", "is_dir", "access", "stat", "getsize", "getmtime")
) | frozenset(("listdir", "iterdir", "glob", "open", "mkdir", "flock"))
_CLOCKS = frozenset(("time", "monotonic", "perf_counter", "now"))
_SAME_PATH = frozenset(("Path", "str", "fspath"))
# The standard library's files through which such a test passes.
_FILE_MODULES = re.compile(r"(genericpath|posixpath|pathlib|glob|fnmatch|\bos)(\.py|>|/\w+\.py)$")
_MAY_POLL = re.compile("|".join(("sleep", *_FILE_TESTS)))  # spares parsing a large file at every stall
_LOCK_FILE = re.compile(r"lock_?(file|path)", re.I)

AnyLoop = ast.While | ast.For


class PollingLoop(NamedTuple):
    where: Place  # the loop's first line
    last_line: int
    condition: str
    path: ast.expr | None  # of the file that it tests
    variables: tuple[str, ...]  # what `path` is made of, such as `self.lock_file_path`
    local: bool  # the variables may be looked up among the frame's locals, and not only its globals

    def file(self, values: Mapping[str, str]) -> str:
        """Returns the tested file, given the variables' values, or an empty string."""
        return (_evaluate(self.path, values) or "") if self.path else ""

    def request(self) -> Variables | None:
        """Returns what to ask the probe for, to learn the tested file."""
        if not self.variables:
            return None
        file, line, function = self.where
        return Variables(
            file=file,
            function=function,
            first_line=line,
            last_line=self.last_line,
            names=list(self.variables),
            local=self.local,
        )


class Polling(NamedTuple):
    """A rank's stay in one polling loop."""

    loop: PollingLoop
    since: float  # when it was first seen there, on the monitor's clock
    user_frames: tuple[Place, ...]  # when it was found there
    file: str

    def goes_on(self, user_frames: tuple[Place, ...]) -> bool:
        """Whether a later sample is still in the loop, or in the same call of the library that has it."""
        file, first_line, _ = self.loop.where
        return user_frames == self.user_frames or any(
            file.endswith(path) and first_line <= line <= self.loop.last_line for path, line, _ in user_frames
        )


def find_poll(stack: Sequence[Place], stdlib: str) -> PollingLoop | None:
    """Returns the loop in which a stack, innermost first, sleeps or tests a file."""
    pausing = False  # a frame further in only lets time pass
    for file, line, function in stack[:MAX_DEPTH]:
        in_stdlib = file.startswith((stdlib + os.sep, "<frozen ")) and "-packages/" not in file
        if in_stdlib and (function, os.path.basename(file)) == ("wait", "threading.py"):
            pausing = True
            continue
        if in_stdlib and _FILE_MODULES.search(file):
            continue
        # The standard library's own loops wait for a queue or a child, which says more than a poll.
        if in_stdlib or not (pausing or _MAY_POLL.search(sources.source_line(file, line))):
            return None
        path = enclosing(sources.syntax_tree(file), line)
        loops = [node for node in path if isinstance(node, AnyLoop) and repeats(node, line)]
        if loops:
            return _as_poll(loops, path[0], (file, line, function), pausing)
        if not _only_sleeps(path[0], line):
            return None
        pausing = True
    return None


def _only_sleeps(function: ast.AST, line: int) -> bool:
    """Whether a function is a helper that sleeps at this line and returns nothing."""
    if not isinstance(function, ast.FunctionDef):
        return False
    returns = any(isinstance(node, ast.Return) and node.value for node in ast.walk(function))
    return not returns and any(_sleeps(call) for call in _calls(function) if covers(call, line))


def _calls(node: ast.AST) -> Iterator[ast.Call]:
    return (part for part in ast.walk(node) if isinstance(part, ast.Call))


def _sleeps(call: ast.Call) -> bool:
    return "sleep" in called_name(call)


def _as_poll(loops: list[AnyLoop], scope: ast.AST, frame: Place, pausing: bool) -> PollingLoop | None:
    loop, (file, line, function) = loops[-1], frame
    if (loop.end_lineno or 0) - loop.lineno >= MAX_LINES or not (condition := _condition(loop)):
        return None
    here = [call for call in _calls(loop) if covers(call, line)]
    tests_file = any(called_name(call) in _FILE_TESTS for call in here)
    if not (covers(condition, line) or any(map(_sleeps, _calls(loop)))):
        tests_file = False  # it works on files
    if not (tests_file or any(_sleeps(call) or (pausing and _may_pause(call)) for call in here)):
        return None
    path = _tested_file(loop, condition)
    local = isinstance(scope, Scope) and _may_read_locals(scope, loops)
    if path and isinstance(scope, Scope) and not local:
        path = _without_locals(path, scope)
    variables = tuple(dict.fromkeys(_variables(path))) if path else ()
    text = ast.unparse(condition).partition("\n")[0][: sources.MAX_SOURCE]
    return PollingLoop((file, loop.lineno, function), loop.end_lineno or line, text, path, variables, local)


def _may_pause(call: ast.Call) -> bool:
    """Whether a call that leads to a sleep or an Event's `wait` comes back by itself."""
    return called_name(call) != "wait" or bool(call.args or call.keywords)


def _condition(loop: AnyLoop) -> ast.AST | None:
    """Returns what ends a loop, unless the loop works its way to that end or only lets time pass."""
    if isinstance(loop, ast.For):  # a poll with a limit on its attempts
        is_bare = called_name(loop.iter) in ("range", "count") and len(loop.body) <= 3
        return _exit_test(loop) if is_bare else None
    if counts_to_an_end(loop):
        return _exit_test(loop)
    if _takes_from(loop):
        return None
    names = {called_name(call) for call in _calls(loop.test)}
    if isinstance(loop.test, ast.Constant) or (names and names <= _CLOCKS):
        return _exit_test(loop)
    return loop.test


def _takes_from(loop: ast.While) -> bool:
    """Whether a loop empties the collection that it tests."""
    tested = ast.unparse(loop.test)
    return any(
        isinstance(call.func, ast.Attribute) and ast.unparse(call.func.value) in tested
        for call in _calls(loop)
        if called_name(call) in ("pop", "popleft")
    )


def _exit_test(loop: AnyLoop) -> ast.AST | None:
    """Returns the test of the first `if` that leaves the loop, or what a `try` that leaves it attempts."""
    for statement in loop.body:
        if any(isinstance(node, ast.Break | ast.Return) for node in ast.walk(statement)):
            if isinstance(statement, ast.If):
                return statement.test
            if isinstance(statement, ast.Try | ast.With):
                return next(_calls(statement.body[0]), None)
    return None


def _tested_file(loop: AnyLoop, condition: ast.AST) -> ast.expr | None:
    for call in (*_calls(condition), *_calls(loop)):
        if called_name(call) in _FILE_TESTS:
            owner = call.func.value if isinstance(call.func, ast.Attribute) else None
            is_method = owner is not None and ast.unparse(owner) not in ("os", "os.path", "osp", "glob")
            if is_method and (not call.args or called_name(call) == "glob"):
                return owner
            if call.args:
                return call.args[0]
    names = (node for node in ast.walk(loop) if isinstance(node, ast.Name | ast.Attribute))
    lock_files = [node for node in names if _LOCK_FILE.search(ast.unparse(node))]
    # A plain variable comes first: an attribute may be a property, which the probe does not run.
    return min(lock_files, key=lambda node: isinstance(node, ast.Attribute), default=None)


def _may_read_locals(function: Scope, loops: list[AnyLoop]) -> bool:
    """Whether the script cannot tell that this function's variables were read.

    Before Python 3.13, reading them makes a copy that keeps every value alive until the function returns,
    and changes what an earlier `locals()` has given.
    """
    introspects = any(called_name(call) in ("locals", "vars", "exec", "eval") for call in _calls(function))
    goes_on = any(isinstance(node, ast.Yield | ast.YieldFrom | ast.Delete) for node in ast.walk(function))
    end = loops[-1].end_lineno or 0
    loops_again = any(isinstance(node, AnyLoop) and node.lineno > end for node in ast.walk(function))
    ends_soon = len(loops) == 1 and (function.end_lineno or 0) - end <= MAX_TAIL and not loops_again
    return ends_soon and not introspects and not goes_on


def _without_locals(path: ast.expr, function: Scope) -> ast.expr | None:
    """Returns the path in terms of constants and globals, where the function's source gives that."""
    stores = [
        node.id
        for node in ast.walk(function)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    ]
    if isinstance(path, ast.Name) and stores.count(path.id) == 1:
        for node in ast.walk(function):
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == ast.unparse(path):
                path = node.value
                break
    own = {*stores, *(node.arg for node in ast.walk(function) if isinstance(node, ast.arg))}
    return None if any(name.partition(".")[0] in own for name in _variables(path)) else path


def _operands(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.Call):
        return node.args
    return [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]


def _variables(node: ast.expr) -> Iterator[str]:
    if isinstance(node, ast.Name | ast.Attribute):
        yield ast.unparse(node)
    else:
        for operand in _operands(node):
            yield from _variables(operand)


def _evaluate(node: ast.expr, values: Mapping[str, str]) -> str | None:
    """Returns the text of an expression that only puts a path together. No code of the script's runs."""
    if isinstance(node, ast.Constant):
        return node.value if isinstance(node.value, str) else None
    if isinstance(node, ast.Name | ast.Attribute):
        return values.get(ast.unparse(node))
    evaluated = [_evaluate(operand, values) for operand in _operands(node)]
    parts = [part for part in evaluated if part is not None]
    if not parts or len(parts) < len(evaluated):
        return None
    if isinstance(node, ast.FormattedValue):
        return None if node.format_spec else parts[0]
    operator = node.op if isinstance(node, ast.BinOp) else None
    if isinstance(node, ast.JoinedStr) or isinstance(operator, ast.Add):
        return "".join(parts)
    if isinstance(operator, ast.Div) or called_name(node) in ("join", *_SAME_PATH):
        return os.path.join(*parts)
    return None
