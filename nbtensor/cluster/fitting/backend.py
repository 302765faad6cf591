"""What `fit(cluster=...)` puts in the place of its own data and steps."""

from typing import Any

from nbtensor.cluster import connection
from nbtensor.cluster.fitting.blocks import Blocks, Stream, dask_arrays
from nbtensor.cluster.fitting.shares import Sharer
from nbtensor.cluster.fitting.stepping import ClusterStepper
from nbtensor.cluster.fitting.worker_pool import Crew
from nbtensor.data.batching import RowOrder
from nbtensor.graph.dtypes import DType
from nbtensor.training.feeds import ArrayFeed, Feed
from nbtensor.training.run import Run
from nbtensor.training.state import Learner
from nbtensor.training.stepping import Stepper


class ClusterTraining:
    """The `Team` of one run. It leaves the workers alone until `stepper` is called."""

    def __init__(self, cluster: Any, average_every: int) -> None:
        self._client = connection.checked_client(cluster, "fit")
        self._crew, self._sharer, self._stride = Crew(self._client), Sharer(), average_every

    def feed(self, data: Any, dtype: DType, order: tuple[int | None, bool, bool]) -> Feed | None:
        if (arrays := dask_arrays(data, "The data")) is None:
            return None
        self._sharer.blocks = blocks = Blocks(self._crew, arrays, dtype)
        columns: list[Any] = blocks.columns
        rows = RowOrder(len(arrays[0]), *order, False)
        return ArrayFeed(columns, rows, dtype, remote=blocks.checksum)

    def validation(self, data: Any, dtype: DType) -> Any:
        arrays = dask_arrays(data, "The validation data")
        return data if arrays is None else Stream(self._client, arrays, dtype)

    def stepper(
        self,
        learner: Learner,
        feed: Feed,
        compile: bool | str,
        run: Run,
        labels: dict[str, Any],
        threads: int | None,
    ) -> Stepper:
        crew, sharer = self._crew, self._sharer
        if self._stride > 1 and not isinstance(feed, ArrayFeed):
            raise ValueError(
                f"fit: average_every={self._stride} needs the data as arrays, (X, y): an iterable "
                "or a dataset makes its batches on the client, one at a time."
            )
        names = connection.some_workers(self._client)
        sharer.count = len(names)
        crew.open(names)
        if sharer.blocks:
            sharer.blocks.share_out(list(names))
        elif isinstance(feed, ArrayFeed) and not feed.on_disk:
            sharer.resident = feed.columns
            crew.briefing["data"] = "hold_arrays", feed.columns
        parts: dict[str, Any] = {"feed": feed, "crew": crew, "sharer": sharer}
        return ClusterStepper(learner, compile, run, labels, threads, **parts, stride=self._stride)

    def close(self) -> None:
        try:
            self._crew.close()
        finally:
            if self._sharer.blocks:
                self._sharer.blocks.close()
