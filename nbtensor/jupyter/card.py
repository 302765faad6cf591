"""A card as a notebook's output, under the name that the notebook knows its array by."""

from dataclasses import replace
from typing import Any

from nbtensor.core.tensor import Tensor
from nbtensor.display import guard
from nbtensor.display.card import Subject, card_html, subject_of
from nbtensor.display.card.sources import as_source, values_text
from nbtensor.display.options import options
from nbtensor.jupyter.shell import name_of, owner_name


def tensor_bundle(tensor: Tensor) -> dict[str, str]:
    """The MIME bundle of a tensor: its text and its card."""
    return guard.bundle("a tensor's card", repr(tensor), lambda: named_card(tensor))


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


def named_card(value: object) -> str | None:
    """None unless `value` is shown as a card."""
    subject = named_subject(value) if options.cards else None
    return None if subject is None else card_html(subject.card())
