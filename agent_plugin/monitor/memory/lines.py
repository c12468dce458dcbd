"""Finds the line of the script that adds to a variable."""

import ast

from agent_plugin.monitor import messages, sources
from elasticboard.events import Frame

EXPLAINED_SHARE = 0.25  # of the growth, which a variable's new items must account for
_ADDING = ("append", "appendleft", "extend", "insert", "add", "update", "setdefault", "put")


def likeliest(holders: list[messages.Holder], per_step: float, on_gpu: bool) -> messages.Holder | None:
    """Returns the variable whose new items explain the growth, or else one that keeps autograd's graphs."""
    largest = max(holders, key=lambda item: item.gpu_bytes if on_gpu else item.host_bytes, default=None)
    if largest and (largest.gpu_bytes if on_gpu else largest.host_bytes) >= EXPLAINED_SHARE * per_step:
        return largest
    return next((holder for holder in holders if holder.keeps_graphs), None)


def _name_of(node: ast.expr) -> str:
    """Returns `history` for `history`, `self.history` and `history["loss"]`."""
    while isinstance(node, ast.Subscript):
        node = node.value
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def _adds_to(node: ast.AST, name: str) -> bool:
    match node:
        case ast.Call(func=ast.Attribute(value=owner, attr=method)):
            return method in _ADDING and _name_of(owner) == name
        case ast.AugAssign(target=target):
            return _name_of(target) == name
        case ast.Assign(targets=[ast.Subscript() as target]):
            return _name_of(target) == name
        case ast.Assign(targets=[target], value=ast.BinOp() as value) if _name_of(target) == name:
            return any(isinstance(part, ast.expr) and _name_of(part) == name for part in ast.walk(value))
    return False


def _function_at(tree: ast.AST, line: int) -> str:
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    around = [node.name for node in functions if node.lineno <= line <= (node.end_lineno or 0)]
    return around[-1] if around else "<module>"


def adding_line(holder: messages.Holder) -> Frame | None:
    """Returns the line that adds to the variable, from the first of its files in which just one does."""
    for file in holder.files:
        tree = sources.syntax_tree(file)
        adding = (node for node in ast.walk(tree) if isinstance(node, ast.expr | ast.stmt))
        lines = {node.lineno for node in adding if _adds_to(node, holder.name)}
        if len(lines) == 1:
            [line] = lines
            return sources.with_source(Frame(file, line, _function_at(tree, line), user=True))
        if lines:
            break
    return None
