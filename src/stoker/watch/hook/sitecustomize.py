"""Starts Stoker's hook in a Python that `stoker watch` runs, and then gives way to that Python's own sitecustomize."""

import importlib
import os
import sys

try:  # noqa: SIM105 (this file imports as little as it can, in any Python)
    importlib.import_module("_stoker_hook").install()
except Exception:
    pass

sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
_ours = sys.modules.pop("sitecustomize")
try:
    importlib.import_module("sitecustomize")
except ImportError as error:
    sys.modules["sitecustomize"] = _ours
    if getattr(error, "name", "sitecustomize") not in ("sitecustomize", None):
        raise
