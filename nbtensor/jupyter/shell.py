"""The IPython shell that is running, if any. Asking never imports IPython."""

import sys
from typing import Any


def running_shell() -> Any:
    """None in plain Python."""
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


def in_notebook() -> bool:
    """A terminal's IPython has no kernel."""
    return hasattr(running_shell(), "kernel")
