"""Arrays of any library behind one small interface, so that each is measured where it lives.

A library is never imported here: whoever holds one of its arrays has imported it already.
"""

import contextlib
import itertools
import math
import sys
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nbtensor.graph.devices import device_of, using

Array = NDArray[Any]
Index = tuple[int, ...]
LibraryArray = Any  # an array of the source's own library, on its device

_ROW = 2048  # values are summed in rows this long, which keeps float32 accurate
_FEW = 1 << 15  # so few values that float64 costs nothing


class ArraySource:
    """A NumPy array. `xp` offers the few functions that all four libraries spell alike."""

    slab_size = (
        1 << 19
    )  # values read at a time: enough to hide Python's cost, and still in the cache

    def __init__(self, array: LibraryArray) -> None:
        self.array = array
        self.shape: Index = tuple(array.shape)
        self.size = math.prod(self.shape)
        self.ndim = len(self.shape)

    @property
    def xp(self) -> Any:
        return np

    @property
    def kind(self) -> str:
        """NumPy's letter for the dtype."""
        return kind_of(self.array.dtype)

    def __getitem__(self, key: tuple[int | slice, ...]) -> Self:
        return type(self)(self.array[(*key, ...)])

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """All reading is done in here."""
        with np.errstate(all="ignore"):  # the user may have asked NumPy to raise on underflow
            yield

    def fetch(self) -> Array:
        """A copy on the host, in a dtype of NumPy's own."""
        values: Array = self.array.copy()
        if values.dtype.isbuiltin != 2:
            return values
        return values.astype({"f": "float32", "c": "complex64"}.get(self.kind, "int16"))

    def numbers(self) -> tuple[LibraryArray, LibraryArray | None]:
        """The values as they are, and which of them are masked."""
        return self.array, None

    def flat(self) -> tuple[LibraryArray, LibraryArray | None]:
        """What is measured, in C order: the values, or the sizes of complex ones. And the mask."""
        values, masked = self.numbers()
        return self._real(values).reshape(-1), None if masked is None else masked.reshape(-1)

    def _real(self, values: LibraryArray) -> LibraryArray:
        kind = kind_of(values.dtype)
        if kind == "c":
            return self.xp.abs(self.widen(values))
        if kind == "f":
            return self.floats(values)
        if values.dtype.isbuiltin == 2:  # int4 and the like, from another package
            return self.cast(values, "int16")
        return self.cast(values, "uint8") if kind == "b" else values

    def floats(self, values: LibraryArray) -> LibraryArray:
        """Real values in a float dtype that holds them and is quick to compute with."""
        narrow = values.itemsize <= (4 if kind_of(values.dtype) == "f" else 2)
        return self.cast(values, "float32" if narrow and values.size > _FEW else "float64")

    def widen(self, values: LibraryArray) -> LibraryArray:
        """In the widest dtype that the device has."""
        return self.cast(values, "complex128" if kind_of(values.dtype) == "c" else "float64")

    def cast(self, values: LibraryArray, dtype: str) -> LibraryArray:
        return values.astype(dtype, copy=False)

    def host(self, result: LibraryArray) -> Array:
        """A small result, brought to the host."""
        return np.asarray(result)

    def beside(self, values: list[float], like: LibraryArray) -> LibraryArray:
        """Numbers from the host, in the dtype of `like` and on its device."""
        return self.xp.asarray(values, dtype=like.dtype)

    def sort(self, values: LibraryArray) -> LibraryArray:
        return self.xp.sort(values)

    def sums(self, values: LibraryArray) -> tuple[float, float]:
        """The sum of flat floats, and the sum of their squares."""
        if len(values) <= _FEW:
            return float(values.sum()), float((values * values).sum())
        whole = len(values) // _ROW * _ROW
        rows, rest = values[:whole].reshape(-1, _ROW), values[whole:]
        total = np.vecdot(rows, np.ones(_ROW, rows.dtype)).tolist()  # thrice as fast as `sum`
        squares = np.vecdot(rows, rows).tolist()
        return sum(total) + float(rest.sum()), sum(squares) + float(rest @ rest)


class MaskedSource(ArraySource):
    def numbers(self) -> tuple[LibraryArray, LibraryArray | None]:
        mask = np.ma.getmask(self.array)
        return np.asarray(self.array.data), np.asarray(mask) if mask.any() else None


class DeviceSource(ArraySource):
    """An array that may be on an accelerator, where each answer costs a round trip."""

    slab_size = 1 << 22

    def sums(self, values: LibraryArray) -> tuple[float, float]:
        return float(values.sum()), float((values * values).sum())


class CupySource(DeviceSource):
    @property
    def xp(self) -> Any:
        return sys.modules["cupy"]

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        with super().working(), using(device_of(self.array)):
            yield

    def fetch(self) -> Array:
        return ArraySource(self.array.get()).fetch()

    def host(self, result: LibraryArray) -> Array:
        return result.get()


class JaxSource(DeviceSource):
    @property
    def xp(self) -> Any:
        return self.array.__array_namespace__()

    def fetch(self) -> Array:
        return ArraySource(np.asarray(self.array)).fetch()

    def cast(self, values: LibraryArray, dtype: str) -> LibraryArray:
        # Unless the user has asked for it, JAX has no 64-bit dtype.
        return super().cast(values, sys.modules["jax"].dtypes.canonicalize_dtype(dtype).name)


class TorchSource(DeviceSource):
    """A detached, dense tensor that NumPy cannot look into: on an accelerator, or in bfloat16."""

    def __init__(self, array: LibraryArray) -> None:
        super().__init__(array)
        if array.device.type == "cpu":
            self.slab_size = ArraySource.slab_size

    @property
    def xp(self) -> Any:
        return sys.modules["torch"]

    def fetch(self) -> Array:
        values = self.array.cpu().resolve_conj().resolve_neg()
        if self.kind in "fc" and values.itemsize < (8 if self.kind == "c" else 4):
            values = self.cast(values, "complex64" if self.kind == "c" else "float32")
        return values.numpy().copy()

    def _real(self, values: LibraryArray) -> LibraryArray:
        if kind_of(values.dtype) in "biu":  # PyTorch has few kernels for bool and unsigned
            return self.cast(values, "int64")
        return super()._real(values)

    def floats(self, values: LibraryArray) -> LibraryArray:
        narrow = values.is_floating_point() and values.itemsize <= 4
        return self.cast(values, "float32" if narrow else "float64")

    def cast(self, values: LibraryArray, dtype: str) -> LibraryArray:
        if values.device.type == "mps":  # Apple's GPUs have no float64
            dtype = {"float64": "float32", "complex128": "complex64"}.get(dtype, dtype)
        return values.to(getattr(self.xp, dtype))

    def host(self, result: LibraryArray) -> Array:
        return result.cpu().numpy()

    def beside(self, values: list[float], like: LibraryArray) -> LibraryArray:
        return like.new_tensor(values)

    def sort(self, values: LibraryArray) -> LibraryArray:
        return values.sort().values


def as_source(array: ArraySource | LibraryArray) -> ArraySource:
    """A source as it is, or one for a NumPy or CuPy array."""
    if isinstance(array, ArraySource):
        return array
    if is_instance(array, "cupy", "ndarray"):
        return CupySource(array)
    if is_instance(array, "numpy.ma", "MaskedArray"):
        return MaskedSource(array)
    return ArraySource(np.asarray(array))


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance(value, module.name)`, without importing the module."""
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and isinstance(value, kind)


def kind_of(dtype: Any) -> str:
    """NumPy's letter for any library's dtype: one of `biufc` for numbers and booleans."""
    if isinstance(dtype, np.dtype) and dtype.isbuiltin != 2:  # 2: added by another package
        return dtype.kind
    name = str(dtype).removeprefix("torch.")
    starts = {"bool": "b", "int": "i", "uint": "u", "float": "f", "bfloat": "f", "complex": "c"}
    return next((kind for start, kind in starts.items() if name.startswith(start)), "V")


def values_text(source: ArraySource, **style: Any) -> str:
    """As `np.array2string` writes the array, given the same `style`."""
    settings = np.get_printoptions()
    edge = settings["edgeitems"]
    with source.working():
        if source.size <= settings["threshold"]:
            return np.array2string(source.fetch(), **style)
        # One more value than is printed stays in the middle of a long axis, to become the "...".
        cuts = [
            [slice(0, edge + 1), slice(size - edge, size)] if size > 2 * edge else [slice(None)]
            for size in source.shape
        ]
        corners = np.empty([len(cut) for cut in cuts], object)
        for place in itertools.product(*map(range, corners.shape)):
            corners[place] = source[
                tuple(cut[i] for cut, i in zip(cuts, place, strict=True))
            ].fetch()
    return np.array2string(np.block(corners.tolist()), threshold=0, **style)
