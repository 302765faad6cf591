"""Cutting batches into shards. It depends on the rows alone, and never on the workers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.cluster.fitting.blocks import DaskData
from nbtensor.cluster.fitting.messages import Arrays, Shard
from nbtensor.core import generator
from nbtensor.data.checks import Columns
from nbtensor.ops.random import GOLDEN
from nbtensor.training.feeds import Chunk

_FEWEST_ROWS = 2  # in a shard: one row has no variance
_FEWEST_FOR_STATISTICS = 16  # with fewer, batch normalisation adds more noise than it removes


class Sharder:
    """Decides which rows of a batch go into which shard.

    Attributes:
        count: Of shards.
        resident: The arrays that every worker has. Rows of any others travel with their shard.
        blocks: The Dask arrays, if the data is in those.
        has_statistics: Whether the model has batch statistics. They need a fair sample of the
            batch, which the rows of one worker's chunks may not be.
    """

    def __init__(self) -> None:
        self.count = 1
        self.resident: Columns | None = None
        self.blocks: DaskData | None = None
        self.has_statistics = False

    @property
    def owning(self) -> DaskData | None:
        """The blocks, if each row goes to the shard that has it."""
        return None if self.has_statistics else self.blocks

    def of_batch(self, chunk: Chunk) -> tuple[dict[int, Shard], NDArray[Any]]:
        """The shards of one step, and the place in the batch of each of their rows."""
        rows = chunk.runs[0][0]
        shards, order = {}, []
        for number, places in enumerate(self._places(rows)):
            if len(places):
                pieces = self._pieces(places)
                shards[number] = self._shard(number, chunk, [rows[p] for p in pieces], 1)
                order += pieces
        return shards, np.concatenate(order)

    def of_round(self, chunk: Chunk, *, summed: bool) -> dict[int, Shard]:
        """Shares with a piece for each step. A `summed` loss is scaled up to the whole batch."""
        batches = [rows for run in chunk.runs for rows in run]
        every = np.concatenate(batches)
        if self.owning:
            owners = self.owning.owners(every)
            found = [_evened(every[owners == n], len(batches)) for n in range(self.count)]
        else:  # a batch that is too short to cut is taken by all
            cut = [[rows[places] for places in self._places(rows)] for rows in batches]
            found = [[parts[n % len(parts)] for parts in cut] for n in range(self.count)]
        return {
            n: self._shard(n, chunk, pieces, len(every) / sum(map(len, pieces)) if summed else 1)
            for n, pieces in enumerate(found)
            if pieces
        }

    def _places(self, rows: NDArray[Any]) -> Arrays:
        if self.owning:
            owners = self.owning.owners(rows)
            return [np.flatnonzero(owners == number) for number in range(self.count)]
        fewest = _FEWEST_FOR_STATISTICS if self.has_statistics else _FEWEST_ROWS
        count = max(min(self.count, len(rows) // fewest), 1)
        return np.array_split(np.arange(len(rows)), count)

    def _pieces(self, places: NDArray[Any]) -> Arrays:
        """A Dask array's shards vary in size from step to step, but code is compiled for few."""
        if not self.owning:
            return [places]
        pieces = []
        while len(places):
            size = 4 ** ((len(places).bit_length() - 1) // 2)
            pieces.append(places[:size])
            places = places[size:]
        return pieces

    def _shard(self, number: int, chunk: Chunk, pieces: Arrays, scale: float) -> Shard:
        seed = (generator.get_state()[0] + number * GOLDEN) % 2**64
        if self.owning or chunk.columns is self.resident:
            return Shard(seed, pieces, None, scale)
        rows, ends = np.concatenate(pieces), np.cumsum([len(piece) for piece in pieces])
        pieces = np.split(np.arange(len(rows)), ends[:-1])
        return Shard(seed, pieces, [column[rows] for column in chunk.columns], scale)


def _evened(rows: NDArray[Any], count: int) -> Arrays:
    """So many pieces of one round size, such as 16, 20, 24, 28, 32 or 40. Some rows come twice."""
    if not len(rows):
        return []
    size = max(-(-len(rows) // count), _FEWEST_ROWS)
    unit = 1 << max(size.bit_length() - 3, 1)
    return list(np.resize(rows, (count, -(-size // unit) * unit)))
