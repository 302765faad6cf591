"""MXNet's optimizer interface: settings, counts and multipliers. `optim` does the stepping."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, TypeVar

import numpy as np

from nbtensor.arrays.creation import asarray, zeros_like
from nbtensor.core.modes import MODE, Switch, pause
from nbtensor.graph.op import Value
from nbtensor.mx.arrays import BaseArray
from nbtensor.ops.arithmetic import maximum, minimum
from nbtensor.optim.updates import apply_update, iadd, is_state_for, keep_freed_memory, upcast

OptimizerT = TypeVar("OptimizerT", bound="type[Optimizer]")
Next = tuple[Value, tuple[Value, ...]]  # a weight and its state


@dataclass(slots=True)
class Update:
    """What differs from one update to the next, and between parameters."""

    lr: float
    wd: float
    t: int  # this parameter's updates, this one included
    name: str


class Optimizer:
    """The base of optimizers. A subclass defines `create_state` and `update`.

    Args:
        rescale_grad: A factor on each gradient. `Trainer.step` divides it by the batch size.
        param_idx2name: Names by index. Only those ending in "_weight" or "_gamma" then decay.
        wd: The weight decay.
        clip_gradient: Hold each element of the rescaled gradient within ± this.
        learning_rate: By default 0.01, or the scheduler's.
        lr_scheduler: A function from the number of the update to the rate.
        sym: Has no effect.
        begin_num_update: The count to begin at.
        multi_precision: Keep and update a float32 copy of each float16 weight.
        param_dict: Gluon parameters by index, for their `lr_mult` and `wd_mult`.
    """

    opt_registry: ClassVar[dict[str, type[Optimizer]]] = {}

    def __init__(
        self,
        rescale_grad: float = 1.0,
        param_idx2name: Mapping[Any, str] | None = None,
        wd: float = 0.0,
        clip_gradient: float | None = None,
        learning_rate: float | None = None,
        lr_scheduler: Any = None,
        sym: Any = None,
        begin_num_update: int = 0,
        multi_precision: bool = False,
        param_dict: Mapping[Any, Any] | None = None,
    ) -> None:
        self.rescale_grad, self.wd, self.clip_gradient = rescale_grad, wd, clip_gradient
        self.lr: Any = 0.01 if learning_rate is None and lr_scheduler is None else learning_rate
        self.lr_scheduler = lr_scheduler
        if lr_scheduler is not None and learning_rate is not None:
            lr_scheduler.base_lr = learning_rate
        self.begin_num_update = self.num_update = begin_num_update
        self._index_update_count: dict[Any, int] = {}
        self.multi_precision = multi_precision
        self.idx2name, self.param_dict = dict(param_idx2name or {}), param_dict or {}
        self.set_lr_mult({})
        self.set_wd_mult({})
        keep_freed_memory()

    @staticmethod
    def register(klass: OptimizerT) -> OptimizerT:
        """Decorate an optimizer's class, so that its name in any case can stand for it."""
        Optimizer.opt_registry[klass.__name__.lower()] = klass
        return klass

    @staticmethod
    def create_optimizer(name: str, **kwargs: Any) -> Optimizer:
        """The registered optimizer of this name, with these settings."""
        if (kind := Optimizer.opt_registry.get(str(name).lower())) is None:
            known = ", ".join(sorted(Optimizer.opt_registry))
            raise ValueError(f"Cannot find optimizer {name!r}. Choose one of {known}.")
        return kind(**kwargs)

    @property
    def learning_rate(self) -> float:
        """The present rate, before any multiplier."""
        return self.lr if self.lr_scheduler is None else self.lr_scheduler(self.num_update)

    def set_learning_rate(self, lr: float) -> None:
        """Change the rate. That is refused if a scheduler sets it."""
        if self.lr_scheduler is not None:
            raise UserWarning("A scheduler sets the learning rate. Change its base_lr instead.")
        self.lr = lr

    def set_lr_mult(self, args_lr_mult: Mapping[Any, float]) -> None:
        """Factors on the rate, by index or name."""
        self.lr_mult = dict(args_lr_mult)

    def set_wd_mult(self, args_wd_mult: Mapping[Any, float]) -> None:
        """Factors on the weight decay, by index or name."""
        spared = (n for n in self.idx2name.values() if not n.endswith(("_weight", "_gamma")))
        self.wd_mult = {**dict.fromkeys(spared, 0.0), **args_wd_mult}

    def create_state(self, index: Any, weight: Any) -> Any:
        """What to remember about a weight: None, an array, or a tuple of them."""
        return None

    def update(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        """Change `weight` and `state` in place."""
        raise NotImplementedError(f"{type(self).__name__} must define update(index, w, g, state).")

    def create_state_multi_precision(self, index: Any, weight: Any) -> Any:
        """`create_state`, beside a float32 copy of the weight if `multi_precision` asks for one."""
        if self.multi_precision and weight.dtype == np.float16:
            master = weight.astype(np.float32)
            return master, self.create_state(index, master)
        return self.create_state(index, weight)

    def update_multi_precision(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        """`update`, with a state from `create_state_multi_precision`."""
        if self.multi_precision and weight.dtype == np.float16:
            master, inner = state
            self.update(index, master, grad.astype(np.float32), inner)
            master.astype(np.float16).copyto(weight)
        else:
            self.update(index, weight, grad, state)

    # Subclasses written for MXNet call these three.

    def _update_count(self, index: Any) -> None:
        count = self._index_update_count.get(index, self.begin_num_update) + 1
        self._index_update_count[index] = count
        if count > self.num_update:
            self.num_update = count

    def _get_lr(self, index: Any) -> float:
        return self.learning_rate * self._multiplier("lr_mult", index)

    def _get_wd(self, index: Any) -> float:
        return self.wd and self.wd * self._multiplier("wd_mult", index)

    def _multiplier(self, which: str, index: Any) -> float:
        if index in self.param_dict:
            return getattr(self.param_dict[index], which)
        table = getattr(self, which)
        return table.get(index, table.get(self.idx2name.get(index), 1.0))


register = Optimizer.register


class Rule(Optimizer):
    """A built-in optimizer. It is a formula for one parameter, `_next`, which `optim` applies.

    It cannot derive from `optim.Optimizer`, which owns its parameters and their states: MXNet's
    `update` is handed both at each call.
    """

    _parts = 0  # how many arrays of zeros, shaped like the weight, it remembers

    def _next(self, now: Update, w: Value, g: Value, state: Any) -> Next:
        """The next weight and state, written in ops so that it runs on bare arrays too."""
        raise NotImplementedError

    def _gradient(self, g: Value, w: Value = None, wd: float = 0.0) -> Value:
        """`g` rescaled, plus `wd * w` in the rules that decay before they clip, and clipped."""
        g = g * float(self.rescale_grad)
        g = iadd(g, wd * w) if wd else g
        return clipped(g, self.clip_gradient) if self.clip_gradient else g

    def create_state(self, index: Any, weight: Any) -> Any:
        with pause():
            like = upcast(weight._tensor)
            parts = [weight._wrap(zeros_like(like), weight._ctx) for _ in range(self._parts)]
        return tuple(parts) if len(parts) > 1 else next(iter(parts), None)

    def update(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        self._update_count(index)
        lr, wd = float(self._get_lr(index)), float(self._get_wd(index))
        now = Update(lr, wd, self._index_update_count[index], self.idx2name.get(index, ""))
        param = weight._tensor
        parts = () if state is None else (state,) if isinstance(state, BaseArray) else state
        if parts and not is_state_for(parts[0]._tensor, param):  # the weight was cast, or has moved
            with Switch(trace=None, recording=False):
                for part in parts:
                    part._tensor = asarray(part._tensor, upcast(param).dtype, device=param.device)
        tensors, on_arrays = [], MODE.get().trace is None
        for part in parts:
            tensors.append(part._tensor)
            on_arrays = on_arrays and part._tensor._step is None
        apply_update(partial(self._next, now), param, grad._tensor, tensors, on_arrays)


def clipped(x: Value, limit: float | None) -> Value:
    return minimum(maximum(x, -float(limit)), float(limit)) if limit and limit > 0 else x
