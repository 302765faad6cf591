"""L-BFGS: steps that allow for the loss's curvature, as the latest gradients reveal it.

It sees all the parameters as one vector, and decides by the values of the loss. So it has a `step`
of its own, which works on bare arrays, and no rule for one parameter.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Integral
from typing import Any, Literal, NoReturn
from weakref import ref

import numpy as np

from nbtensor.arrays.creation import zeros, zeros_like
from nbtensor.capture.undo import overwrite
from nbtensor.core import generator, gradients
from nbtensor.core.modes import MODE, record
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import Array, array_module, using
from nbtensor.graph.dtypes import float16, float32, int64
from nbtensor.graph.errors import ShapeError, refusal
from nbtensor.optim import clipping
from nbtensor.optim.line_search import Point, strong_wolfe
from nbtensor.optim.optimizer import Optimizer, Params, Schedule, State

_LEAST_CURVATURE = 1e-10  # a move along which the slope rose by less says nothing reliable
_RESOLUTION = 1e-9  # of the line search, in the parameter that moves most


class LBFGS(Optimizer):
    """A quasi-Newton method, for a smooth loss on all the data at once. Call `step(closure)`.

    It remembers 2 * `history_size` vectors, each as large as all the parameters together.

    Args:
        lr: The distance that each line search tries first, as a share of the estimated best one.
        max_iter: The most iterations in one step.
        max_eval: No iteration starts after this many calls of the closure. By default, 1.25 times
            `max_iter`.
        tolerance_grad: A step ends when no element of the gradient is larger.
        tolerance_change: A step ends when the loss, or every parameter, changes by less.
        history_size: How many of the latest moves the curvature is estimated from.
        line_search_fn: "strong_wolfe", or None to take the first distance unchecked.
        schedule: A function from the number of steps taken to a factor on `lr`.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: Literal["strong_wolfe"] | None = "strong_wolfe",
        *,
        schedule: Schedule | None = None,
    ) -> None:
        super().__init__(params, lr, schedule=schedule)
        self.max_iter, self.max_eval = max_iter, max_eval
        self.tolerance_grad = self._checked("tolerance_grad", tolerance_grad)
        self.tolerance_change = self._checked("tolerance_change", tolerance_change)
        self.history_size, self.line_search_fn = history_size, line_search_fn
        self._rules()[0][0]._check()

    def _check(self) -> None:
        """Settings may change at any time, and a model may move."""
        for name in ("max_iter", "max_eval", "history_size"):
            count = getattr(self, name)
            is_count = isinstance(count, Integral) and int(count) > 0
            if not is_count and (name, count) != ("max_eval", None):
                raise ValueError(f"LBFGS: {name} is {count!r}. Pass a whole number, 1 or more.")
        if self.line_search_fn not in ("strong_wolfe", None):
            raise ValueError(
                f"LBFGS: line_search_fn is {self.line_search_fn!r}. Choose 'strong_wolfe' or None."
            )
        if self.clip_norm is not None or self.clip_value is not None:
            raise ValueError(
                "LBFGS needs the true gradients. Set clip_norm and clip_value to None."
            )
        if len(kinds := {f"{x.dtype} on {x.device}" for x in self.params}) > 1:
            raise ValueError(
                f"LBFGS joins the parameters into one vector, but they are "
                f"{' and '.join(sorted(kinds))}. Bring them together with model.to(...)."
            )

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        if self.param_groups:
            raise ValueError(
                "LBFGS moves all parameters along one direction, so it has one group. Make a new "
                "LBFGS with a list of them all."
            )
        super().add_param_group(group)

    def initial_state(self, param: Tensor) -> State:
        """The first parameter holds it all: the moves, the changes of gradient, and their count."""
        size = sum(each.size for each in self.params)
        moves, changes = (
            zeros((self.history_size, size), param.dtype, device=param.device) for _ in range(2)
        )
        return moves, changes, zeros((), int64)

    def _state_of(self, param: Tensor) -> State:
        if param is not self.params[0]:
            return ()
        if (old := self._states.get(param)) and len(old[0]) != self.history_size:
            del self._states[param]  # the setting has changed, so the history starts again
        return super()._state_of(param)

    def step(self, closure: Callable[[], Any]) -> Tensor:  # type: ignore[override]
        """Take up to `max_iter` iterations, and return the loss from before them.

        `closure` computes the loss and returns it. It runs inside `record()`, and `backward()` is
        called on its result unless it has done that itself. Each call in one step draws the same
        random numbers. If it raises, the parameters are left where the last iteration ended.
        """
        if MODE.get().trace is not None:
            raise refusal("LBFGS decides by the values of the loss; compile its closure instead")
        if not callable(closure):
            raise TypeError(
                "LBFGS evaluates the loss several times in a step, so step takes a function that "
                "computes it: optimizer.step(lambda: nn.mse_loss(model(X), y))."
            )
        ((rule, _),) = self._rules(self._factor())
        rule._check()
        objective = _Objective(self.params, closure)
        try:
            loss, gradient = objective.evaluate()
            if (rehearsal := MODE.get().rehearsal) is not None:
                rehearsal(self)
                return loss
            history = _History(*rule._state_of(self.params[0]))
            rule._iterate(objective, history, Point(0, loss.item(), 0, gradient))
        finally:
            objective.finish()
        steps = self._steps._storage.opened()
        steps[()] = steps.item() + 1
        return loss

    def _iterate(self, objective: "_Objective", history: "_History", here: Point) -> None:
        budget = self.max_eval or self.max_iter * 5 // 4
        for _ in range(self.max_iter):
            with using(objective.device):
                if _largest(here.gradient) <= self.tolerance_grad:
                    return
                direction = history.direction(here.gradient)
                here = here._replace(distance=0, slope=float(here.gradient @ direction))
                # With no curvature to go by, the gradient's size says nothing about the distance.
                scale = 1 if history.count else min(1, 1 / float(abs(here.gradient).sum()))
                reach = _largest(direction)
            if not (math.isfinite(here.loss) and math.isfinite(here.slope)):
                return objective.move(direction, math.nan)  # as any optimiser would: it must show
            if here.slope >= -self.tolerance_change:
                return
            along = partial(objective.along, direction)
            if self.line_search_fn is None:
                there = along(scale * self.lr)
            else:
                there = strong_wolfe(along, here, scale * self.lr, _RESOLUTION / reach)
            objective.move(direction, there.distance)
            if there.distance == 0:  # the next step would fail in the same way
                return history.forget()
            with using(objective.device):
                history.add(direction * there.distance, there.gradient - here.gradient)
            change = min(reach * there.distance, abs(there.loss - here.loss))
            if change < self.tolerance_change or objective.evaluations >= budget:
                return
            here = there

    def minimize(self, loss: Tensor, *, name: str | None = None) -> NoReturn:
        """It raises: a step of L-BFGS is no fixed graph."""
        raise TypeError(
            "LBFGS decides by the values of the loss, so a static graph cannot hold its step. Use "
            "optimizer.step(closure), or nbt.fit."
        )


def _largest(vector: Array) -> float:
    return float(abs(vector).max()) if vector.size else 0.0


class _Objective:
    """The loss and its gradient during one step, as functions of one vector."""

    def __init__(self, params: list[Tensor], closure: Callable[[], Any]) -> None:
        self._params, self._closure, self._random = params, closure, generator.get_state()
        self.device, self.evaluations = params[0].device, 0
        self._dtype = float32 if params[0].dtype == float16 else params[0].dtype
        self._origin = self._joined([param._data for param in params])
        self._has_left = False  # the parameters are away from the origin

    def evaluate(self) -> tuple[Tensor, Array]:
        """The loss and the gradient, where the parameters are now."""
        params = self._params
        generator.set_state(self._random)
        gradients.clear(params)
        with record():
            loss = self._closure()
        if not isinstance(loss, Tensor):
            raise TypeError(f"LBFGS: the closure returned {loss!r:.40}. Return the loss, a tensor.")
        if loss.size != 1:
            raise ShapeError(f"LBFGS: the loss has shape {loss.shape}. Return its .mean().")
        if all(param._storage.grad is None for param in params):
            loss.backward()
        found = clipping.fresh_gradients("LBFGS.step()", params)
        gradients.unused().stepping(ref(param._storage) for param in params)
        self.evaluations += 1
        parts = (found[x] if x in found else zeros_like(x) for x in params)
        return loss.detach(), self._joined([part._data for part in parts])

    def along(self, direction: Array, distance: float) -> Point:
        """Try a point."""
        self._has_left = True
        with using(self.device):
            self._place(self._origin + distance * direction)
        with np.errstate(all="ignore"):  # a try that goes too far may overflow, and is then undone
            loss, gradient = self.evaluate()
            with using(self.device):
                return Point(distance, loss.item(), float(gradient @ direction), gradient)

    def move(self, direction: Array, distance: float) -> None:
        """Settle on a point."""
        with using(self.device):
            self._origin, self._has_left = self._origin + distance * direction, True
        self._place(self._origin)
        self._has_left = False

    def finish(self) -> None:
        """Undo a try that was cut short, and use the gradients up."""
        if self._has_left:
            self._place(self._origin)
        for param in self._params:
            param._storage.fresh = False

    def _joined(self, parts: list[Any]) -> Array:
        with using(self.device):
            flat = [part.reshape(-1).astype(self._dtype, copy=False) for part in parts]
            return array_module(self.device).concatenate(flat)

    def _place(self, vector: Array) -> None:
        start = 0
        for param in self._params:
            part, start = vector[start : start + param.size], start + param.size
            if param._storage.attached:  # not one that is frozen
                overwrite(param, part.reshape(param.shape))


class _History:
    """The latest moves, each with the change of the gradient that it caused, in a ring of rows."""

    def __init__(self, moves: Tensor, changes: Tensor, count: Tensor) -> None:
        self._moves, self._changes = moves._storage.opened(), changes._storage.opened()
        self._count = count._storage.opened()
        self._curvatures: dict[int, float] = {}  # move @ change, by row

    @property
    def count(self) -> int:
        return int(self._count)

    def add(self, move: Array, change: Array) -> None:
        if (curvature := float(move @ change)) > _LEAST_CURVATURE:
            row = self.count % len(self._moves)
            self._moves[row], self._changes[row], self._curvatures[row] = move, change, curvature
            self._count[...] = self.count + 1

    def forget(self) -> None:
        self._count[...] = 0

    def direction(self, gradient: Array) -> Array:
        """-gradient, times the estimate of the inverse Hessian: the two-loop recursion."""
        moves, changes, curvatures = self._moves, self._changes, self._curvatures
        newest_first = [n % len(moves) for n in reversed(range(self.count)[-len(moves) :])]
        direction, shares = -gradient, {}
        for row in newest_first:
            if row not in curvatures:
                curvatures[row] = float(moves[row] @ changes[row])
            shares[row] = (moves[row] @ direction) / curvatures[row]
            direction -= shares[row] * changes[row]
        for row in newest_first[:1]:
            direction *= curvatures[row] / (changes[row] @ changes[row])
        for row in reversed(newest_first):
            direction += (shares[row] - (changes[row] @ direction) / curvatures[row]) * moves[row]
        return direction
