"""Training data in Dask arrays. Its rows stay on the workers, and only their numbers travel."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.cluster import connection
from nbtensor.cluster.connection import Client, new_key
from nbtensor.cluster.fitting.worker_pool import WorkerPool
from nbtensor.data.batching import cast_floats
from nbtensor.data.checks import MOST_ROWS, Columns, as_columns, check_finite, names_for
from nbtensor.graph.dtypes import DType
from nbtensor.graph.errors import ClusterError, DataError
from nbtensor.training.checkpoints import digests
from nbtensor.training.evaluation.evaluator import Slices, rows_at_a_time


def dask_arrays(data: Any, what: str) -> list[Any] | None:
    """(X, y) as Dask arrays that are cut only between rows, and alike; None if neither is one."""
    from dask.base import is_dask_collection

    if not isinstance(data, tuple | list) or len(data) < 2:
        if is_dask_collection(data):
            raise DataError(f"{what} must hold inputs and targets, as (X, y), but got one array.")
        return None
    if not any(map(is_dask_collection, data)):
        return None
    import dask.array

    arrays = []
    for name, x in zip(names_for(len(data)), data, strict=True):
        if not is_dask_collection(x):
            x = dask.array.from_array(as_columns([x], what, [name])[0], chunks=-1)
        elif not isinstance(x, dask.array.Array):
            raise DataError(
                f"{what}: {name} is a Dask {type(x).__name__}. Make it an array, as with "
                f"{name}.to_dask_array(lengths=True)."
            )
        if any(map(math.isnan, x.shape)):
            raise DataError(
                f"{what}: the sizes of the chunks of {name} are unknown. Call "
                f"{name}.compute_chunk_sizes() first."
            )
        if x.dtype.kind not in "buif" or not x.ndim:
            raise DataError(
                f"{what}: {name} holds {x.dtype} in shape {x.shape}. Give it rows of real numbers."
            )
        arrays.append(x)
    if len({len(x) for x in arrays}) > 1 or not 0 < len(arrays[0]) <= MOST_ROWS:
        raise DataError(
            f"{what}: the arrays have shapes {[x.shape for x in arrays]}. Give each the same "
            f"number of rows, from 1 to {MOST_ROWS:,}."
        )
    cuts = max(filter(is_dask_collection, data), key=lambda x: x.nbytes).chunks[0]
    return [x.rechunk((cuts, *x.shape[1:])) for x in arrays]


def _blocks_of(arrays: Sequence[Any]) -> list[tuple[int, int, list[Any]]]:
    """The first row, the number of rows and the delayed arrays of each block that has rows."""
    sizes = arrays[0].chunks[0]
    parts = zip(*(x.to_delayed().ravel() for x in arrays), strict=True)
    blocks = zip(np.cumsum((0, *sizes)).tolist(), sizes, map(list, parts), strict=False)
    return [block for block in blocks if block[1]]


def _origins(array: Any) -> list[Any]:
    """For each block, the key of the nearest persisted chunk that it is made from, or its own."""
    from dask.core import flatten, get_dependencies
    from distributed import futures_of

    pairs = zip(flatten(array.__dask_keys__()), array.chunks[0], strict=True)
    keys = [key for key, size in pairs if size]
    if not (persisted := {future.key for future in futures_of(array)}):
        return keys
    graph = dict(array.__dask_graph__())

    def nearest(key: Any) -> Any:
        waiting, seen = [key], {key}
        for other in waiting:
            if other in persisted:
                return other
            if other in graph:
                waiting += sorted(get_dependencies(graph, other) - seen, key=str)
                seen.update(waiting)
        return key

    return list(map(nearest, keys))


def _checked(what: str, start: int, size: int, dtype: DType, *arrays: Any) -> Columns:
    """It runs on the worker that is to hold the block."""
    what = f"{what}, in the chunk from row {start:,}"
    columns = as_columns(arrays, what)
    if len(columns[0]) != size:
        raise DataError(
            f"{what}: it has {len(columns[0]):,} rows, but the Dask array says {size:,}. Correct "
            "its chunks, as with compute_chunk_sizes()."
        )
    check_finite(columns, what, dtype)
    return [cast_floats(column, dtype) for column in columns]


def _wait(client: Client, futures: Sequence[Any], look: Callable[[], None] | None = None) -> None:
    def is_over() -> bool:
        states = {future.status for future in futures}
        return states <= {"finished"} or bool(states & {"error", "cancelled"})

    keys, moving_at = [future.key for future in futures], time.monotonic()

    def is_stranded(dask_scheduler: Any) -> bool:  # Dask would wait for ever
        waiting = [dask_scheduler.tasks[key] for key in keys if key in dask_scheduler.tasks]
        seen = set(waiting)
        for task in waiting:
            if task.state == "no-worker":
                return True
            waiting += (sources := set(task.waiting_on or ()) - seen)
            seen |= sources
        return not dask_scheduler.workers

    def look_closely() -> None:
        nonlocal moving_at
        if look:
            look()
        if not connection.ask_scheduler(client, lambda: client.run_on_scheduler(is_stranded)):
            moving_at = time.monotonic()
        elif time.monotonic() - moving_at > connection.WORKER_SECONDS:
            raise ClusterError(
                f"For {connection.WORKER_SECONDS:g} s the cluster has had no worker that may "
                "compute a chunk of the data. Start one, or persist the array without tying it to "
                "a worker or a resource."
            )

    connection.wait_until(client, is_over, look_closely)
    for future in futures:
        if future.status == "error":
            raise connection.ask_scheduler(client, future.exception)
        if future.status == "cancelled":
            raise ClusterError(
                "A chunk of the data is lost, and Dask cannot compute it again: it was scattered, "
                "or cancelled. Build the array from files or a function."
            )


class DaskData:
    """Each block belongs to one shard for the whole run, and follows it from worker to worker."""

    def __init__(self, pool: WorkerPool, arrays: list[Any], dtype: DType) -> None:
        self._pool, self._client, self._dtype = pool, pool.client, dtype
        self._blocks = _blocks_of(arrays)
        self._starts = np.array([start for start, _, _ in self._blocks])
        self._largest = max(arrays, key=lambda array: array.nbytes)
        self._owners = np.zeros(len(self._blocks), np.int64)
        self._held: dict[int, tuple[str, Any]] = {}  # by block: where, and its future
        self.columns = [DaskColumn(self, number, x, dtype) for number, x in enumerate(arrays)]
        pool.place = self._place

    def assign(self, addresses: list[str]) -> None:
        """A block that is on a worker stays there. Any other goes to the one with fewest rows."""
        keys, scheduler = _origins(self._largest), self._client.scheduler
        holders = connection.ask_scheduler(self._client, lambda: scheduler.who_has(keys=keys))
        held_by = [
            [n for n, a in enumerate(addresses) if a in holders.get(key, ())] for key in keys
        ]
        rows = [0] * len(addresses)
        for block in sorted(range(len(keys)), key=lambda n: (not held_by[n], -self._blocks[n][1])):
            owner = min(held_by[block] or range(len(rows)), key=rows.__getitem__)
            self._owners[block] = owner
            rows[owner] += self._blocks[block][1]

    def owners(self, rows: NDArray[Any]) -> NDArray[Any]:
        """The shard that each row belongs to."""
        return self._owners[np.searchsorted(self._starts, rows, "right") - 1]

    def read(self, column: int, rows: NDArray[Any]) -> NDArray[Any]:
        """Bring a few rows to the client."""
        owners = self.owners(rows)
        wanted = {int(owner): rows[owners == owner] for owner in np.unique(owners)}
        parts = self._pool.ask("read", wanted, column)
        return np.concatenate(list(parts.values()))[np.argsort(np.argsort(owners, kind="stable"))]

    def checksum(self) -> int:
        """That of the same rows in NumPy arrays. Each worker sums its own."""
        client = self._client
        self.read(0, self._starts[:1])  # this has the blocks placed
        futures = [
            client.submit(digests.of_rows, future, self._dtype, self._blocks[n][0], pure=False)
            for n, (_, future) in self._held.items()
        ]
        try:
            _wait(client, futures)
            return digests.total(connection.wait_for(client, lambda: client.gather(futures)))
        finally:
            connection.release(client, futures)

    def close(self) -> None:
        held, self._held = self._held, {}
        connection.release(self._client, [future for _, future in held.values()])

    def _place(self, hosts: list[str], look: Callable[[], None]) -> None:
        """Dask moves what has to move, and computes again what has been lost."""
        client = self._client
        # Dask must forget the sources of the blocks that move. It ties each to the worker that
        # it was first asked for, and after a time with no worker at all it waits for that one.
        for block, (holder, _) in list(self._held.items()):
            if holder != hosts[self._owners[block]]:
                self._held.pop(block)[1].release()
        connection.addresses(client)  # meanwhile the releases go out, ahead of the new tasks
        for block, (start, size, parts) in enumerate(self._blocks):
            if block not in self._held:
                host = hosts[self._owners[block]]
                sources = client.compute(parts, workers=[host], allow_other_workers=True)
                arguments = "The data", start, size, self._dtype, *sources
                future = client.submit(_checked, *arguments, workers=[host], key=new_key("block"))
                self._held[block] = host, future
                for source in sources:
                    source.release()
        futures = [self._held[block][1] for block in range(len(self._blocks))]
        _wait(client, futures, look)
        self._pool.setup["data"] = "set_blocks", self._starts, [f.key for f in futures]


class DaskColumn:
    """As much of an array as `fit` needs, to take a sample of it."""

    def __init__(self, blocks: DaskData, number: int, array: Any, dtype: DType) -> None:
        self._blocks, self._number = blocks, number
        self.shape, self.size, self.nbytes = array.shape, int(array.size), int(array.nbytes)
        self.dtype = cast_floats(np.empty(0, array.dtype), dtype).dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: NDArray[Any]) -> NDArray[Any]:
        return self._blocks.read(self._number, rows)


class DaskBatches(Slices):
    """Held-out Dask arrays as batches. The client has one block at a time."""

    def __init__(self, client: Client, arrays: list[Any], dtype: DType) -> None:
        self._client, self._blocks, self._dtype = client, _blocks_of(arrays), dtype
        self._rows = rows_at_a_time(arrays[0])

    def __iter__(self) -> Iterator[Columns]:
        """The batches are those of a NumPy array, whatever the chunks."""
        left: Columns = []
        for start, size, parts in self._blocks:
            new = _checked("The validation data", start, size, self._dtype, *self._fetched(parts))
            left = list(map(np.concatenate, zip(left, new, strict=True))) if left else new
            while len(left[0]) >= self._rows:
                yield [column[: self._rows] for column in left]
                left = [column[self._rows :] for column in left]
        if len(left[0]):
            yield left

    def _fetched(self, parts: list[Any]) -> list[Any]:
        futures = self._client.compute(parts)
        try:
            _wait(self._client, futures)
            return connection.wait_for(self._client, lambda: self._client.gather(futures))
        finally:
            for future in futures:
                future.release()
