"""Cards and trees as a notebook's outputs, under the names that the notebook knows them by."""

from dataclasses import replace
from typing import Any

from nbtensor.core.tensor import Tensor
from nbtensor.display import guard
from nbtensor.display.card import Subject, card_html, subject_of
from nbtensor.display.card.sources import as_source, values_text
from nbtensor.display.options import options
from nbtensor.display.tree import holds_arrays, is_module, tree_html
from nbtensor.jupyter.shell import name_of, owner_name
from nbtensor.nn.module import Module


def tensor_bundle(tensor: Tensor) -> dict[str, str]:
    """The MIME bundle of a tensor: its text and its card."""
    return guard.bundle("a tensor's card", repr(tensor), lambda: _card(tensor))


def module_bundle(module: Module) -> dict[str, str]:
    """The MIME bundle of a module: its text and its tree."""
    return guard.bundle("a module's tree", repr(module), lambda: _tree(module))


def foreign_html(value: object) -> str | None:
    """The card or the tree of what cannot draw itself; None if it is to look as it always did."""
    return guard.attempt("a card", lambda: _card(value) or _tree(value))


def device_array_text(array: Any) -> str:
    """The text of a CuPy array. Its own `repr` would copy all of it to print the corners."""
    values = values_text(as_source(array), separator=", ", prefix="array(")
    return f"array({values}, shape={array.shape}, dtype={array.dtype})"


def named_subject(value: object) -> Subject | None:
    """The description of an array, with its name and that of the array that it is a view of."""
    subject = subject_of(value)
    if subject is None:
        return None
    owner = owner_name(subject.buffer) if subject.memory == "view" else None
    return replace(
        subject,
        name=name_of(value) or subject.name,
        memory=f"view of {owner}" if owner else subject.memory,
    )


def _card(value: object) -> str | None:
    subject = named_subject(value) if options.cards else None
    return None if subject is None else card_html(subject.card())


def _tree(value: object) -> str | None:
    if options.trees and (is_module(value) or holds_arrays(value)):
        return tree_html(value, name_of(value) or "")
    return None
