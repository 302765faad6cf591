"""Stacking samples into a batch, with padding where their shapes differ."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.graph.errors import DataError


def parts_of(sample: Any) -> dict[Any, Any]:
    """A sample's or a batch's parts, by position or key. A bare array is the part None."""
    if isinstance(sample, tuple):
        return dict(enumerate(sample))
    return dict(sample) if isinstance(sample, Mapping) else {None: sample}


def shaped_like(sample: Any, parts: dict[Any, Any]) -> Any:
    """The inverse of `parts_of`."""
    if isinstance(sample, Mapping):
        return parts
    return tuple(parts.values()) if isinstance(sample, tuple) or len(parts) > 1 else parts[None]


def as_numbers(value: Any, name: str) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except ValueError:
        raise DataError(
            f"{name} is a list whose items differ in shape. Write (x, y) as a tuple."
        ) from None
    if array.dtype.kind not in "buifc":
        raise DataError(
            f"{name} is {value!r:.60}, not numbers. Convert it with the dataset's map(), or pass "
            "collate= to build batches yourself."
        )
    return array


@dataclass(frozen=True)
class Collator:
    """Makes one array of each part of the samples. The fields are the loader's arguments."""

    pad: Any
    pad_multiple: int
    lengths: bool

    def __call__(self, samples: Sequence[Any], rows: Sequence[int]) -> Any:
        split = [parts_of(sample) for sample in samples]
        for row, parts in zip(rows, split, strict=True):
            if parts.keys() != split[0].keys():
                raise DataError(
                    f"Sample {rows[0]} has the parts {list(split[0])} but sample {row} has "
                    f"{list(parts)}. Give every sample the same parts."
                )
        batch: dict[Any, Any] = {}
        for key, fill in self._fills(list(split[0])).items():
            part = "" if key is None else f"[{key!r}]"
            names = [f"dataset[{row}]{part}" for row in rows]
            arrays = [as_numbers(p[key], name) for p, name in zip(split, names, strict=True)]
            batch[key] = self._stack(arrays, names, fill)
            if self.lengths and len(batch) == 1:
                if not arrays[0].ndim or "lengths" in split[0]:
                    raise DataError(
                        "lengths=True needs samples that start with a sequence, and have no part "
                        f"named 'lengths'. {names[0]} has shape {arrays[0].shape}."
                    )
                batch["lengths"] = np.array([len(array) for array in arrays], np.int64)
        return shaped_like(samples[0], batch)

    def _fills(self, keys: list[Any]) -> dict[Any, Any]:
        if not isinstance(self.pad, tuple | Mapping):
            return dict.fromkeys(keys, self.pad)
        fills = parts_of(self.pad)
        if fills.keys() != set(keys):
            raise DataError(
                f"pad is {self.pad!r}, but a sample has the parts {keys}. Give one value for all, "
                "or one for each part, with None for no padding."
            )
        return {key: fills[key] for key in keys}

    def _stack(self, arrays: list[NDArray[Any]], names: list[str], fill: Any) -> NDArray[Any]:
        first = arrays[0]
        for array, name in zip(arrays, names, strict=True):
            if array.ndim != first.ndim or (fill is None and array.shape != first.shape):
                way_out = "Pass pad=0 to fill up" if array.ndim == first.ndim else "Reshape"
                raise DataError(
                    f"{names[0]} has shape {first.shape} but {name} has shape {array.shape}. "
                    f"{way_out} the smaller ones."
                )
        if fill is None or not first.ndim:
            return np.array(arrays)
        length, *rest = np.max([array.shape for array in arrays], axis=0).tolist()
        length += -length % self.pad_multiple
        # An empty list has no dtype of its own, and must not turn token numbers into floats.
        dtype = np.result_type(*({a.dtype for a in arrays if a.size} or {np.asarray(fill).dtype}))
        with np.errstate(invalid="ignore"):
            if dtype.kind in "bui" and np.asarray(fill).astype(dtype) != fill:
                raise DataError(
                    f"pad is {fill!r}, which {names[0]} cannot hold, as it is {dtype}. Choose "
                    "another value, or convert the samples."
                )
        batch = np.full((len(arrays), length, *rest), fill, dtype)
        for place, array in enumerate(arrays):
            batch[place][tuple(slice(size) for size in array.shape)] = array
        return batch
