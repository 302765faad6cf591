"""Calling a model with other weights, which makes it a function of them."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from nbtensor.arrays.creation import asarray
from nbtensor.core.nests import leaves_of, map_leaves
from nbtensor.core.tensor import Tensor, assemble
from nbtensor.graph.errors import ShapeError
from nbtensor.nn.module import Module


def functional_call(
    model: Module, weights: Mapping[str, Any], /, *inputs: Any, **options: Any
) -> Any:
    """`model(*inputs, **options)`, with `weights` in place of its own parameters and buffers.

    Gradients flow to `weights`, so `grad` and `vmap` can work on a model. A layer that updates a
    buffer writes to the tensor that was given for it. Afterwards the model is as it was.

    Args:
        model: No other thread may use it during the call.
        weights: Tensors by their names in `state_dict`. The model keeps any that are left out.
    """
    if not isinstance(model, Module) or not isinstance(weights, Mapping):
        raise TypeError(
            f"functional_call takes a module and a dict, but got a {type(model).__name__} and a "
            f"{type(weights).__name__}. Pass model, dict(model.named_parameters()), x."
        )
    if len(inputs) == 1 and type(inputs[0]) is tuple and len(inputs[0]) == 1:
        raise TypeError(  # a layer would stack it, and give its result one more axis
            "functional_call takes the inputs one by one, but got a tuple that holds one. Write "
            "functional_call(model, weights, x). If the model takes such a tuple, pass it by name."
        )
    replacements = _replacements(model, weights)

    def unlinked(nest: Any) -> Any:
        """A weight that goes in or comes out keeps the values that it has now."""
        if not any(isinstance(x, Tensor) and x in replacements for x in leaves_of(nest)):
            return nest
        return map_leaves(
            lambda x: _alias(x) if isinstance(x, Tensor) and x in replacements else x, nest
        )

    inputs, options = unlinked(inputs), unlinked(options)
    before = {own: _alias(own) for own in replacements}
    try:
        # The objects stay, so this also reaches weights that are tied, or held in lists and hooks.
        _point(replacements)
        return unlinked(model(*inputs, **options))
    finally:
        _point(before)


def _replacements(model: Module, weights: Mapping[str, Any]) -> dict[Tensor, Tensor]:
    """What takes the place of each of the model's tensors."""
    known = model._named_tensors(unsaved=True)
    names: dict[Tensor, str] = {}
    replacements = {}
    for name, value in weights.items():
        if (own := known.get(name)) is None:
            close = get_close_matches(str(name), known) or list(known)[:8]
            raise ValueError(
                f"functional_call: {type(model).__name__} has no parameter or buffer {name!r}. "
                f"Use the names in its state_dict(), such as {close}."
            )
        x = asarray(value) if isinstance(value, Tensor) else asarray(value, own.dtype)
        if x.shape != own.shape:
            raise ShapeError(
                f"functional_call: {name} has shape {x.shape}, but the model's has {own.shape}. "
                "For a stack of weights, call this inside nbt.vmap."
            )
        if (other := names.setdefault(own, name)) != name and weights[other] is not value:
            raise ValueError(
                f"functional_call: {other} and {name} are one tensor in the model. Give only one "
                "of them, as dict(model.named_parameters()) does."
            )
        replacements[own] = _alias(x)
    return replacements


def _alias(x: Tensor) -> Tensor:
    return assemble(x._storage, x._step, x._data)


def _point(targets: dict[Tensor, Tensor]) -> None:
    for own, x in targets.items():
        own._storage, own._step, own._data = x._storage, x._step, x._data
