"""`mx.lr_scheduler`: learning rates by the number of the update.

As in MXNet, a scheduler keeps its latest rate in `base_lr`, so the stepwise ones never go back.
"""

import math
from itertools import pairwise

__all__ = [
    "CosineScheduler", "FactorScheduler", "LRScheduler", "MultiFactorScheduler", "PolyScheduler",
]  # fmt: skip


class LRScheduler:
    """The base of schedulers. A subclass defines `__call__(num_update)`.

    Args:
        base_lr: The rate after the warm-up. An optimizer's `learning_rate` replaces it.
        warmup_steps: How many updates the warm-up takes.
        warmup_begin_lr: The rate at which it begins.
        warmup_mode: "linear" climbs to `base_lr`, and "constant" stays.
    """

    def __init__(
        self,
        base_lr: float = 0.01,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        if warmup_steps < 0 or warmup_begin_lr > base_lr:
            raise ValueError(
                f"A warm-up cannot go from {warmup_begin_lr} to {base_lr} in {warmup_steps} steps. "
                "Begin at base_lr or below, and take 0 steps or more."
            )
        if warmup_mode not in ("linear", "constant"):
            raise ValueError(f"warmup_mode is {warmup_mode!r}. Choose 'linear' or 'constant'.")
        self.base_lr = self.warmup_final_lr = base_lr
        self.warmup_steps, self.warmup_begin_lr = warmup_steps, warmup_begin_lr
        self.warmup_mode = warmup_mode

    def get_warmup_lr(self, num_update: int) -> float:
        """The rate of an update that falls in the warm-up."""
        share = num_update / self.warmup_steps if self.warmup_mode == "linear" else 0
        return self.warmup_begin_lr + share * (self.warmup_final_lr - self.warmup_begin_lr)

    def __call__(self, num_update: int) -> float:
        if num_update < self.warmup_steps:
            return self.get_warmup_lr(num_update)
        self._advance(num_update)
        return self.base_lr

    def _advance(self, num_update: int) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(num_update).")


def _checked_factor(factor: float) -> float:
    if factor > 1:
        raise ValueError(f"factor is {factor}, so the rate would grow. Pass at most 1.")
    return factor


class FactorScheduler(LRScheduler):
    """Multiplies the rate by `factor` after every `step` updates, down to `stop_factor_lr`."""

    def __init__(
        self,
        step: int,
        factor: float = 1,
        stop_factor_lr: float = 1e-8,
        base_lr: float = 0.01,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        super().__init__(base_lr, warmup_steps, warmup_begin_lr, warmup_mode)
        if step < 1:
            raise ValueError(f"FactorScheduler: step is {step}. Pass 1 or more.")
        self.step, self.factor, self.stop_factor_lr = step, _checked_factor(factor), stop_factor_lr
        self.count = 0

    def _advance(self, num_update: int) -> None:
        if (due := math.ceil((num_update - self.count) / self.step) - 1) > 0:
            self.count += due * self.step
            self.base_lr = max(self.base_lr * self.factor**due, self.stop_factor_lr)


class MultiFactorScheduler(LRScheduler):
    """Multiplies the rate by `factor` after each of the updates that the list `step` names."""

    def __init__(
        self,
        step: list[int],
        factor: float = 1,
        base_lr: float = 0.01,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        super().__init__(base_lr, warmup_steps, warmup_begin_lr, warmup_mode)
        if not step or any(a >= b for a, b in pairwise([0, *step])):
            raise ValueError(f"MultiFactorScheduler: step is {step}. Pass rising numbers from 1.")
        self.step, self.factor = step, _checked_factor(factor)
        self.cur_step_ind = 0

    def _advance(self, num_update: int) -> None:
        for edge in self.step[self.cur_step_ind :]:
            if num_update > edge:
                self.cur_step_ind += 1
                self.base_lr *= self.factor


class _Curve(LRScheduler):
    """From `base_lr` to `final_lr` at the update `max_update`."""

    def _set_ends(self, max_update: int, final_lr: float) -> None:
        if max_update < 1:
            raise ValueError(f"{type(self).__name__}: max_update is {max_update}. Pass 1 or more.")
        self.base_lr_orig, self.final_lr = self.base_lr, final_lr
        self.max_update, self.max_steps = max_update, max_update - self.warmup_steps

    def _advance(self, num_update: int) -> None:
        if num_update <= self.max_update:
            left = self._height((num_update - self.warmup_steps) / self.max_steps)
            self.base_lr = self.final_lr + left * (self.base_lr_orig - self.final_lr)

    def _height(self, progress: float) -> float:
        raise NotImplementedError


class PolyScheduler(_Curve):
    """Falls to `final_lr` at the update `max_update`, as (1 - progress) ** `pwr`."""

    def __init__(
        self,
        max_update: int,
        base_lr: float = 0.01,
        pwr: float = 2,
        final_lr: float = 0,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        super().__init__(base_lr, warmup_steps, warmup_begin_lr, warmup_mode)
        self._set_ends(max_update, final_lr)
        self.power = pwr

    def _height(self, progress: float) -> float:
        return (1 - progress) ** self.power


class CosineScheduler(_Curve):
    """Falls to `final_lr` at the update `max_update`, along half a cosine."""

    def __init__(
        self,
        max_update: int,
        base_lr: float = 0.01,
        final_lr: float = 0,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        super().__init__(base_lr, warmup_steps, warmup_begin_lr, warmup_mode)
        self._set_ends(max_update, final_lr)

    def _height(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2
