"""`from_torch`. Unlike the files behind it, this one can be imported without PyTorch."""

import sys
from typing import Any

from nbtensor.nn.module import Module


def from_torch(model: Any, /, *example: Any, **keyword_example: Any) -> Module:
    """A PyTorch model as an `nn.Module`, with copies of its weights under the same names.

    It takes the same arguments, and has the same layers, to probe, replace, train or save. It is
    translated now for the example's shapes, and again when it first meets others. A layer that is
    in eval mode is pinned to that. If the model cannot be translated, `CompileError` says why, and
    names every op that has no rule.

    Args:
        model: A `torch.nn.Module`. It is left as it is, and kept for those later translations.
        example: Arguments for one call, as tensors of either library or as arrays.
    """
    torch: Any = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        raise TypeError(f"from_torch: got a {type(model).__name__}. Pass a torch.nn.Module.")
    if not (example or keyword_example):
        raise TypeError("from_torch needs an example of the input, as in from_torch(model, x).")
    from nbtensor.pytorch.translation.module import translated

    return translated(model, example, keyword_example)
