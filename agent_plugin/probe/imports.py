"""Runs a function as soon as a module has been imported, without importing it."""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

from .channel import Channel
from .wrapping import Finish, observed

if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec


class AfterImport:
    """A finder for `sys.meta_path` that finds nothing itself."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._hooks: defaultdict[str, list[Callable[[ModuleType], None]]] = defaultdict(list)
        self._searching: set[str] = set()

    def install(self) -> None:
        sys.meta_path.insert(0, self)

    def add(self, name: str, hook: Callable[[ModuleType], None]) -> None:
        self._hooks[name].append(hook)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> "ModuleSpec | None":
        if name not in self._hooks or name in self._searching or name in sys.modules:
            return None
        self._searching.add(name)  # another finder of this kind would ask this one back
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._searching.discard(name)
        if spec and spec.loader and hasattr(spec.loader, "exec_module"):
            execute = observed(spec.loader.exec_module, self._executing, self._channel, "an import")
            spec.loader.exec_module = execute  # type: ignore[method-assign]
        return spec

    def _executing(self, module: ModuleType) -> Finish:
        def finish(_: object, error: BaseException | None) -> None:
            for hook in () if error else self._hooks.pop(module.__name__, ()):
                hook(module)

        return finish
