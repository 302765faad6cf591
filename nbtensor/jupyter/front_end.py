"""Where a widget cannot take a static picture over, the output has to be the widget itself.

Colab puts outputs in frames of their own, and builds a widget only in the frame that displays it.
VS Code loads widgets for the outputs that name one, and marimo gives each its own shadow root.
"""

import sys
from typing import TYPE_CHECKING, Any

from nbtensor.jupyter import channel
from nbtensor.jupyter.shell import in_marimo, running_shell, user_namespace

if TYPE_CHECKING:
    from nbtensor.jupyter.widgets import ViewWidget

# As `_repr_mimebundle_` returns it: the data, or the data and its metadata.
Bundle = dict[str, Any] | tuple[dict[str, Any], dict[str, Any]]


def needs_widget() -> bool:
    in_colab = type(running_shell()).__module__.startswith("google.colab")
    # VS Code sets the variable in the kernels that it starts, and names a cell by its address.
    in_vs_code = "__vsc_ipynb_file__" in user_namespace()
    in_vs_code |= str(channel.running_cell()).startswith("vscode-notebook-cell:")
    return in_colab or in_vs_code or in_marimo()


def output(picture: dict[str, str], widget: "ViewWidget | None") -> Bundle:
    """The picture alone, unless its widget has no host to take over."""
    return picture if widget is None or widget.host else with_widget(picture, widget)


def with_widget(picture: dict[str, str], widget: "ViewWidget") -> tuple[dict[str, Any], Any]:
    """A bundle that shows the widget, and the picture wherever the widget is no longer known."""
    data, metadata = widget._repr_mimebundle_() or ({}, {})  # Colab needs the metadata
    return data | picture, metadata


def append_in_marimo(widget: "ViewWidget") -> None:
    sys.modules["marimo"].output.append(widget)
