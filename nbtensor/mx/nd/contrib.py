"""The operators that MXNet kept apart as experiments, and its loops."""

from collections.abc import Callable
from typing import Any

from nbtensor.core.nests import leaves_of, map_leaves, refilled
from nbtensor.mx import nd
from nbtensor.mx.lifting import lift_operators

globals().update(_FUNCTIONS := lift_operators("contrib"))
__all__ = ["cond", "foreach", "while_loop"]
__all__ += _FUNCTIONS


def _stacked(steps: list[Any]) -> Any:
    """The outputs of all steps, in the form of one step's."""
    columns = zip(*map(leaves_of, steps), strict=True)
    return refilled(steps[0], (nd.stack(*column) for column in columns))


def foreach(body: Callable[..., Any], data: Any, init_states: Any) -> tuple[Any, Any]:
    """Run `outputs, states = body(row, states)` over the rows of `data`.

    Returns the outputs, stacked, and the last states. Each may be an array or a list of them.
    """
    states, steps = init_states, []
    for rows in zip(*leaves_of(data), strict=True):
        outputs, states = body(refilled(data, rows), states)
        steps.append(outputs)
    return _stacked(steps), states


def while_loop(
    cond: Callable[..., Any],
    func: Callable[..., Any],
    loop_vars: Any,
    max_iterations: int | None = None,
) -> tuple[Any, Any]:
    """Run `outputs, loop_vars = func(*loop_vars)` as long as `cond(*loop_vars)` holds.

    Returns the outputs, stacked and padded with zeros to `max_iterations` rows, and the variables.
    """
    if max_iterations is None:
        raise ValueError("while_loop needs max_iterations: the number of rows of its outputs.")
    steps: list[Any] = []
    while len(steps) < max_iterations and cond(*leaves_of(loop_vars)):
        outputs, loop_vars = func(*leaves_of(loop_vars))
        steps.append([] if outputs is None else outputs)
    if not steps:
        return [], loop_vars
    blank = map_leaves(nd.zeros_like, steps[0])
    return _stacked(steps + [blank] * (max_iterations - len(steps))), loop_vars


def cond(pred: Any, then_func: Callable[[], Any], else_func: Callable[[], Any]) -> Any:
    """`then_func()` if the one element of `pred` is not 0, otherwise `else_func()`."""
    return then_func() if pred else else_func()


def __getattr__(name: str) -> Any:
    raise AttributeError(
        f"nbtensor.mx does not have nd.contrib.{name}. Write it with nd, or as an "
        "autograd.Function."
    )
