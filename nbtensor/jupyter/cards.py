"""Cards for the notebook. Each kind of array has one adapter here that describes it as a `Card`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.arrays.tensor import Tensor
from nbtensor.display import guard
from nbtensor.display.card import Card, card_html, is_numeric, summarise
from nbtensor.graph.devices import CPU, move
from nbtensor.jupyter.names import named_tensors, user_namespace, variables


def tensor_bundle(tensor: Tensor) -> dict[str, str]:
    """The MIME bundle of a tensor: its text and its card."""
    return guard.bundle("a tensor's card", repr(tensor), lambda: card_html(_tensor_card(tensor)))


def ndarray_html(array: NDArray[Any]) -> str | None:
    """The card of a NumPy array; None if it holds strings, dates, records or objects."""
    if not is_numeric(array):
        return None
    return guard.attempt("an array's card", lambda: card_html(_ndarray_card(array)))


def _tensor_card(tensor: Tensor) -> Card:
    data, gradient = tensor._data, tensor.grad
    attached = tensor._cell.attached and tensor._step is None  # a view has no .grad of its own
    return Card(
        name=_tensor_name(tensor),
        shape=tensor.shape,
        dtype=str(tensor.dtype),
        device=str(tensor.device),
        nbytes=None if data is None else tensor.nbytes,
        values=None if data is None else summarise(move(data, CPU), images=not attached),
        attached=attached,
        gradient=None if gradient is None else summarise(move(gradient._data, CPU), images=False),
        recorded=tensor.requires_grad and not tensor._cell.attached,
    )


def _ndarray_card(array: NDArray[Any]) -> Card:
    held = variables(user_namespace(), np.ndarray)
    return Card(
        name=next((name for name, value in held if value is array), "ndarray"),
        shape=array.shape,
        dtype=str(array.dtype),
        device="cpu",
        nbytes=array.nbytes,
        values=summarise(np.asarray(array)),
    )


def _tensor_name(tensor: Tensor) -> str:
    named = list(named_tensors(user_namespace()))
    names = [name for name, x in named if x is tensor]
    names += [f"{name}.grad" for name, x in named if x.grad is tensor]
    return names[0] if names else type(tensor).__name__
