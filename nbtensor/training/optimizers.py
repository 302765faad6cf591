"""The optimisers of a run, as one."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from nbtensor.core.tensor import Tensor
from nbtensor.optim.optimizer import Optimizer

_PREFIX = re.compile(r"optimizer\d+\.")


class Optimizers(tuple[Optimizer, ...]):
    """In a `state_dict`, the first has its own names, and the second's begin with "optimizer2."."""

    @property
    def params(self) -> list[Tensor]:
        """Each once, although two optimisers may share some."""
        return list({id(param): param for each in self for param in each.params}.values())

    def by_name(self) -> dict[str, Optimizer]:
        return {f"optimizer{n if n > 1 else ''}": each for n, each in enumerate(self, 1)}

    def state_dict(self) -> dict[str, Tensor]:
        return {
            _prefix(n) + name: value
            for n, each in enumerate(self, 1)
            for name, value in each.state_dict().items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for n, each in enumerate(self, 1):
            own = (name for name in state if name == _prefix(n) + own_name(name))
            each.load_state_dict({own_name(name): state[name] for name in own})

    def __repr__(self) -> str:
        return " and ".join(map(repr, self))


def own_name(name: str) -> str:
    """A name in the joint `state_dict`, as it is in that of its own optimiser."""
    return name[found.end() :] if (found := _PREFIX.match(name)) else name


def _prefix(number: int) -> str:
    return f"optimizer{number}." if number > 1 else ""


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether it must compute the loss for itself, as in a line search."""
    parameter = inspect.signature(optimizer.step).parameters.get("closure")
    return parameter is not None and parameter.default is parameter.empty
