"""Arrays from NumPy values, as loaders, iterators and image functions make them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.arrays.creation import asarray
from nbtensor.mx.arrays import BaseArray, array_kind
from nbtensor.mx.context import Context, as_context, device_of


def from_numpy(values: NDArray[Any], ctx: Context | None = None) -> Any:
    """An array of the kind in use, which keeps the dtype and takes over the memory of `values`."""
    return _made(array_kind(), values, as_context(ctx))


def like(model: BaseArray, values: NDArray[Any]) -> Any:
    """The same, but of the kind and in the context of an operator's input."""
    return _made(type(model), values, model._ctx._of_results)


def _made(kind: type[BaseArray], values: NDArray[Any], ctx: Context) -> BaseArray:
    return kind._wrap(
        asarray(np.require(values, requirements=["C", "W"]), device=device_of(ctx)), ctx
    )


def delivered(result: Any, out: Any) -> Any:
    """An operator's result, by way of its `out=` argument if it was given one."""
    return result if out is None else result.copyto(out)
