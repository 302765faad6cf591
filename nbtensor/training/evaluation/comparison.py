"""What a loss compares: which scores with which labels, and which label is only padding.

A loss may be any function, so its name and its type tell nothing. It is called, and watched.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from nbtensor.arrays.creation import asarray
from nbtensor.core.modes import MODE
from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import DTypeError, GradientError
from nbtensor.graph.op import Op
from nbtensor.nn.losses import STAND_IN
from nbtensor.ops import losses
from nbtensor.transforms.grad import grad

Loss = Callable[[Any, Tensor], Any]
ScoreKind = Literal["softmax", "logits", "probabilities"]

_FORMS: dict[Op, ScoreKind] = {
    losses.cross_entropy: "softmax",
    losses.nll_loss: "softmax",
    losses.binary_cross_entropy_with_logits: "logits",
    losses.binary_cross_entropy: "probabilities",
}


@dataclass(frozen=True, eq=False)
class Comparison:
    """A model's scores beside their targets.

    Attributes:
        form: How the loss takes the scores. None if there is no loss to tell.
        of_classes: The loss is known to be one for classes.
        padding: The value of the targets that do not count, if there is one.
        counted: For each element of `targets`, whether it counts. None if all do.
    """

    scores: NDArray[Any]
    targets: NDArray[Any]
    form: ScoreKind | None = None
    of_classes: bool = False
    padding: float | None = None
    counted: NDArray[Any] | None = None

    @property
    def count(self) -> int:
        return int(self.targets.size if self.counted is None else self.counted.sum())


Compare = Callable[[NDArray[Any], NDArray[Any]], Comparison | None]


def compare(loss: Loss, output: Any, target: Tensor) -> Comparison | None:
    """None if the output is not one tensor, and the loss does not single one out."""
    found = _compared(loss, output, target)
    if found and found.counted is not None and target.size and not found.counted.any():
        # Either all is padding, or the loss is flat here, as Dice's is for an empty mask.
        mixed = target.numpy()
        mixed.flat[-1] = not mixed.flat[-1]
        again = _compared(loss, output, _like(mixed, target))
        if not again or again.padding != found.padding:
            return replace(found, padding=None, counted=None)
    return found


def _compared(loss: Loss, output: Any, target: Tensor) -> Comparison | None:
    calls: list[tuple[Op, Any, Any, float | None]] = []
    _with_stand_in(loss, output, target, calls, None)
    if len(calls) != 1:
        return _compared_as_given(loss, output, target) if isinstance(output, Tensor) else None
    ((op, scores, labels, padding),) = calls  # it may have reshaped, shifted or picked them
    scores, labels = asarray(scores), asarray(labels).numpy()
    counted = None if padding is None else labels != padding
    if padding is None:
        each = _element_losses(op, scores)
        idle = _without_gradient(lambda x: _with_stand_in(loss, output, target, [], x), each)
        padding = _padding(idle, target.numpy(), labels)
        if padding is not None:
            counted = ~idle.repeat(labels.size // idle.size).reshape(labels.shape)
    return Comparison(scores.numpy(), labels, _FORMS[op], True, padding, counted)


def _compared_as_given(loss: Loss, output: Tensor, target: Tensor) -> Comparison:
    """For a loss that is not built on one of those for classes."""
    targets, paired = target.numpy(), output.size == target.size

    def padding_at(scores: NDArray[Any]) -> float | None:
        return _padding(
            _without_gradient(lambda x: loss(x, target), _like(scores, output)), targets
        )

    # Real scores will not do: a sure and right answer has no gradient either.
    unsure = np.random.default_rng(0).uniform(0.1, 0.9, output.shape)
    padding = padding_at(unsure)
    if padding is not None and paired:  # a loss may also be flat for some errors, large or small
        near = targets.reshape(output.shape)
        if padding_at(np.where(near > 0.5, near - unsure, near + unsure)) != padding:
            padding = None
    form: ScoreKind = (
        "logits" if paired and _takes_logits(loss, output, target) else "probabilities"
    )
    counted = None if padding is None else targets != padding
    return Comparison(output.numpy(), targets, form, False, padding, counted)


def _with_stand_in(
    loss: Loss, output: Any, target: Tensor, calls: list[Any], each: Tensor | None
) -> Any:
    """The loss, with the built-in losses for classes noted in `calls` and not computed."""

    def stand_in(op: Op, scores: Any, labels: Any, ignored: int | None) -> Tensor | None:
        if op not in _FORMS or MODE.get().trace is not None:  # `jit` would keep the stand-in
            return None
        op.infer(asarray(scores), asarray(labels))
        calls.append((op, scores, labels, ignored))
        return _element_losses(op, asarray(scores)) if each is None else each

    token = STAND_IN.set(stand_in)
    try:
        return loss(output, target)
    finally:
        STAND_IN.reset(token)


def _element_losses(op: Op, scores: Tensor) -> Tensor:
    return _like(np.ones(scores.shape[:-1] if _FORMS[op] == "softmax" else scores.shape), scores)


def _without_gradient(loss_of: Callable[[Tensor], Any], at: Tensor) -> NDArray[Any]:
    """For each element in turn, whether the loss has no gradient there, as under a mask."""
    try:
        return ~(np.abs(grad(loss_of)(at).numpy().reshape(-1)) > 0)
    except (GradientError, DTypeError, ValueError):  # it does not take such scores
        return np.zeros(at.size, bool)


def _padding(idle: NDArray[Any], *candidates: NDArray[Any]) -> float | None:
    """The value that some targets have at all the idle places, and nowhere else."""
    for targets in candidates:
        if idle.any() and idle.size % targets.size == 0:
            places = idle.reshape(targets.size, -1).all(axis=1)
            value = targets.flat[places.argmax()]
            if np.array_equal(places, targets.reshape(-1) == value):
                return float(value)
    return None


def _takes_logits(loss: Loss, output: Tensor, target: Tensor) -> bool:
    """Whether scores far beyond 0 and 1 are better than those, and level off at a loss near 0."""
    yes = np.arange(target.size).reshape(output.shape) % 2
    labels = _like(yes.reshape(target.shape), target)
    with suppress(ValueError):  # it takes nothing but probabilities
        exact, far, farther = (
            float(loss(_like(scores, output), labels))
            for scores in (yes, 16 * yes - 8, 24 * yes - 12)
        )
        little = (exact - far) / 100
        return abs(farther - far) < little and far > -little
    return False


def _like(values: NDArray[Any], x: Tensor) -> Tensor:
    return asarray(values.astype(x.dtype), x.dtype, device=x.device)
