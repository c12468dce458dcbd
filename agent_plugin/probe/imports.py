"""Run a function as soon as a module has been imported, without importing it."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


class AfterImport:
    """A finder for `sys.meta_path` that finds nothing itself."""

    def __init__(self, hooks: dict[str, Callable[[ModuleType], None]]) -> None:
        self._hooks = hooks
        self._searching: set[str] = set()

    def install(self) -> None:
        sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._hooks or name in self._searching or name in sys.modules:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec is None or not hasattr(spec.loader, "exec_module"):
            return None
        execute = spec.loader.exec_module  # type: ignore[union-attr]

        def execute_then_hook(module: ModuleType) -> None:
            execute(module)
            if hook := self._hooks.pop(module.__name__, None):
                hook(module)

        spec.loader.exec_module = execute_then_hook  # type: ignore[union-attr, method-assign]
        return spec
