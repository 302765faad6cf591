"""A run's numbers by name, which also read as one table."""

from collections import UserDict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


class History(UserDict[str, list[float]]):
    """Lists by name. "loss" has one value a step, and each of the others one an evaluation.

    It is not a `dict`, of which pandas would demand lists of one length: `DataFrame(history)`
    gives a row for each step, with NaN where nothing was measured.
    """

    def __init__(
        self, lists: Mapping[str, list[float]] | None = None, evaluated_at: Sequence[int] = ()
    ) -> None:
        super().__init__(lists)
        self._evaluated_at = evaluated_at

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        count = len(self.get("loss", ()))  # taken once, as the run may be going on
        table = np.empty(count, [("step", np.int64), *((name, np.float64) for name in self)])
        table["step"] = np.arange(1, count + 1)
        for name, values in self.items():
            if name == "loss":
                table[name] = values[:count]
                continue
            table[name] = np.nan
            for step, value in zip(self._evaluated_at, values, strict=False):
                if step <= count:
                    table[name][step - 1] = value
        return table if dtype is None else table.astype(dtype)
