"""The kernel's second extension: `import mxnet` gives `nbtensor.mx` unless a real MXNet works.

Nothing is looked for, and nothing loaded, until a cell imports that name.
"""

import sys
import warnings
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Fallback(MetaPathFinder, Loader):
    def __init__(self) -> None:
        self._trying = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == "mxnet" and not self._trying else None

    def exec_module(self, module: ModuleType) -> None:
        # Python hands out whatever stands in sys.modules afterwards.
        del sys.modules["mxnet"]
        self._trying = True
        try:
            if not _real_one_imports():
                from nbtensor.mx.importing import install

                install()
                import_module("mxnet")
        finally:
            self._trying = False


def _real_one_imports() -> bool:
    try:
        # A folder of that name with no code in it imports too, but has no file.
        return getattr(import_module("mxnet"), "__file__", None) is not None
    except Exception as error:
        if not (isinstance(error, ModuleNotFoundError) and error.name == "mxnet"):
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            warnings.warn(
                f"The installed MXNet fails to import ({reason}), so nbtensor.mx stands in for it.",
                stacklevel=3,
            )
        return False


_FALLBACK = _Fallback()


def load_ipython_extension(shell: Any) -> None:
    """Stand by for `import mxnet`."""
    if _FALLBACK not in sys.meta_path:
        sys.meta_path.insert(0, _FALLBACK)


def unload_ipython_extension(shell: Any) -> None:
    """Stop standing by."""
    if _FALLBACK in sys.meta_path:
        sys.meta_path.remove(_FALLBACK)
