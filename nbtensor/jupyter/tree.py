"""A tree as a notebook's output, under the name that the notebook knows it by."""

from nbtensor.display import guard
from nbtensor.display.options import options
from nbtensor.display.tree import holds_arrays, is_module, tree_html
from nbtensor.jupyter.shell import name_of
from nbtensor.nn.module import Module


def module_bundle(module: Module) -> dict[str, str]:
    """The MIME bundle of a module: its text and its tree."""
    return guard.bundle("a module's tree", repr(module), lambda: named_tree(module))


def named_tree(value: object) -> str | None:
    """None unless `value` is shown as a tree."""
    if options.trees and (is_module(value) or holds_arrays(value)):
        return tree_html(value, name_of(value) or "")
    return None
