"""The methods of `Tensor` that only call a function in arrays/: `x.sum(0)` is `nbt.sum(x, 0)`.

Those functions are built on `Tensor`, so this is the core's one way up. It imports only the empty
package, and writes `arrays.reductions.sum`, which loads that module on its first use. tensor.py
borrows this `arrays` to finish `x += y`, and to make tensors of lists.
"""

import operator
from collections.abc import Iterator
from importlib import import_module
from typing import Any, Generic, Literal, Never, cast

import numpy as np
from numpy.typing import NDArray

import nbtensor.arrays
from nbtensor import hooks
from nbtensor.core.base import TensorBase, TensorT
from nbtensor.core.name_hints import AbsentMethods, refuse_keywords
from nbtensor.graph.shapes import Axis

FORWARDS_OPERANDS = True  # see core/shape_warnings.py
_API_VERSIONS = (None, "2021.12", "2022.12", "2023.12", "2024.12", "2025.12")

arrays: Any = nbtensor.arrays


class Methods(TensorBase, AbsentMethods, Generic[TensorT]):
    """`TensorT` is `Tensor`, which is made from this class."""

    __slots__ = ()

    # The functions of the same names. It is they that explain any `misspelt` keywords.

    def all(
        self, axis: Axis = None, *, keepdims: bool = False, out: Any = None, **misspelt: Never
    ) -> TensorT:
        """See `nbt.all`."""
        return arrays.reductions.all(self, axis, keepdims=keepdims, out=out, **misspelt)

    def any(
        self, axis: Axis = None, *, keepdims: bool = False, out: Any = None, **misspelt: Never
    ) -> TensorT:
        """See `nbt.any`."""
        return arrays.reductions.any(self, axis, keepdims=keepdims, out=out, **misspelt)

    def argmax(
        self, axis: int | None = None, *, keepdims: bool = False, out: Any = None, **misspelt: Never
    ) -> TensorT:
        """See `nbt.argmax`."""
        return arrays.reductions.argmax(self, axis, keepdims=keepdims, out=out, **misspelt)

    def argmin(
        self, axis: int | None = None, *, keepdims: bool = False, out: Any = None, **misspelt: Never
    ) -> TensorT:
        """See `nbt.argmin`."""
        return arrays.reductions.argmin(self, axis, keepdims=keepdims, out=out, **misspelt)

    def max(
        self, axis: Axis = None, *, keepdims: bool = False, out: Any = None, **misspelt: Never
    ) -> TensorT:
        """See `nbt.max`."""
        return arrays.reductions.max(self, axis, keepdims=keepdims, out=out, **misspelt)

    def mean(
        self,
        axis: Axis = None,
        *,
        dtype: Any = None,
        keepdims: bool = False,
        out: Any = None,
        **misspelt: Never,
    ) -> TensorT:
        """See `nbt.mean`."""
        return arrays.reductions.mean(
            self, axis, dtype=dtype, keepdims=keepdims, out=out, **misspelt
        )

    def min(
        self, axis: Axis = None, *, keepdims: bool = False, out: Any = None, **misspelt: Never
    ) -> TensorT:
        """See `nbt.min`."""
        return arrays.reductions.min(self, axis, keepdims=keepdims, out=out, **misspelt)

    def sum(
        self,
        axis: Axis = None,
        *,
        dtype: Any = None,
        keepdims: bool = False,
        out: Any = None,
        **misspelt: Never,
    ) -> TensorT:
        """See `nbt.sum`."""
        return arrays.reductions.sum(
            self, axis, dtype=dtype, keepdims=keepdims, out=out, **misspelt
        )

    def topk(self, k: int, axis: int = -1, **misspelt: Never) -> tuple[TensorT, TensorT]:
        """See `nbt.topk`."""
        return arrays.reductions.topk(self, k, axis, **misspelt)

    def cumprod(
        self, axis: int | None = None, dtype: Any = None, *, out: Any = None, **misspelt: Never
    ) -> TensorT:
        """See `nbt.cumprod`."""
        return arrays.statistics.cumprod(self, axis, dtype, out=out, **misspelt)

    def cumsum(
        self, axis: int | None = None, dtype: Any = None, *, out: Any = None, **misspelt: Never
    ) -> TensorT:
        """See `nbt.cumsum`."""
        return arrays.statistics.cumsum(self, axis, dtype, out=out, **misspelt)

    def logsumexp(
        self, axis: Axis = None, *, keepdims: bool = False, out: Any = None, **misspelt: Never
    ) -> TensorT:
        """See `nbt.logsumexp`."""
        return arrays.statistics.logsumexp(self, axis, keepdims=keepdims, out=out, **misspelt)

    def prod(
        self,
        axis: Axis = None,
        *,
        dtype: Any = None,
        keepdims: bool = False,
        out: Any = None,
        **misspelt: Never,
    ) -> TensorT:
        """See `nbt.prod`."""
        return arrays.statistics.prod(
            self, axis, dtype=dtype, keepdims=keepdims, out=out, **misspelt
        )

    def std(
        self,
        axis: Axis = None,
        *,
        correction: float = 0,
        ddof: float = 0,
        keepdims: bool = False,
        out: Any = None,
        **misspelt: Never,
    ) -> TensorT:
        """See `nbt.std`."""
        return arrays.statistics.std(
            self, axis, correction=correction, ddof=ddof, keepdims=keepdims, out=out, **misspelt
        )

    def var(
        self,
        axis: Axis = None,
        *,
        correction: float = 0,
        ddof: float = 0,
        keepdims: bool = False,
        out: Any = None,
        **misspelt: Never,
    ) -> TensorT:
        """See `nbt.var`."""
        return arrays.statistics.var(
            self, axis, correction=correction, ddof=ddof, keepdims=keepdims, out=out, **misspelt
        )

    def abs(self, *, out: Any = None) -> TensorT:
        """See `nbt.abs`."""
        return arrays.elementwise.abs(self, out=out)

    def clip(self, min: Any = None, max: Any = None, *, out: Any = None) -> TensorT:
        """See `nbt.clip`."""
        return arrays.elementwise.clip(self, min, max, out=out)

    def conj(self, *, out: Any = None) -> TensorT:
        """See `nbt.conj`."""
        return arrays.elementwise.conj(self, out=out)

    def exp(self, *, out: Any = None) -> TensorT:
        """See `nbt.exp`."""
        return arrays.elementwise.exp(self, out=out)

    def log(self, *, out: Any = None) -> TensorT:
        """See `nbt.log`."""
        return arrays.elementwise.log(self, out=out)

    def round(self, decimals: int = 0, *, out: Any = None) -> TensorT:
        """See `nbt.round`."""
        return arrays.elementwise.round(self, decimals, out=out)

    def sqrt(self, *, out: Any = None) -> TensorT:
        """See `nbt.sqrt`."""
        return arrays.elementwise.sqrt(self, out=out)

    def tanh(self, *, out: Any = None) -> TensorT:
        """See `nbt.tanh`."""
        return arrays.elementwise.tanh(self, out=out)

    def flatten(self, start_axis: int = 0, end_axis: int = -1, **misspelt: Never) -> TensorT:
        """See `nbt.flatten`."""
        return arrays.shaping.flatten(self, start_axis, end_axis, **misspelt)

    def ravel(self) -> TensorT:
        """See `nbt.ravel`."""
        return arrays.shaping.ravel(self)

    def squeeze(self, axis: Axis = None, **misspelt: Never) -> TensorT:
        """See `nbt.squeeze`."""
        return arrays.shaping.squeeze(self, axis, **misspelt)

    def swapaxes(self, axis1: int, axis2: int, /) -> TensorT:
        """See `nbt.swapaxes`."""
        return arrays.shaping.swapaxes(self, axis1, axis2)

    def repeat(self, repeats: Any, /, axis: int | None = None, **misspelt: Never) -> TensorT:
        """See `nbt.repeat`."""
        return arrays.rearranging.repeat(self, repeats, axis, **misspelt)

    def diagonal(
        self, offset: int = 0, axis1: int = 0, axis2: int = 1, **misspelt: Never
    ) -> TensorT:
        """See `nbt.diagonal`."""
        return arrays.matrices.diagonal(self, offset, axis1, axis2, **misspelt)

    def dot(self, x2: Any, /, *, out: Any = None) -> TensorT:
        """See `nbt.dot`."""
        return arrays.matrices.dot(self, x2, out=out)

    def trace(self, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> TensorT:
        """See `nbt.trace`."""
        return arrays.matrices.trace(self, offset, axis1, axis2, dtype)

    def argsort(
        self,
        axis: int | None = -1,
        *,
        descending: bool = False,
        stable: bool = True,
        **misspelt: Never,
    ) -> TensorT:
        """See `nbt.argsort`."""
        return arrays.selecting.argsort(
            self, axis, descending=descending, stable=stable, **misspelt
        )

    def nonzero(self) -> tuple[TensorT, ...]:
        """See `nbt.nonzero`."""
        return arrays.selecting.nonzero(self)

    def searchsorted(
        self, x2: Any, /, side: Literal["left", "right"] = "left", sorter: Any = None
    ) -> TensorT:
        """See `nbt.searchsorted`."""
        return arrays.selecting.searchsorted(self, x2, side, sorter)

    def take(
        self, indices: Any, /, axis: int | None = None, *, out: Any = None, **misspelt: Never
    ) -> TensorT:
        """See `nbt.take`."""
        return arrays.selecting.take(self, indices, axis, out=out, **misspelt)

    # Python's numbers

    def __float__(self) -> float:
        return float(arrays.interop.to_number(self))

    def __complex__(self) -> complex:
        return complex(arrays.interop.to_number(self))

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item()) if digits is None else self.round(digits)

    # Other libraries

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return arrays.interop.to_numpy(self, dtype, copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return arrays.numpy_calls.call_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return arrays.numpy_calls.call_function(function, types, args, options)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        if api_version not in _API_VERSIONS:
            raise ValueError(
                f"Array API version {api_version!r} is not one of {_API_VERSIONS[1:]}."
            )
        return import_module("nbtensor")

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: bool | None = None,
    ) -> Any:
        options = {"stream": stream, "max_version": max_version, "dl_device": dl_device}
        return arrays.interop.to_dlpack(self, copy, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return arrays.interop.dlpack_device(self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return arrays.interop.cuda_array_interface(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return arrays.interop.reduce(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        arrays.interop.restore(self, state)

    def __copy__(self) -> TensorT:
        return arrays.interop.duplicate(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> TensorT:
        return arrays.interop.duplicate(self)

    # Showing

    def __repr__(self) -> str:
        return arrays.interop.describe(self)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def _repr_mimebundle_(self, **_: object) -> Any:
        return hooks.find("tensor_card")(self)

    # Parts and shapes

    def __getitem__(self, key: Any) -> TensorT:
        return arrays.indexing.read(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        arrays.indexing.write(self, key, value)

    def __iter__(self) -> Iterator[TensorT]:
        return (self[row] for row in range(len(self)))

    def reshape(self, *shape: Any) -> TensorT:
        """The same elements under another shape; one size may be -1. A view if it can be."""
        return arrays.shaping.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any, **misspelt: Never) -> TensorT:
        """A view with the axes in this order; by default, reversed."""
        if misspelt:
            refuse_keywords(misspelt)
        return arrays.shaping.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    @property
    def T(self) -> TensorT:
        """A view with the axes reversed."""
        return arrays.shaping.transpose(self)

    @property
    def mT(self) -> TensorT:
        """A view with the last two axes swapped."""
        return arrays.shaping.matrix_transpose(self)

    @property
    def real(self) -> TensorT:
        """The real part: a copy, or this tensor itself if it is real."""
        return arrays.elementwise.real(self) if self.dtype.kind == "c" else cast(TensorT, self)

    @property
    def imag(self) -> TensorT:
        """A copy of the imaginary part."""
        return arrays.elementwise.imag(self)

    def fill(self, value: Any) -> None:
        """Write `value` everywhere."""
        arrays.writing.write(self, value)

    def sort(self, axis: int = -1, **misspelt: Never) -> None:
        """Sort in place, as in NumPy. `nbt.sort` gives a new tensor."""
        if misspelt:
            refuse_keywords(misspelt)
        arrays.writing.write(self, arrays.selecting.sort(self, operator.index(axis)))
