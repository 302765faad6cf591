"""Applying an update rule to one parameter. Our optimisers and MXNet's both go through here.

A rule is a function `(param, grad, state) -> (value, state)`, written in ops. `apply_update` runs
it on tensors and writes its results, which works on any device and while tracing.

The rest of this file only makes an eager step faster, and changes no more than its rounding:

- Ops also take bare NumPy arrays, so a built-in rule is given those. For a small model, making
  tensors would take most of the time.
- `iadd`, `isub` and `imul` let a rule reuse a bare array's memory, and stay pure on tensors.
- `sgd_shortcut` is plain SGD a second time, as one loop. It has so little arithmetic that the calls
  on the general way would make its step half as long again.
- `update_together` runs a rule as one small program, for a GPU's parameters or the large ones.
- `keep_freed_memory` spares the page faults of allocating the same arrays at every step.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from itertools import islice
from typing import Any

import numpy as np

from nbtensor.arrays.fusing import fused
from nbtensor.arrays.writing import write
from nbtensor.core.base import traced_or_self
from nbtensor.core.modes import pause
from nbtensor.core.nests import leaves_of, refilled
from nbtensor.core.storage import Storage
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import CPU, Array
from nbtensor.graph.dtypes import DType, float16, float32
from nbtensor.graph.op import Value

UpdateRule = Callable[[Value, Value, Any], tuple[Value, Sequence[Value]]]


def upcast(x: Tensor) -> Tensor:
    """`x` in float32 if it is float16, in which 1e-8 is 0 and the square of 256 is infinite."""
    return x.astype(float32) if x.dtype == float16 else x


def is_state_for(part: Tensor, param: Tensor) -> bool:
    """Whether a state still has the dtype and device that its parameter calls for."""
    own, data = part._data, param._data
    if type(own) is type(data) is np.ndarray and own.dtype is data.dtype and own.itemsize > 2:
        return True  # the usual case, sooner
    wanted = float32 if param.dtype == float16 else param.dtype
    return part.dtype == wanted and part._storage.device is param._storage.device


def apply_update(
    rule: UpdateRule, param: Tensor, grad: Tensor, state: Sequence[Tensor], on_arrays: bool
) -> None:
    """Move a parameter and its state by one step of `rule`. That uses up its gradient.

    `on_arrays` says that the rule takes bare arrays, nothing is being traced, and no part of the
    state is a view.
    """
    storage = param._storage
    data: Array = param._data
    if not (on_arrays and storage.device is CPU and param._step is None and data.itemsize > 2):
        return _apply_to_tensors(rule, param, grad, state)
    arrays, given = [], []
    for part in state:
        arrays.append(array := part._storage.opened())
        given.append(array if array.ndim else array[()])  # a scalar computes ten times as fast
    value, following = rule(storage.opened(), grad._data, given)
    if value is not data:
        data[...] = value
    for old, new in zip(arrays, following, strict=True):
        if new is not old:
            old[...] = new
    storage.fresh = False


def _apply_to_tensors(
    rule: UpdateRule, param: Tensor, grad: Tensor, state: Sequence[Tensor]
) -> None:
    with pause():
        value, following = rule(upcast(param), upcast(grad), state)
        pairs = zip((param, *state), (value, *following), strict=True)
        changes = [(old, new) for old, new in pairs if new is not old]
        # A rule may hand back one of its inputs in another's place, as in (new, previous).
        overwritten = {id(old) for old, _ in changes}
        changes = [(old, new.copy() if id(new) in overwritten else new) for old, new in changes]
        for old, new in changes:
            write(old, new)
    traced_or_self(param)._storage.fresh = False


def update_together(
    kind: type,
    settings: dict[str, Any],
    fixed: dict[str, Any],
    params: list[Tensor],
    grads: Mapping[Tensor, Tensor],
    states: Sequence[Sequence[Tensor]],
) -> bool:
    """`apply_update` for each parameter, by a built-in optimiser. If False, nothing has changed.

    `fixed` is `settings` with `float` for each that the program reads at every call.
    """
    pairs = zip(leaves_of(settings), leaves_of(fixed), strict=True)
    numbers = [float(value) for value, built_in in pairs if built_in is float]
    changed = [x for param, state in zip(params, states, strict=True) for x in (param, *state)]
    operands = [*changed, *map(grads.__getitem__, params), *numbers]
    about = {"kind": kind, "fixed": fixed, "lengths": tuple(map(len, states))}
    if fused(_updated, operands, len(changed), **about) is None:
        return False
    for param in params:
        param._storage.fresh = False
    return True


def _updated(*operands: Value, kind: type, fixed: Any, lengths: Sequence[int]) -> list[Value]:
    rest = iter(operands)
    params = [(next(rest), tuple(islice(rest, length))) for length in lengths]
    grads = list(islice(rest, len(params)))
    rule: Any = object.__new__(kind)
    vars(rule).update(refilled(fixed, [next(rest) if x is float else x for x in leaves_of(fixed)]))
    results = []
    for (param, state), grad in zip(params, grads, strict=True):
        value, following = rule.update(param, grad, state)
        results += [value, *following]
    return results


# These three leave a tensor as it is, but overwrite a first argument that is a bare array. So a
# rule must not read that argument again.


def iadd(x: Value, y: Value) -> Value:
    if type(x) is not np.ndarray:
        return x + y
    x += y
    return x


def isub(x: Value, y: Value) -> Value:
    if type(x) is not np.ndarray:
        return x - y
    x -= y
    return x


def imul(x: Value, y: Value) -> Value:
    if type(x) is not np.ndarray:
        return y * x
    x *= y
    return x


def sgd_shortcut(
    params: list[Tensor], states: Mapping[Tensor, Sequence[Tensor]], lr: float, momentum: float
) -> bool:
    """A whole step of SGD, if every parameter is on the CPU and has a fresh gradient and a state.

    Otherwise it changes nothing, and returns False.
    """
    work: list[tuple[Storage, Array, Storage]] = []
    for param in params:
        storage, state = param._storage, states.get(param)
        if not storage.fresh or (grad := storage.grad) is None or not state:
            return False
        data, velocity = param._data, state[0]._data
        if type(data) is not np.ndarray or type(velocity) is not np.ndarray:
            return False
        if data.dtype is not velocity.dtype:  # it is float16, or has been cast
            return False
        work.append((storage, grad._data, state[0]._storage))
    dtype = None
    for storage, direction, kept in work:
        data = storage.opened()
        if data.dtype is not dtype:
            rate, decay = _as_arrays(lr, momentum, dtype := data.dtype)
        if momentum:
            velocity = kept.opened()
            velocity *= decay
            velocity += direction
            direction = velocity
        data -= rate * direction
        storage.fresh = False
    return True


@lru_cache(maxsize=8)
def _as_arrays(first: float, second: float, dtype: DType) -> tuple[Array, Array]:
    """NumPy takes longer to convert a Python float than to multiply a small array by it."""
    return np.array(first, dtype), np.array(second, dtype)


@cache
def keep_freed_memory() -> None:
    """Have glibc hold on to some 60 MB of freed memory. Other allocators ignore this.

    It gives memory back to the system once it holds twice the largest block freed so far, and each
    page then costs a fault to get again: half the time of an LSTM's step. One large block, never
    touched and freed at once, raises that limit. Blocks above 32 MB do not count.
    """
    np.empty(30 * 2**20, np.uint8)
