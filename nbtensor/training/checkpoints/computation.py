"""What a model, its loss and its schedule compute, in a form that a checkpoint can compare.

It is the result of one pass over fixed rows, which any release on any machine gives again to
within rounding. A threshold that those rows do not reach shows only in the settings of the ops.
These are compared only under the same version, as another may use other ops for one function.
"""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from nbtensor.arrays.creation import asarray
from nbtensor.capture.undo import restoring
from nbtensor.compiler.interrupts import interrupts_deferred
from nbtensor.core.modes import Switch, record
from nbtensor.core.nests import leaves_of
from nbtensor.core.tensor import Tensor
from nbtensor.data.batching import as_tensors
from nbtensor.data.checks import Columns
from nbtensor.graph.devices import CPU, move
from nbtensor.graph.dtypes import float64
from nbtensor.graph.node import Node
from nbtensor.graph.op import OPS
from nbtensor.graph.walk import ancestry
from nbtensor.optim.optimizer import Optimizer
from nbtensor.training import randomness
from nbtensor.training.checkpoints import digests
from nbtensor.training.checkpoints.python_state import PythonState
from nbtensor.training.learner import Learner
from nbtensor.training.named_losses import as_float, numbers_in
from nbtensor.training.rehearsal import is_pure, rehearsing

Parts = dict[str, list[float]]
Computation = dict[str, Any]  # "results" and "ops", which are Parts, and the "library"

_ROWS, _SCHEDULE_STEPS = 64, 64
_SETTING_SHARE = 1e-4  # by which an op's setting may differ, as it may have been computed
_NEAR_ZERO = 1e-5
_GRADIENTS = "the size of the gradients"


def measure(learner: Learner, rows: Columns) -> Computation:
    """It leaves no trace. What cannot be computed on these rows is left out."""
    like = learner.optimizer.params[0]
    results, ops = Parts(), Parts()
    for count in sorted({min(_ROWS, len(rows[0])), len(rows[0])}):  # it may need a whole batch
        with suppress(Exception), _undone(learner):
            batch = as_tensors([np.array(x[:count]) for x in rows], like.dtype, like.device)
            (_one_pass if learner.step is None else _one_step)(learner, batch, results, ops)
        if results:
            break
    with suppress(Exception), _undone(learner):
        if learner.loss is not None:
            batch = as_tensors([np.array(x[:count]) for x in rows], like.dtype, like.device)
            results["the model's output outside training"] = _summary(learner.model(*batch[:-1]))
    with suppress(Exception), _undone(learner):
        factors = (factor for each in learner.optimizers for factor in _factors(each))
        results["the schedule of the steps so far"] = list(factors)
    return {"results": results, "ops": ops, "library": f"{_library()} on {like.device}"}


def _one_pass(learner: Learner, batch: Sequence[Tensor], results: Parts, ops: Parts) -> None:
    with record(keep=True):
        sources = [x._node() for x in batch]
        output, loss = learner.forward(batch)
    ops |= _ops(loss._node(), sources)
    results |= {"the loss": [loss.item()], "the model's output": _summary(output)}
    results["the update of the buffers"] = _summary(learner.buffers)
    loss.backward()
    results[_GRADIENTS] = _summary([p.grad for p in learner.params])[::4]


def _one_step(learner: Learner, batch: Sequence[Tensor], results: Parts, ops: Parts) -> None:
    """A step that does more than compute is not run: saving must have no effects."""
    if is_pure(learner, batch):
        with rehearsing(learner, pure=True) as seen:
            losses = numbers_in(learner.call(batch), (), learner.rows_of(batch))
            results |= {f"the step's {name}": [as_float(x)] for name, x in losses.items()}
            results[_GRADIENTS] = _summary([[*grads.values()] for grads in seen.values()])[::4]


def _factors(optimizer: Optimizer) -> list[float]:
    schedule = optimizer.schedule or (lambda _: 1.0)
    steps = np.linspace(0, optimizer.steps - 1, _SCHEDULE_STEPS).round()
    return [asarray(schedule(asarray(step, float64)), float64).item() for step in steps]


def differences(saved: Computation, learner: Learner, rows: Columns) -> list[str]:
    """In words, where "there" is the checkpoint. There are none if the two compute the same."""
    dtype = learner.optimizer.params[0].dtype
    share = float(max(np.finfo(dtype).eps, np.finfo(np.float32).eps)) ** 0.5  # half the digits
    now = measure(learner, rows)
    if faults := _faults(saved, now, share):  # what differs from call to call proves nothing
        randomness.advance()
        unsteady = _faults(now, measure(learner, rows), share)
        return [words for part, words in faults.items() if part not in unsteady]
    return []


def _faults(there: Computation, here: Computation, share: float) -> dict[str, str]:
    faults = {}
    if there["library"] == here["library"] and there["ops"] and here["ops"]:
        for op in sorted(there["ops"] | here["ops"]):
            old, new = there["ops"].get(op), here["ops"].get(op)
            if old is None or new is None:
                faults[op] = f"a step has {op} only {'there' if old else 'here'}"
            elif not _close(old, new, _SETTING_SHARE, 0):
                faults[op] = f"{op} has other settings or operands, or another number of uses"
    for part, old in there["results"].items():
        new = here["results"].get(part)
        size = float(np.abs(np.nan_to_num(old, posinf=0, neginf=0)).max(initial=0))
        loose = 30 if part == _GRADIENTS else 1  # rounding can take a unit across ReLU's kink
        if new is None:
            faults[part] = f"{part} cannot be computed here"
        elif not _close(old, new, 0, loose * (share * size + _NEAR_ZERO)):
            values = f"is {old[0]:.5g} there but {new[0]:.5g} here" if part == "the loss" else None
            faults[part] = f"{part} {values or 'differs'}"
    return faults


@cache
def _library() -> int:
    """It tells this nbtensor from any other, also between releases."""
    return zlib.crc32(
        b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[2].rglob("*.py"))))
    )


def _close(old: list[float], new: list[float], share: float, amount: float) -> bool:
    return len(old) == len(new) and np.allclose(old, new, share, amount, equal_nan=True)


@contextmanager
def _undone(learner: Learner) -> Iterator[None]:
    with (
        interrupts_deferred(),
        restoring([PythonState(learner)]),
        learner.dry_run(),
        Switch(recording=False, training=False),
        np.errstate(all="ignore"),
    ):
        yield


def _summary(nest: Any) -> list[float]:
    """For each float tensor, its root mean square and three weighted sums of about that size."""
    found: list[float] = []
    for x in leaves_of(nest):
        if isinstance(x, Tensor) and x.dtype.kind == "f" and x.size:
            values = _finite(x._data) / x.size**0.5
            weights = digests.fractions(x.size + 2) - 0.5
            found.append(float(np.linalg.norm(values)))
            found += [float(values @ weights[n : n + x.size]) for n in range(3)]
    return found


def _finite(array: Any) -> Any:
    values = np.array(move(array, CPU), np.float64).reshape(-1)
    values[~(np.abs(values) < 1e30)] = 1.0  # such as the -inf of a mask
    return values


def _ops(loss: Node, sources: list[Node]) -> Parts:
    """By op, the settings and constant operands of all its uses.

    Only those count that depend on the batch or the weights, as any other's result may be cached.
    """
    first, live = min(node.number for node in sources), set(sources)
    uses: dict[str, list[list[float]]] = {}
    for node in ancestry([loss], lambda node: node.number > first):
        if node.number > first and node.inputs and (node.tracked or live & {*node.inputs}):
            live.add(node)
            constants = (x.value for x in node.inputs if x not in live and not x.tracked)
            numbers = [1.0, *_numbers(tuple(node.attrs.values())), *_numbers(tuple(constants))]
            name = node.op.name if OPS.get(node.op.name) is node.op else "a custom function"
            uses.setdefault(name, []).append(numbers)
    return {name: [x for use in sorted(each) for x in use] for name, each in uses.items()}


def _numbers(value: Any) -> list[float]:
    if isinstance(value, tuple):
        return [x for item in value for x in _numbers(item)]
    if isinstance(value, str):
        return [zlib.crc32(value.encode())]
    if isinstance(value, int | float | np.generic | np.ndarray) and np.isrealobj(value):
        values = _finite(np.asarray(value))
        sizes = values if values.size == 1 else np.abs(values)  # so that nothing cancels
        return [float(sizes @ digests.fractions(values.size))]
    return []
