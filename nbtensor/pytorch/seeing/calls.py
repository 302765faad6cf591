"""PyTorch's calls as ops. Their values and gradients are PyTorch's own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from nbtensor.core.modes import pause
from nbtensor.debug.probe.structures import map_tensors
from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.errors import GradientError
from nbtensor.graph.op import OUT, Kind, Op, Value
from nbtensor.pytorch.seeing.arrays import Form, as_array, is_dense, tensors_of
from nbtensor.pytorch.seeing.naming import Invocation, Place, Wording

_SLACK = 0.01  # of a result's largest element; a GPU may add up in another order each time


class Draws(NamedTuple):
    """The state of the random numbers that a call draws from."""

    source: Any  # a generator, or else the device whose default one it is
    state: torch.Tensor

    @classmethod
    def of(cls, source: Any) -> Draws:
        if isinstance(source, torch.Generator):
            return cls(source, source.get_state())
        if source.type == "cpu":
            return cls.of(torch.default_generator)
        return cls(source, torch.get_device_module(source).get_rng_state(source))

    def have_moved(self) -> bool:
        return not torch.equal(self.state, Draws.of(self.source).state)

    def restore(self) -> None:
        if isinstance(self.source, torch.Generator):
            self.source.set_state(self.state)
        else:
            torch.get_device_module(self.source).set_rng_state(self.state, self.source)


@contextmanager
def drawing(draws: Draws | None) -> Iterator[None]:
    """Draw the same numbers again, and use none up."""
    if draws is None:
        yield
        return
    now = Draws.of(draws.source)
    draws.restore()
    try:
        yield
    finally:
        now.restore()


class Call(Op):
    """One call that was seen. It is made again for its value, or for PyTorch to differentiate."""

    built_in = False
    complex_rule = "own"

    def __init__(
        self, call: Invocation, wording: Wording, result: torch.Tensor, draws: Draws | None = None
    ) -> None:
        super().__init__(wording.name)
        vars(self).update(kind=wording.kind, is_view=wording.is_view)
        self.repeatable = True
        # For each tensor, its position among the node's inputs.
        positions = {x: at for at, x in enumerate(wording.operands) if isinstance(x, Place)}
        self._inputs: list[tuple[int, Form, bool]] = []
        updated = set(map(id, call.updated()))

        def stand_in(x: torch.Tensor) -> Any:
            if not is_dense(x):
                return x
            place = Place(len(self._inputs))
            self._inputs.append((positions[place], Form.of(x), id(x) in updated))
            return place

        self._function, self._draws = call.function, draws
        self._arguments = map_tensors(stand_in, (call.args, call.kwargs), kind=torch.Tensor)
        where = result.device.type
        self._autocast = where, torch.get_autocast_dtype(where), torch.is_autocast_enabled(where)

    def compute(self, xp: ArrayModule, *arrays: Array, **attrs: Any) -> Any:
        results = tuple(map(as_array, self._again(arrays, ())[1]))
        return results if len(results) > 1 else results[0]

    def kept(self, wrt: int, count: int) -> tuple[int, ...]:
        return (OUT, *range(count))

    def vjps(self, wrts: list[int], known: list[Value], attrs: dict[str, Any]) -> list[Value]:
        heads, before = (x if isinstance(x, tuple | list) else [x] for x in known[:2])
        sources, results = self._again(known[2:], wrts)
        if not all(map(_are_alike, before, map(as_array, results))):
            raise GradientError(f"{self} gives another result when it is called again.")
        ends = [(y, g) for y, g in zip(results, heads, strict=True) if y.requires_grad]
        found: dict[int, Any] = {}
        if ends and sources:
            with pause():
                shares = torch.autograd.grad(
                    [y for y, _ in ends],
                    list(sources.values()),
                    [Form.of(y).tensor(g) for y, g in ends],
                    allow_unused=True,
                )
            found = dict(zip(sources, shares, strict=True))
        return [_share(found.get(wrt), known[wrt + 2]) for wrt in wrts]

    def _again(
        self, arrays: Sequence[Array], wrts: Sequence[int]
    ) -> tuple[dict[int, torch.Tensor], list[torch.Tensor]]:
        """The inputs at `wrts`, and the results."""
        sources = {}

        def tensor(place: Place) -> torch.Tensor:
            position, form, is_updated = self._inputs[place]
            x = form.tensor(arrays[position])
            if position in wrts:
                sources[position] = x.requires_grad_()
            return x.clone() if is_updated else x

        with pause(), torch.inference_mode(False), torch.enable_grad(), drawing(self._draws):
            call = Invocation(self._function, *map_tensors(tensor, self._arguments, kind=Place))
            with torch.autocast(*self._autocast):
                return sources, results_of(call, call())


def results_of(call: Invocation, returned: Any) -> list[torch.Tensor]:
    """`x[0] = 1` returns nothing, and its result is `x`."""
    return tensors_of(returned) or call.written()


class Unseen(Op):
    """A step whose forward code was not seen, such as an `autograd.Function`.

    Its `rule` takes the gradient of the result, and gives that of each input.
    """

    kind = Kind.GATHER
    built_in = False
    complex_rule = "own"

    def __init__(self, name: str, form: Form, rule: Callable[[Any], Sequence[Any]]) -> None:
        super().__init__(name)
        self._form, self._rule = form, rule

    def vjps(self, wrts: list[int], known: list[Value], attrs: dict[str, Any]) -> list[Value]:
        with pause(), torch.no_grad():
            shares = self._rule(self._form.tensor(known[0]).clone())  # the rule may write to it
            return [_share(shares[wrt], known[wrt + 2]) for wrt in wrts]


def _share(gradient: torch.Tensor | None, like: Any) -> Array:
    if gradient is None:
        return np.zeros(like.shape, like.dtype)
    return as_array(gradient).astype(like.dtype, copy=False)


def _are_alike(a: Array, b: Array) -> bool:
    if a.shape != b.shape or a.dtype.kind not in "fc" or np.array_equal(a, b):
        return bool(a.shape == b.shape)
    slack = _SLACK * np.abs(a[np.isfinite(a)]).max(initial=0)
    return bool(np.allclose(a, b, rtol=0, atol=slack, equal_nan=True))
