"""Loads the probe into every Python that has this folder on its path.

The worker's Python may be another than the agent's, so the probe is loaded by path.
"""

import os
import sys

_PACKAGE = "_elasticboard_probe"


def _load_probe(folder: str) -> None:
    import importlib.util

    spec = importlib.util.spec_from_file_location(
        _PACKAGE, os.path.join(folder, "__init__.py"), submodule_search_locations=[folder]
    )
    if spec and spec.loader:
        sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[_PACKAGE])
        sys.modules[_PACKAGE].install()


def _hide_imports(names: set[str]) -> None:
    """Makes these modules the probe's private copies, so that a script's own `json.py` still loads.

    For the same reason the probe imports nothing later on, except what torch has already imported.
    """
    for name in names:
        if name != _PACKAGE and name not in sys.builtin_module_names and not name.startswith("encodings."):
            del sys.modules[name]


_boot = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _boot]
_imported = set(sys.modules)
try:
    _load_probe(os.path.dirname(_boot))
except Exception as _error:  # watching must not harm training
    sys.stderr.write("[elasticboard] The probe is off in this process: " + repr(_error) + "\n")
_hide_imports(sys.modules.keys() - _imported)

# The sitecustomize that would have run without this one takes its place.
_this = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as _error:
    if _error.name != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _this)
