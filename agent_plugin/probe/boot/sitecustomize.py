"""Loads the probe into every Python that has this folder on its path, then steps aside.

The worker's Python may be another than the agent's, so the probe is loaded by path.
"""

import importlib.util
import os
import sys

_boot = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _boot]

try:
    _folder = os.path.dirname(_boot)
    _spec = importlib.util.spec_from_file_location(
        "_elasticboard_probe", os.path.join(_folder, "__init__.py"), submodule_search_locations=[_folder]
    )
    if _spec and _spec.loader:
        sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
        _spec.loader.exec_module(sys.modules[_spec.name])
        sys.modules[_spec.name].install()
except Exception as _error:  # watching must not harm training
    sys.stderr.write("[elasticboard] The probe is off in this process: " + repr(_error) + "\n")

# The sitecustomize that would have run without this one takes its place.
_this = sys.modules.pop("sitecustomize", None)
try:
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
finally:
    if _this:
        sys.modules.setdefault("sitecustomize", _this)
