"""Schedules. Each maps the number of steps taken to a factor on the learning rate.

They remember nothing and are written in tensor ops, so they also run inside compiled training.
`PlateauDecay` goes by scores instead, and the optimiser remembers those for it.
"""

import math
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any, Literal, NamedTuple, Never

from nbtensor.arrays.creation import asarray
from nbtensor.arrays.elementwise import cos, maximum, minimum, sqrt, where
from nbtensor.core.name_hints import refuse_keywords
from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import float64


class _Schedule:
    """Call it with a step, or an array of steps to plot it."""

    def __call__(self, step: Any) -> Tensor:
        return self.factor(asarray(step, float64))

    def factor(self, step: Tensor) -> Tensor:
        """What the learning rate is multiplied by once `step` steps have been taken."""
        raise NotImplementedError

    def _set(self, **settings: Any) -> None:
        for name, value in settings.items():
            counts = name in ("steps", "every")
            if isinstance(value, int | float) and not (value >= 1 if counts else value >= 0):
                raise ValueError(
                    f"{type(self).__name__}: {name} is {value}. It must be {counts:d} or more."
                )
        vars(self).update(settings)

    def __setattr__(self, name: str, value: Any) -> None:
        # Compiled code has the old numbers built in, and would not notice.
        raise AttributeError("A schedule cannot change. Set optimizer.schedule to a new one.")

    def __repr__(self) -> str:
        settings = (f"{name}={value!r}" for name, value in vars(self).items() if value is not None)
        return f"{type(self).__name__}({', '.join(settings)})"


def _glide(start: float, end: float, progress: Tensor) -> Tensor:
    """Half a cosine wave from `start` to `end`, as `progress` goes from 0 to 1."""
    return end + (start - end) * (1 + cos(math.pi * minimum(progress, 1))) / 2


class StepDecay(_Schedule):
    """Multiplies the rate by `gamma` after each `every` steps."""

    every: int
    gamma: float

    def __init__(self, every: int, gamma: float = 0.1) -> None:
        self._set(every=every, gamma=gamma)

    def factor(self, step: Tensor) -> Tensor:
        return self.gamma ** (step // self.every)


class MultiStepDecay(_Schedule):
    """Multiplies the rate by `gamma` at each of the `milestones`."""

    milestones: tuple[int, ...]
    gamma: float

    def __init__(self, milestones: Iterable[int], gamma: float = 0.1) -> None:
        self._set(milestones=tuple(milestones), gamma=gamma)

    def factor(self, step: Tensor) -> Tensor:
        factor = 0 * step + 1
        for milestone in self.milestones:
            factor = where(step >= milestone, factor * self.gamma, factor)
        return factor


class ExponentialDecay(_Schedule):
    """Multiplies the rate by `gamma` at every step."""

    gamma: float

    def __init__(self, gamma: float) -> None:
        self._set(gamma=gamma)

    def factor(self, step: Tensor) -> Tensor:
        return self.gamma**step


class LinearDecay(_Schedule):
    """A straight line from 1 to `end` in `steps` steps. It then stays there."""

    steps: int
    end: float

    def __init__(self, steps: int, end: float = 0.0) -> None:
        self._set(steps=steps, end=end)

    def factor(self, step: Tensor) -> Tensor:
        return 1 + (self.end - 1) * minimum(step / self.steps, 1)


class CosineDecay(_Schedule):
    """Half a cosine wave from 1 to `end` in `steps` steps. It then stays there, or restarts."""

    steps: int
    end: float
    restart: bool

    def __init__(self, steps: int, end: float = 0.0, *, restart: bool = False) -> None:
        self._set(steps=steps, end=end, restart=restart)

    def factor(self, step: Tensor) -> Tensor:
        return _glide(1, self.end, (step % self.steps if self.restart else step) / self.steps)


class InverseSqrtDecay(_Schedule):
    """1 / sqrt(1 + step / steps). After a warm-up as long, it is the first transformer's."""

    steps: int

    def __init__(self, steps: int) -> None:
        self._set(steps=steps)

    def factor(self, step: Tensor) -> Tensor:
        return 1 / sqrt(1 + step / self.steps)


class OneCycle(_Schedule):
    """Glides from `start` up to 1 in the share `rise` of `steps` steps, then down to `end`."""

    steps: int
    rise: float
    start: float
    end: float

    def __init__(
        self, steps: int, rise: float = 0.3, start: float = 0.04, end: float = 4e-6
    ) -> None:
        self._set(steps=steps, rise=rise, start=start, end=end)
        if not 1 < rise * steps < steps:
            raise ValueError(
                f"OneCycle: rise={rise} of {steps} steps leaves no room to rise and fall. Pass a "
                "share below 1 that comes to more than one step."
            )

    def factor(self, step: Tensor) -> Tensor:
        peak, last = self.rise * self.steps - 1, self.steps - 1
        falling = _glide(1, self.end, (step - peak) / (last - peak))
        return where(step <= peak, _glide(self.start, 1, step / peak), falling)


class Warmup(_Schedule):
    """A straight line from 1 / steps up to 1. The schedule `then` follows, counting from 0."""

    steps: int
    then: Callable[[Tensor], Any] | None

    def __init__(self, steps: int, then: Callable[[Tensor], Any] | None = None) -> None:
        self._set(steps=steps, then=then)

    def factor(self, step: Tensor) -> Tensor:
        after = 1 if self.then is None else self.then(maximum(step - self.steps, 0))
        return where(step < self.steps, (step + 1) / self.steps, after)


class Plateau(NamedTuple):
    """What an optimiser remembers of the scores that it has observed. At first it is all 0."""

    sign: float = 0  # 1 if lower scores are better, or -1
    best: float = 0  # times the sign
    waited: float = 0  # scores since the best; during a cooldown, below 0


class PlateauDecay(_Schedule):
    """Multiplies `lr` by `gamma` when more than `patience` scores in a row beat no earlier one.

    Under `fit`, each evaluation gives a score. In a loop of your own, call
    `optimizer.observe(score)`. It changes `lr` itself, and that of each group, so its factor is 1.

    Args:
        mode: Whether "min" or "max" is best.
        threshold: By how much a score must beat the best to count as better.
        threshold_mode: "rel" if the threshold is a share of the best score's size, or "abs".
        cooldown: How many scores to let pass after lowering the rate, before counting again.
        min_lr: No rate is lowered below this.
        monitor: The name in the history that `fit` goes by. By default "val_loss", or with no
            validation data "loss": its mean since the last evaluation.
    """

    patience: int
    gamma: float
    mode: str
    threshold: float
    threshold_mode: str
    cooldown: int
    min_lr: float
    monitor: str | None

    def __init__(
        self,
        patience: int = 10,
        gamma: float = 0.1,
        *,
        mode: Literal["min", "max"] = "min",
        threshold: float = 1e-4,
        threshold_mode: Literal["rel", "abs"] = "rel",
        cooldown: int = 0,
        min_lr: float = 0.0,
        monitor: str | None = None,
        **misspelt: Never,
    ) -> None:
        if misspelt:
            refuse_keywords(misspelt)
        if not (isinstance(patience, Integral) and isinstance(cooldown, Integral)):
            raise TypeError(
                f"PlateauDecay: patience is {patience!r:.40} and cooldown is {cooldown!r}. Pass "
                "whole numbers, as in optim.Adam(params, schedule=optim.PlateauDecay(5, 0.5))."
            )
        if not 0 < gamma < 1:
            raise ValueError(f"PlateauDecay: gamma is {gamma}. It must be above 0 and below 1.")
        if mode not in ("min", "max") or threshold_mode not in ("rel", "abs"):
            raise ValueError(
                f"PlateauDecay: mode is {mode!r} and threshold_mode is {threshold_mode!r}. Choose "
                "'min' or 'max', and 'rel' or 'abs'."
            )
        self._set(patience=int(patience), gamma=gamma, mode=mode, threshold=threshold)
        self._set(threshold_mode=threshold_mode, cooldown=int(cooldown), min_lr=min_lr)
        self._set(monitor=monitor)

    def factor(self, step: Tensor) -> Tensor:
        return 0 * step + 1

    def _after(self, score: float, seen: Plateau) -> tuple[Plateau, bool]:
        """What to remember after this score, and whether to lower the rate. NaN beats nothing."""
        sign = 1 if self.mode == "min" else -1
        _, best, waited = seen if seen.sign == sign else (sign, math.inf, 0)
        is_share = self.threshold_mode == "rel" and math.isfinite(best)
        if sign * score < best - self.threshold * (abs(best) if is_share else 1):
            return Plateau(sign, sign * score, min(waited + 1, 0)), False
        is_stuck = waited >= self.patience
        return Plateau(sign, best, -self.cooldown if is_stuck else waited + 1), is_stuck

    def _lowered(self, lr: float) -> float:
        return min(lr, max(lr * self.gamma, self.min_lr))


def plateau_in(schedule: Any) -> PlateauDecay | None:
    """The schedule if it is a `PlateauDecay`, or the one that follows its warm-up."""
    while isinstance(schedule, Warmup):
        schedule = schedule.then
    return schedule if isinstance(schedule, PlateauDecay) else None


BUILT_IN = {kind.__name__: kind for kind in _Schedule.__subclasses__()}
