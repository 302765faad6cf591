"""Making `import mxnet` give `nbtensor.mx`: the same module objects under a second name.

Only this file changes anything outside the package, and only once `install()` is called. Old
programs cannot run unchanged without either change: a finder in `sys.meta_path`, and a function in
`IPython.display` that the MXNet books call and IPython 9 removed.
"""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGE = "nbtensor.mx"
# MXNet's packages gather their names from these files. Here such a name means the package itself,
# unless there is a module of that name too.
_FILES = {
    "mxnet.gluon": "block parameter trainer",
    "mxnet.gluon.data": "dataloader dataset sampler",
    "mxnet.gluon.data.vision": "datasets",
    "mxnet.gluon.nn": "activations basic_layers conv_layers",
    "mxnet.gluon.rnn": "rnn_cell rnn_layer",
    "mxnet.image": "detection image",
    "mxnet.io": "io",
    "mxnet.ndarray": "ndarray op utils",
    "mxnet.numpy": "multiarray",
    "mxnet.optimizer": "optimizer",
}


def _resolve(name: str) -> ModuleType | None:
    """Our module for one of MXNet's names."""
    above, _, last = name.rpartition(".")
    if not above:
        return import_module(_PACKAGE)
    parent = import_module(above)
    found = getattr(parent, last, None)
    if isinstance(found, ModuleType) and found.__name__.startswith(_PACKAGE):
        return found
    own_name = f"{parent.__name__}.{last}"
    try:
        return import_module(own_name)
    except ModuleNotFoundError as error:
        if error.name != own_name:
            raise
    return parent if last in _FILES.get(above, "").split() else None


def set_matplotlib_formats(*formats: str, **kwargs: Any) -> None:
    """Choose the formats of inline figures, such as "svg"."""
    from matplotlib_inline import backend_inline

    backend_inline.set_matplotlib_formats(*formats, **kwargs)


def _patch_ipython() -> None:
    """Give `IPython.display`, if it is loaded, the function that IPython 9 removed."""
    display = sys.modules.get("IPython.display")
    if display is not None and not hasattr(display, "set_matplotlib_formats"):
        vars(display)["set_matplotlib_formats"] = set_matplotlib_formats


class _Aliases(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "mxnet" or _resolve(name) is None:
            return None
        return ModuleSpec(name, self, origin=_PACKAGE)

    def exec_module(self, module: ModuleType) -> None:
        # Python hands out whatever stands in sys.modules afterwards. Returning ours from
        # `create_module` would instead overwrite its __spec__.
        name = module.__name__
        _patch_ipython()  # a script may load IPython only after `install()`
        ours = sys.modules[name] = _resolve(name) or module
        if name in _FILES:
            vars(ours).setdefault("__path__", [])  # only a package is asked for submodules


_ALIASES = _Aliases()


def _forget() -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] == "mxnet"]:
        del sys.modules[name]


def install() -> None:
    """Make `import mxnet` and its submodules give `nbtensor.mx`, in this process, from now on.

    It comes before any MXNet that is installed. No file changes, and a second call does nothing.
    """
    _patch_ipython()
    if _ALIASES not in sys.meta_path:
        _forget()  # a failed import of MXNet leaves half of its modules behind
        sys.meta_path.insert(0, _ALIASES)


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext nbtensor.mx` is `install()`."""
    install()


def unload_ipython_extension(shell: Any) -> None:
    """Let `import mxnet` mean what it did before."""
    if _ALIASES in sys.meta_path:
        sys.meta_path.remove(_ALIASES)
        _forget()
