"""A tensor that is learned, and how it gets its values while a static graph is being built."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any, Self
from weakref import ref

from nbtensor.arrays.creation import tensor
from nbtensor.core.modes import MODE, Switch, pause
from nbtensor.core.storage import SUMMING
from nbtensor.core.tensor import Tensor
from nbtensor.core.unused_gradients import UNUSED
from nbtensor.graph.errors import DTypeError, refusal


def outside_graph() -> AbstractContextManager[None]:
    """Weights have values even if they are made inside `with graph:`."""
    trace = MODE.get().trace
    return Switch(trace=None, recording=False) if trace and trace.defines_graph else nullcontext()


def constructs_outside_graph(constructor: Callable[..., None]) -> Callable[..., None]:
    """`constructor`, run `outside_graph`. `Module` wraps each subclass's `__init__` in this.

    Inside `with graph:`, drawing and initialising weights would add nodes in place of giving them
    values, and `Parameter` alone comes too late to prevent that. A metaclass could do the same
    with no wrapping, but would clash with that of a user's `class Net(nn.Module, ABC)`.
    """

    @wraps(constructor)
    def construct(*args: Any, **kwargs: Any) -> None:
        with outside_graph():
            constructor(*args, **kwargs)

    return construct


class Parameter(Tensor):
    """A tensor that a module learns: a copy of `data`, with its gradient attached."""

    __slots__ = ()
    __module__ = "nbtensor.nn"  # the name that pickles hold

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        if isinstance(data, Tensor) and (trace := MODE.get().trace) is not None:
            data = trace.with_values(data)
        with outside_graph():
            with pause():
                own = tensor(data)
            self._storage, self._step, self._data = own._storage, None, own._data
            self.requires_grad = requires_grad

    @property
    def requires_grad(self) -> bool:
        """Set it to False to freeze the parameter: it gets no gradient, so no step moves it."""
        return super().requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        storage = self._storage
        if wanted and self.dtype.kind == "c":
            raise DTypeError(
                f"A parameter is real, but this one is {self.dtype}. Keep the two parts in two "
                "parameters, and join them in forward: self.real + 1j * self.imag."
            )
        if wanted and not storage.attached:
            self.attach_grad()
        elif storage.attached and not wanted:
            if MODE.get().trace:
                raise refusal("it freezes a parameter")
            storage.attached, storage.grad = False, None
            storage.fresh = SUMMING if storage.is_summing() else False
            UNUSED.gradients.cleared([ref(storage)])
            storage.restart()

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze this parameter (False), or let it learn again."""
        self.requires_grad = requires_grad
        return self
