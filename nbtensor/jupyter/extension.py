"""`%load_ext nbtensor`: cards for arrays that cannot draw themselves. Tensors need no extension."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor.jupyter.cards import ndarray_html

# Other subclasses mean more than their numbers (a mask, a unit), which a card would leave out.
_PLAIN_ARRAYS = (np.ndarray, np.memmap, np.matrix)


class _ArrayPrinter:
    """IPython's HTML printer for arrays. It remembers the one that it displaced."""

    def __init__(self, displaced: Callable[[Any], Any] | None) -> None:
        self.displaced = displaced

    def __call__(self, array: Any) -> Any:
        if type(array) in _PLAIN_ARRAYS and (card := ndarray_html(array)):
            return card
        # IPython stops looking once it has found a printer, so do what it would have done.
        if self.displaced:
            return self.displaced(array)
        return array._repr_html_() if hasattr(type(array), "_repr_html_") else None


def load_ipython_extension(shell: Any) -> None:
    """Show NumPy arrays as cards. Loading twice changes nothing."""
    formatter = shell.display_formatter.formatters["text/html"]
    current = formatter.pop(np.ndarray, None)
    printer = current if isinstance(current, _ArrayPrinter) else _ArrayPrinter(current)
    formatter.for_type(np.ndarray, printer)


def unload_ipython_extension(shell: Any) -> None:
    """Put back what loading replaced, unless another extension has replaced ours since."""
    formatter = shell.display_formatter.formatters["text/html"]
    current = formatter.type_printers.get(np.ndarray)
    if isinstance(current, _ArrayPrinter):
        formatter.pop(np.ndarray)
        if current.displaced:
            formatter.for_type(np.ndarray, current.displaced)
