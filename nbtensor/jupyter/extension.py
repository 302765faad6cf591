"""`%load_ext nbtensor`: cards for arrays that cannot draw themselves. Tensors need no extension."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor.display import guard
from nbtensor.jupyter import magics
from nbtensor.jupyter.card import device_array_text, named_card
from nbtensor.jupyter.tree import named_tree

Printer = Callable[..., Any]

# Types go by name, so that no library is imported. JAX has moved its class between releases.
_DRAWN = (
    "numpy.ndarray",
    "cupy.ndarray",
    "torch.Tensor",
    "torch.nn.modules.module.Module",
    "jaxlib._jax.ArrayImpl",
    "jaxlib.xla_extension.ArrayImpl",
    "builtins.list",
    "builtins.tuple",
    "builtins.dict",
)


class _Ours:
    """One of IPython's printers for a type. It remembers the one that it displaced."""

    def __init__(self, displaced: Printer | None) -> None:
        self.displaced = displaced


class _HtmlPrinter(_Ours):
    def __call__(self, value: Any) -> Any:
        # IPython stops looking once it has found a printer, so do what it would have done.
        draws_itself = hasattr(type(value), "_repr_html_")
        if not draws_itself and (markup := _card_or_tree(value)):
            return markup
        if self.displaced:
            return self.displaced(value)
        return value._repr_html_() if draws_itself else None


class _TextPrinter(_Ours):
    def __call__(self, array: Any, page: Any, cycle: bool) -> None:
        if self.displaced:
            return self.displaced(array, page, cycle)
        is_long = array.size > np.get_printoptions()["threshold"]
        text = guard.attempt("the corners", lambda: device_array_text(array)) if is_long else None
        return page.text(text or repr(array))


_PRINTERS: list[tuple[str, str, type[_Ours]]] = [
    *(("text/html", name, _HtmlPrinter) for name in _DRAWN),
    ("text/plain", "cupy.ndarray", _TextPrinter),
]


def load_ipython_extension(shell: Any) -> None:
    """Show other libraries' arrays as cards. Loading twice changes nothing."""
    for mime, name, kind in _PRINTERS:
        formatter = shell.display_formatter.formatters[mime]
        current = formatter.pop(name, None)
        formatter.for_type(name, current if isinstance(current, _Ours) else kind(current))

    def graph(line: str, cell: str) -> Any:
        """Run the cell with its values kept, and explore the graph of what it computed."""
        from nbtensor.jupyter.explorer.show import run_cell

        return run_cell(shell, line, cell)

    shell.register_magic_function(graph, "cell")
    magics.install(shell)


def unload_ipython_extension(shell: Any) -> None:
    """Put back what loading replaced, unless another extension has replaced ours since."""
    magics.remove(shell)
    table = shell.magics_manager.magics["cell"]
    if getattr(table.get("graph"), "__module__", None) == __name__:
        del table["graph"]
    for mime, name, _ in _PRINTERS:
        formatter = shell.display_formatter.formatters[mime]
        # IPython files a printer under the type's name until it first meets the type.
        for printers in (formatter.type_printers, formatter.deferred_printers):
            for key, printer in list(printers.items()):
                if isinstance(printer, _Ours) and _path(key) == name:
                    del printers[key]
                    if printer.displaced:
                        printers[key] = printer.displaced


def _card_or_tree(value: object) -> str | None:
    return guard.attempt("a card", lambda: named_card(value) or named_tree(value))


def _path(key: type | tuple[str, str]) -> str:
    return ".".join(key if isinstance(key, tuple) else (key.__module__, key.__name__))
