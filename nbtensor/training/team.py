"""What `fit` needs from a cluster. The code that provides it lies above, behind a hook."""

from typing import Any, Protocol

from nbtensor.graph.dtypes import DType
from nbtensor.training.feeds import Feed
from nbtensor.training.run import Run
from nbtensor.training.state import Learner
from nbtensor.training.stepping import Stepper


class Team(Protocol):
    """The workers of one run."""

    def feed(self, data: Any, dtype: DType, order: tuple[int | None, bool, bool]) -> Feed | None:
        """For data that lies on the workers; None for any other."""

    def validation(self, data: Any, dtype: DType) -> Any:
        """Held-out data as the evaluator can read it."""

    def stepper(
        self,
        learner: Learner,
        feed: Feed,
        compile: bool | str,
        run: Run,
        labels: dict[str, Any],
        threads: int | None,
    ) -> Stepper:
        """Take the workers on. From here on, `close` must be called."""

    def close(self) -> None:
        """Leave nothing running or held on the workers."""
