"""The Dask actor that a run keeps on each worker: its data, and its copy of the model."""

import threading
import traceback
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.cluster.fitting.messages import Job, Parcel, Result, Share, Weights
from nbtensor.cluster.fitting.worker_model import Trainee
from nbtensor.cluster.sending import portable, unpickled
from nbtensor.compiler.passes.threads import MOST_THREADS
from nbtensor.data.checks import Columns


class MissingBlock(Exception):
    """A block of a Dask array is no longer on the worker that it was put on."""


class Replica:
    def __init__(self) -> None:
        from distributed import get_worker

        self._worker = get_worker()
        self._dismissed = threading.Event()
        self._forget()

    def _forget(self) -> None:
        self._columns: Columns | None = None
        self._starts: NDArray[Any] = np.zeros(0, np.int64)  # the first row of each block
        self._keys: list[Any] = []
        self._trainee: Any = None

    def do(self, parcel: Parcel) -> Parcel:
        """Call the method that the parcel names, on the worker's thread for actors.

        An error comes back as the result, so that it cannot be taken for one of Dask's own.
        """
        name, *arguments = parcel.content
        try:
            return Parcel(getattr(self, name)(*arguments))
        except Exception as error:
            frames = "".join(traceback.format_tb(error.__traceback__)[-6:])  # which do not travel
            copy = portable(error)
            copy.add_note(f"It was raised on worker {self._worker.name}:\n{frames.rstrip()}")
            return Parcel(copy)

    async def dismiss(self, _: Parcel) -> None:
        """A coroutine runs on the worker's event loop, so it is heard in the middle of a call."""
        self._dismissed.set()

    def close(self) -> None:
        self._forget()

    # What it is told once

    def hold_arrays(self, columns: Columns) -> None:
        self._columns = [np.ascontiguousarray(column) for column in columns]

    def hold_blocks(self, starts: NDArray[Any], keys: list[Any]) -> None:
        """The blocks stay in Dask's store, which may spill them."""
        self._starts, self._keys = starts, keys

    def hold_job(self, pickled: bytes) -> None:
        job: Job = unpickled(pickled, "the model")
        threads = job.threads or min(self._worker.state.nthreads, MOST_THREADS)
        self._trainee = Trainee(job._replace(threads=threads), self._find, self._dismissed)

    # What it is asked, about some shares

    def work(self, shares: list[Share], kind: str, weights: Weights) -> list[Result]:
        return [self._trainee.work(kind, weights, share) for share in shares]

    def read(self, wanted: list[NDArray[Any]], column: int) -> list[NDArray[Any]]:
        return [self._gathered(rows)[column] for rows in wanted]

    def _find(self, share: Share, rows: NDArray[Any]) -> tuple[Columns, NDArray[Any]]:
        if columns := share.columns or self._columns:
            return [np.ascontiguousarray(column) for column in columns], rows
        return self._gathered(rows), np.arange(len(rows))

    def _gathered(self, rows: NDArray[Any]) -> Columns:
        numbers = np.searchsorted(self._starts, rows, "right") - 1
        batch: Columns = []
        for number in np.unique(numbers):
            try:
                block: Any = self._worker.data[self._keys[number]]
            except KeyError:
                raise MissingBlock(number) from None
            batch = batch or [np.empty((len(rows), *c.shape[1:]), c.dtype) for c in block]
            (places,) = np.nonzero(numbers == number)
            for target, column in zip(batch, block, strict=True):
                target[places] = column[rows[places] - self._starts[number]]
        return batch
