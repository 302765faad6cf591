"""An IPython shell in this process, which keeps what it would have shown."""

from contextlib import contextmanager

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from nbtensor.core import shape_warnings


class Notebook:
    def __init__(self, shell):
        self.shell = shell
        self.shown, self.tracebacks = [], []
        shell.kernel = None  # as in Jupyter, where a warning can be a card
        shell.display_pub.publish = lambda data, *_, **__: self.shown.append(data)
        shell._showtraceback = lambda kind, error, lines: self.tracebacks.append("\n".join(lines))

    def run(self, cell):
        """The error of the cell, if it has one."""
        self.shown.clear()
        return self.shell.run_cell(cell, store_history=True).error_in_exec

    def text(self, cell):
        """The text of the one output that the cell displays."""
        self.run(cell)
        (bundle,) = self.shown
        return bundle["text/plain"]


@contextmanager
def opened(folder):
    config = Config({"HistoryManager": {"enabled": False}, "InteractiveShell": {"xmode": "Plain"}})
    shell = InteractiveShell.instance(config=config, ipython_dir=str(folder))
    notebook = Notebook(shell)
    shape_warnings.switch(True)
    notebook.run(
        "%load_ext nbtensor\nimport numpy as np, nbtensor as nbt\nfrom nbtensor import nn, ones"
    )
    try:
        yield notebook
    finally:
        shell.run_cell("%unload_ext nbtensor")
        shell.cleanup()
        InteractiveShell.clear_instance()
