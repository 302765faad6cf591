"""PyTorch's tensors, datasets and loaders, as data that `fit` takes."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils import data as theirs

from nbtensor.capture.references import search
from nbtensor.data.checks import Columns
from nbtensor.graph.dtypes import DType
from nbtensor.graph.errors import DataError
from nbtensor.pytorch.training.functions import Keywords
from nbtensor.pytorch.translation.memory import memory_of
from nbtensor.training.feeds import Chunk, IterableFeed
from nbtensor.training.run import Run
from nbtensor.training.strategy import Batching

_AHEAD_BYTES = 16 << 20


def converted(data: Any, batching: Batching, keywords: Keywords | None) -> Any:
    """Arrays if all the rows are in tensors, and otherwise batches of arrays.

    `keywords` gets the keys of a dict. If it is None, the data cannot be one.
    """
    if (tensors := _tensors_of(data)) is not None:
        return _as_arrays(tensors, keywords)
    if isinstance(data, theirs.IterableDataset):
        data = theirs.DataLoader(data, batching.size)
    elif isinstance(data, theirs.Dataset):
        order = None
        if batching.shuffle or batching.replacement:
            order = theirs.RandomSampler(data, batching.replacement)
        data = theirs.DataLoader(data, batching.size or len(data), sampler=order)
    if isinstance(data, theirs.DataLoader):
        with suppress(TypeError):
            len(data)
            return _CountedBatches(data, keywords)
        return Batches(data, keywords)
    if isinstance(data, list) and data and isinstance(data[0], Mapping):
        return [_as_arrays(batch, keywords) for batch in data]
    return _as_arrays(data, keywords)


def _as_arrays(value: Any, keywords: Keywords | None) -> Any:
    if isinstance(value, Mapping):
        if keywords is None:
            raise DataError(
                f"fit: the data is a dict with the keys {list(value)!s:.200}. Leave out loss=, and "
                "the model gets them as keywords and returns its loss. Or pass a tuple (X, y)."
            )
        keywords.names = keywords.names or tuple(value)
        if set(value) != set(keywords.names):
            raise DataError(
                f"fit: a batch has the keys {list(value)!s:.200}, but the first had "
                f"{list(keywords.names)!s:.200}. Give them all the same."
            )
        value = tuple(value[name] for name in keywords.names)
    if type(value) in (tuple, list) and any(isinstance(x, torch.Tensor) for x in value[:64]):
        return type(value)(_as_arrays(part, None) for part in value)
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    return value


def _tensors_of(data: Any) -> tuple[Any, ...] | None:
    """The columns of a dataset that is no more than those. A subclass may change its rows."""
    if type(data) is theirs.TensorDataset:
        return tuple(data.tensors)
    if type(data) is theirs.Subset and (whole := _tensors_of(data.dataset)) is not None:
        return tuple(x[torch.as_tensor(data.indices)] for x in whole)
    return None


class Batches:
    """A loader's own batches, in its own order, as arrays."""

    def __init__(self, loader: Any, keywords: Keywords | None) -> None:
        self.loader, self._keywords = loader, keywords
        is_plain = type(loader) is theirs.DataLoader  # a subclass may change its batches
        self.is_stacked = (
            is_plain and loader.collate_fn is theirs.default_collate and loader.batch_size
        )

    def __iter__(self) -> Iterator[Any]:
        loader = self.loader
        if (tensors := _tensors_of(loader.dataset) if self.is_stacked else None) is None:
            return (_as_arrays(batch, self._keywords) for batch in loader)
        # Stacking single rows would take far longer than a small model's step. This loader draws
        # the same random numbers, and hands on the numbers of the rows.
        options = {"sampler": loader.batch_sampler, "generator": loader.generator}
        numbers = theirs.DataLoader(_Numbers(), None, collate_fn=np.asarray, **options)
        arrays = _as_arrays(tensors, None)
        return (tuple(array[rows] for array in arrays) for rows in numbers)

    def looks_at(self, weights: Iterable[Any]) -> bool:
        """Whether its dataset, sampler or collate_fn can reach any of these, or an optimiser."""
        memory = set(map(memory_of, weights))
        for value in search(self.loader, *vars(self.loader).values()):
            kind, tensors = type(value), []
            if issubclass(kind, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
                return True
            if issubclass(kind, torch.nn.Module):
                tensors = [*value.parameters(), *value.buffers()]
            elif issubclass(kind, torch.Tensor):
                tensors = [value]
            if not memory.isdisjoint(map(memory_of, tensors)):
                return True
        return False


class _CountedBatches(Batches):
    def __len__(self) -> int:
        return len(self.loader)


class _Numbers(theirs.Dataset):
    def __getitem__(self, rows: list[int]) -> list[int]:
        return rows


class LoaderFeed(IterableFeed):
    """It reads ahead, as a loader's workers do, so that a compiled loop gets many steps at once."""

    def __init__(self, source: Batches, dtype: DType, *, resumable: bool, target: bool) -> None:
        super().__init__(source, dtype, resumable=resumable, target=target)
        self._loader = source
        self._run: Run | None = None
        # A checkpoint must not find a batch that has been read but not used.
        self._may_read_ahead = not resumable or bool(source.is_stacked and self.per_epoch)
        self._waiting: Columns | None = None  # it had other shapes than those before it

    def serve(self, run: Run, weights: Iterable[Any]) -> None:
        """A loader that looks at the model must see it as it is after the step before."""
        self._run = run
        self._may_read_ahead = self._may_read_ahead and not self._loader.looks_at(weights)

    def take(self, steps: int) -> Chunk | None:
        first, self._waiting = self._waiting, None
        if first is None:
            if (chunk := super().take(1)) is None:
                return None
            first = chunk.columns
        if not (self._may_read_ahead and self._run and self._run.backend != "eager"):
            steps = 1  # PyTorch's own steps and the loader draw from one generator
        if self.per_epoch:
            steps = min(steps, self.per_epoch - self._count)  # the last may be smaller
        batches = [first]
        for _ in range(min(steps, _AHEAD_BYTES // sum(x.nbytes + 1 for x in first)) - 1):
            if (batch := self._next()) is None:
                break
            if _specs(batch) != _specs(first):
                self._waiting = batch
                break
            batches.append(batch)
        size = len(first[0])
        columns = [np.concatenate(parts) for parts in zip(*batches, strict=True)]
        return Chunk(columns, [np.arange(len(columns[0])).reshape(-1, size)], [size])


def _specs(columns: Iterable[Any]) -> list[Any]:
    return [(column.shape, column.dtype) for column in columns]
