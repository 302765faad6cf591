"""Drawing shape errors and warnings in a notebook. The traceback is left as it is.

IPython has no event for warnings, and its event for errors comes after the traceback. So while the
extension is loaded, this file, and no other, replaces `warnings.showwarning` and the shell's
`showtraceback`. Both go on to the function that was there before, and unloading puts that one back.
"""

import sys
import warnings
from collections.abc import Callable
from typing import Any

from nbtensor.debug.foreign import has_pytorch
from nbtensor.display import guard
from nbtensor.graph.errors import ShapeWarning
from nbtensor.graph.source import cell_numbers

_BROADCASTS = "Using a target size"  # how PyTorch warns of a loss that broadcasts


class Explainer:
    """Puts a card before a failed cell's traceback, and shows a `ShapeWarning` as one."""

    def __init__(self, shell: Any) -> None:
        self.draws = True
        self._shell = shell
        self._displaced = warnings.showwarning
        self._traceback = shell.showtraceback
        self._is_drawn = False  # the error of the running cell
        shell.events.register("post_run_cell", self._after_cell)
        # In a terminal a card would go to stdout, and code that prints cannot be compiled.
        if hasattr(shell, "kernel"):
            warnings.showwarning = self._show_warning
            shell.showtraceback = self._show_traceback  # in a terminal, the last lines are in sight

    def remove(self) -> None:
        self.draws = False  # whoever has wrapped our function since will go on calling it
        self._shell.events.unregister("post_run_cell", self._after_cell)
        if warnings.showwarning == self._show_warning:
            warnings.showwarning = self._displaced
        if self._shell.showtraceback == self._show_traceback:
            self._shell.showtraceback = self._traceback

    def _show_traceback(self, exc_tuple: Any = None, *args: Any, **options: Any) -> Any:
        if options.get("running_compiled_code"):  # and not `%tb`, or a widget's callback
            self._is_drawn = self._show_error((exc_tuple or sys.exc_info())[1])
        return self._traceback(exc_tuple, *args, **options)

    def _after_cell(self, result: Any) -> None:
        was_drawn, self._is_drawn = self._is_drawn, False
        if not was_drawn:
            self._show_error(getattr(result, "error_in_exec", None))

    def _show_error(self, error: BaseException | None) -> bool:
        kinds = ValueError, RuntimeError, TypeError, ShapeWarning
        if self.draws and isinstance(error, (*kinds, IndexError) if has_pytorch() else kinds):
            from nbtensor.display.mistakes import explain_error

            return self._show(lambda cells: explain_error(error, cells))
        return False

    def _show_warning(self, message: Any, *where: Any, **options: Any) -> None:
        if self.draws and isinstance(message, ShapeWarning):
            from nbtensor.display.mistakes import explain_warning

            if self._show(lambda cells: explain_warning(message, sys._getframe(), cells)):
                return
        elif self.draws and isinstance(message, Warning) and str(message).startswith(_BROADCASTS):
            from nbtensor.display.mistakes import explain_pytorch_warning

            if self._show(lambda cells: explain_pytorch_warning(message, sys._getframe(), cells)):
                return
        self._displaced(message, *where, **options)

    def _show(self, explain: Callable[[list[str]], Any]) -> bool:
        from nbtensor.display.mistakes import mistake_html, mistake_text

        def draw() -> dict[str, str] | None:
            numbers = cell_numbers()
            mistake = explain(sorted(numbers, key=numbers.__getitem__))
            if mistake is None:
                return None
            text = mistake_text(mistake, max(numbers.values(), default=None))
            return {"text/plain": text, "text/html": mistake_html(mistake)}

        bundle = guard.attempt("a shape mistake", draw)
        if bundle is not None:
            self._shell.display_pub.publish(bundle)
        return bundle is not None
