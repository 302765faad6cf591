"""`a - b` as an array that is worked out a slab at a time, and never exists whole."""

import contextlib
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from nbtensor.display.card.sources import Array, ArraySource, LibraryArray, as_source


class Difference(ArraySource):
    """Equal values differ by 0, even two NaN or two infinities of one sign.

    Arrays that share a library and a device are compared there, and any others on the host.
    """

    def __init__(self, a: ArraySource, b: ArraySource) -> None:
        super().__init__(a.array)
        self._a, self._b = a, b
        self._together = type(a) is type(b) and a.array.device == b.array.device
        self._library = a if self._together else ArraySource(np.empty(0))
        self.slab_size = max(
            1, min(a.slab_size, b.slab_size) // 4
        )  # a slab needs several wide copies

    @property
    def xp(self) -> Any:
        return self._library.xp

    @property
    def kind(self) -> str:
        return "c" if "c" in (self._a.kind, self._b.kind) else "f"

    def __getitem__(self, key: tuple[int | slice, ...]) -> Self:
        return type(self)(self._a[key], self._b[key])

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        with self._a.working(), self._b.working():
            yield

    def numbers(self) -> tuple[LibraryArray, LibraryArray | None]:
        pair = [x if self._together else as_source(x.fetch()) for x in (self._a, self._b)]
        (a, a_masked), (b, b_masked) = (x.numbers() for x in pair)
        wide_a, wide_b = self.widen(a), self.widen(b)
        if self.xp is np and {a.dtype.kind, b.dtype.kind} <= set("iu"):
            # A float would round away the difference between two large integers.
            exact = np.asarray(a.astype(np.uint64) - b.astype(np.uint64)).astype(np.int64)
            difference = np.where(abs(wide_a - wide_b) < 2**62, exact, wide_a - wide_b)
        else:
            equal = (wide_a == wide_b) | (self.xp.isnan(wide_a) & self.xp.isnan(wide_b))
            difference = self.xp.where(equal, 0, wide_a - wide_b)
        if a_masked is None or b_masked is None:
            return difference, b_masked if a_masked is None else a_masked
        return difference, a_masked | b_masked

    def fetch(self) -> Array:
        values, masked = self.numbers()
        return self.host(values) if masked is None else np.ma.array(values, mask=masked, copy=True)

    # Arithmetic is done as the arrays' own library does it.

    def floats(self, values: LibraryArray) -> LibraryArray:
        return self._library.floats(values)

    def cast(self, values: LibraryArray, dtype: str) -> LibraryArray:
        return self._library.cast(values, dtype)

    def host(self, result: LibraryArray) -> Array:
        return self._library.host(result)

    def beside(self, values: list[float], like: LibraryArray) -> LibraryArray:
        return self._library.beside(values, like)

    def sort(self, values: LibraryArray) -> LibraryArray:
        return self._library.sort(values)

    def sums(self, values: LibraryArray) -> tuple[float, float]:
        return self._library.sums(values)

    def _real(self, values: LibraryArray) -> LibraryArray:
        return self._library._real(values)
