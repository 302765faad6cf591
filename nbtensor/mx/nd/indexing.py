"""x[key] for an `NDArray`: NumPy's rules, except as to scalars, views and float indices."""

from typing import Any

import numpy as np

from nbtensor.arrays.creation import asarray
from nbtensor.core.tensor import Tensor, view
from nbtensor.graph.dtypes import int64
from nbtensor.graph.errors import ShapeError
from nbtensor.mx.arrays import BaseArray
from nbtensor.mx.base import MXNetValueError, translated
from nbtensor.ops.slicing import index

_ALL = slice(None)


def _part(x: Tensor, part: Any) -> Any:
    """Every array in a key holds positions, whatever its dtype: none is a mask."""
    if isinstance(part, BaseArray | Tensor | np.ndarray | list | tuple | range):
        if isinstance(part, list | tuple):
            part = [each.asscalar() if isinstance(each, BaseArray) else each for each in part]
        return asarray(part).astype(int64, copy=False).to(x.device)
    if isinstance(part, float | str | np.floating):
        raise ValueError(f"An NDArray cannot be indexed by {part!r}. Convert it with int(...).")
    return part


def _parts(x: Tensor, key: Any) -> tuple[Any, ...]:
    return tuple([_part(x, part) for part in (key if type(key) is tuple else (key,))])


def read(x: Tensor, key: Any) -> Tensor:
    """A view if the part lies in one piece in memory; otherwise a copy."""
    shape = x.shape
    if type(key) is slice and key == _ALL:
        return x
    if type(key) is int and len(shape) > 1:  # a row, as in every loop over an array
        return view(x, index, {"key": (key, *[_ALL] * (len(shape) - 1))})
    parts = _parts(x, key)
    if len(parts) == len(shape) and all(isinstance(part, int | np.integer) for part in parts):
        return view(x, index, {"key": (*map(int, parts), None)})
    part = x[parts]
    if part._step is None or _in_one_piece(part):
        return part if part.shape else part.reshape(1)
    return part.copy()


def _in_one_piece(part: Tensor) -> bool:
    if part._data is not None:
        return bool(part._data.flags.c_contiguous)
    # With no memory to look at: whole axes on the right, then one range, then single places.
    step = part._step
    if step is None or step.op is not index:
        return False
    whole = part._node().inputs[0].shape
    key = [each for each in step.attrs["key"] if each is not None]
    cuts = [range(n)[k] if type(k) is slice else range(1) for k, n in zip(key, whole, strict=True)]
    while cuts and cuts[-1] == range(whole[len(cuts) - 1]):
        cuts.pop()
    return all(len(cut) == 1 for cut in cuts[:-1]) and all(cut.step == 1 for cut in cuts[-1:])


def write(array: BaseArray, key: Any, value: Any) -> None:
    """array[key] = value. The value is converted to the array's dtype and context."""
    x = array._tensor
    array._check_writable()
    if isinstance(value, BaseArray):
        value = value._tensor
        value = value if value._storage.device is x._storage.device else value.to(x.device)
    elif not isinstance(value, Tensor):
        value = asarray(host_array(value, x.dtype))
        value = value.to(x.device)
    if type(key) is slice and key == _ALL:
        return array._write(value)
    try:
        x[_parts(x, key)] = value
    except ShapeError as fault:
        raise translated(fault, kind=MXNetValueError) from None


def host_array(source: Any, dtype: Any) -> np.ndarray[Any, Any]:
    """Numbers, arrays or nested lists of either as a new NumPy array, converted as C would."""
    with np.errstate(all="ignore"):
        values = np.asarray(source)
        if values.dtype.kind not in "buif":
            return np.array(source, dtype)  # raises for what is not a number
        return values.astype(dtype, order="C")
