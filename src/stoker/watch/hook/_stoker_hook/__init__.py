"""Runs inside the user's own Python, from 3.8 on, and needs only the standard library.

It does nothing until a data loader's module is imported. Whatever goes wrong in it, the user's code goes on.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # to import typing would slow the start of every Python
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

FOLDER_VARIABLE = "STOKER_WATCH_FOLDER"
PATCHES = {"torch.utils.data.dataloader": "pytorch", "tensorflow.python.data.ops.iterator_ops": "tf_data"}

faults: list[str] = []  # after one, the hook does nothing more


def _is_from_a_signal_handler(error: BaseException) -> bool:
    import signal
    import traceback

    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def safely(function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns the function's result, or None once the hook has had a fault."""
    if faults:
        return None
    try:
        return function(*arguments)
    except Exception as error:
        if _is_from_a_signal_handler(error):  # which is the user's, and ran in the middle of ours
            raise
        faults.append(f"{type(error).__name__} in {function.__name__}")  # its text might quote a secret
        return None


def _patch(module: Any) -> None:
    __import__(f"{__name__}.{PATCHES[module.__name__]}", fromlist=["patch"]).patch(module)


class _AfterImport:
    def _spec(self, name: str, path: Any, target: Any) -> Any:
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        run = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            run(module)
            if module.__name__ == name:
                safely(_patch, module)

        spec.loader.exec_module = exec_module
        return spec

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        return safely(self._spec, name, path, target) if name in PATCHES else None


def install() -> None:
    if FOLDER_VARIABLE in os.environ:
        sys.meta_path.insert(0, _AfterImport())
