"""Things that hold arrays, as trees that fold: lists, tuples and dicts, and modules."""

from nbtensor.display.tree.layout import tree_html
from nbtensor.display.tree.outline import holds_arrays, is_module

__all__ = ["holds_arrays", "is_module", "tree_html"]
