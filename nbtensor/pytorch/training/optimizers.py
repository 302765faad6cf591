"""An optimiser of ours that stands for one of PyTorch's, and shares the memory of its state.

If we have the same rule, a compiled step can apply that. PyTorch's own `step` works in any case.
"""

import copy
import json
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._pytree import tree_map_only

from nbtensor import optim
from nbtensor.arrays.creation import tensor, zeros_like
from nbtensor.core.modes import MODE
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import CPU
from nbtensor.graph.dtypes import float64
from nbtensor.optim.optimizer import Optimizer, State
from nbtensor.pytorch.training.schedules import Schedule
from nbtensor.pytorch.translation import memory
from nbtensor.training.checkpoints.python_state import decode, encode


class _Twin(NamedTuple):
    """One of our optimisers, and PyTorch's names for its settings and for the parts of its state.

    In "part:setting", PyTorch keeps that part only while the setting is on.
    """

    rule: type[Optimizer]
    settings: str
    parts: str


_ADAM = "betas eps weight_decay amsgrad", "exp_avg exp_avg_sq max_exp_avg_sq:amsgrad step"
_TWINS = {
    torch.optim.SGD: _Twin(optim.SGD, "momentum weight_decay nesterov", "momentum_buffer:momentum"),
    torch.optim.Adam: _Twin(optim.Adam, *_ADAM),
    torch.optim.AdamW: _Twin(optim.AdamW, *_ADAM),
    torch.optim.RMSprop: _Twin(
        optim.RMSprop,
        "alpha eps weight_decay momentum centered",
        "square_avg grad_avg:centered momentum_buffer:momentum step",
    ),
    torch.optim.Adagrad: _Twin(optim.Adagrad, "lr_decay weight_decay eps", "sum step"),
    torch.optim.Adadelta: _Twin(
        optim.Adadelta, "rho eps weight_decay", "square_avg acc_delta step"
    ),
}
_NO_TWIN = _Twin(Optimizer, "", "")
_OTHER_SETTINGS = ("maximize", "dampening", "differentiable")  # which our rules lack
_SAVED = "pytorch."  # begins the names of its state in a checkpoint


def _twin_of(theirs: Any) -> tuple[_Twin, str | None]:
    """And if there is none, the reason."""
    name, groups = type(theirs).__name__, theirs.param_groups
    twin = _TWINS.get(type(theirs))
    if twin is None:
        return _NO_TWIN, f"there is no rule for the optimiser {name}"
    if used := [key for key in _OTHER_SETTINGS if any(group.get(key) for group in groups)]:
        return _NO_TWIN, f"there is no rule for {name} with {' or '.join(used)}"
    own = theirs._optimizer_step_pre_hooks or theirs._optimizer_step_post_hooks
    if own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks:
        return _NO_TWIN, "the optimiser has a hook"
    if _has_other_step(theirs):
        return _NO_TWIN, "the optimiser's step has been replaced"
    if issubclass(twin.rule, optim.Adam):
        ways = {bool(x.get("decoupled_weight_decay", twin.rule is optim.AdamW)) for x in groups}
        if len(ways) > 1:
            return _NO_TWIN, f"the groups of {name} decay their weights in different ways"
        twin = twin._replace(rule=optim.AdamW if ways.pop() else optim.Adam)
    return twin, None


def _has_other_step(theirs: Any) -> bool:
    """A scheduler wraps `step` too, but only to note that it was called."""
    if (step := vars(theirs).get("step")) is None:
        return False
    home = getattr(step, "__globals__", {}).get("__name__")
    return home != LRScheduler.__module__ or step.__wrapped__ is not type(theirs).step


class Link:
    """PyTorch's side of an optimiser. Compiled code does not look in here.

    Args:
        scheduler: To advance after each step.
        saved: Other schedulers, whose state belongs in a checkpoint.
    """

    def __init__(self, theirs: Any, scheduler: Any, saved: Sequence[Any]) -> None:
        self.theirs, self.schedulers = theirs, [*([scheduler] if scheduler else []), *saved]
        self.twin, self.fault = _twin_of(theirs)
        self.schedule = Schedule(scheduler, self.settings) if scheduler else None
        self.agreed: list[dict[str, Any]] = []  # the settings, when both sides last had the same

    def _fixed_settings(self) -> dict[str, object]:
        return {}

    def __deepcopy__(self, memo: Any) -> Self:
        if self.fault or self.schedule:
            raise ValueError(
                "This run cannot be tried on a copy, as it has a scheduler, or an optimiser that "
                "only PyTorch can run. Make the change, and call fit again."
            )
        return self  # a copy has state of its own, and only ever applies our rule

    def settings(self) -> list[dict[str, Any]]:
        """For each group, those that we have too."""
        names = ["lr", *self.twin.settings.split()]
        return [{x: _plain(group.get(x, 0)) for x in names} for group in self.theirs.param_groups]

    def state_of(self, param: Any, group: Mapping[str, Any], old: State) -> State:
        """Our tensors for the state of one parameter. What is not there yet starts at zero."""
        if self.fault:
            parts = self.theirs.state.get(param, {}).values()
            shared = (x for x in parts if torch.is_tensor(x) and x.dtype in memory.OUR_DTYPES)
            return tuple(memory.mirror(x) for x in shared if x.layout is torch.strided)
        found = []
        for place, part in enumerate(self.twin.parts.split()):
            name, _, setting = part.partition(":")
            if setting and not group[setting]:
                found.append(old[place] if old else zeros_like(memory.mirror(param)))
                continue
            if (state := self.theirs.state[param]).get(name) is None:
                is_beside = group.get("fused") or group.get("capturable")
                first = torch.zeros((), device=param.device if is_beside else "cpu")
                state[name] = first if name == "step" else torch.zeros_like(param)
            found.append(memory.mirror(state[name]))
        return tuple(found)

    def saved(self) -> dict[str, Tensor]:
        """The state and the schedulers, as arrays and as JSON that refers to those."""
        state = self.theirs.state_dict()
        nest = {"state": state["state"], "schedulers": [x.state_dict() for x in self.schedulers]}
        if self.schedule:
            nest["groups"] = state["param_groups"]
        arrays: dict[str, Any] = {}
        try:
            code = encode(
                tree_map_only(torch.Tensor, lambda x: x.numpy(force=True), nest), arrays, 0
            )
        except TypeError as error:
            raise TypeError(
                f"fit: the state of the optimiser or its scheduler holds {error}, which no "
                "checkpoint can. Leave out checkpoint=, and save with torch.save."
            ) from None
        arrays["layout"] = np.frombuffer(json.dumps(code).encode(), np.uint8)
        return {_SAVED + name: tensor(array) for name, array in arrays.items()}

    def load(self, saved: Mapping[str, Any]) -> None:
        arrays = {name.removeprefix(_SAVED): np.asarray(x) for name, x in saved.items()}
        nest = decode(json.loads(arrays["layout"].tobytes()), arrays, CPU)
        nest = tree_map_only(np.ndarray, torch.from_numpy, nest)
        if len(nest["schedulers"]) != len(self.schedulers):
            raise ValueError(
                f"it has {len(nest['schedulers'])} schedulers, not {len(self.schedulers)}"
            )
        groups = nest.get("groups") or self.theirs.state_dict()["param_groups"]
        self.theirs.load_state_dict({"state": nest["state"], "param_groups": groups})
        for param, state in self.theirs.state.items():
            for name, part in state.items():
                if torch.is_tensor(part) and part.shape == param.shape and part.ndim > 1:
                    # A fused step needs the parameter's own order in memory.
                    state[name] = torch.empty_like(param, dtype=part.dtype).copy_(part)
        for scheduler, state in zip(self.schedulers, nest["schedulers"], strict=True):
            scheduler.load_state_dict(state)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value if isinstance(value, bool) else float(value)


class TorchOptimizer(Optimizer):
    """Made by `stand_in_for`, which adds the class of our rule to its bases."""

    _traced: dict[Any, list[Tensor]]  # of a group's rule, during one step

    def __init__(self, link: Link) -> None:
        self._link = link
        self._cohorts: dict[Tensor, int] = {}  # counts of steps that are equal have one number
        groups = link.theirs.param_groups
        Optimizer.__init__(self, [{"params": map(memory.mirror, x["params"])} for x in groups], 0)
        self._take_settings(self._theirs())
        self.agree()

    # Keeping both sides the same

    def agree(self) -> None:
        """Hand over the settings that either side has changed, and share any new state."""
        link = self._link
        groups, theirs = link.theirs.param_groups, self._theirs()
        if len(groups) != len(self.param_groups):
            raise ValueError("fit: the optimiser got a new group during the run. Call fit again.")
        if not link.fault and (fault := _twin_of(link.theirs)[1]):
            raise ValueError(f"fit: since the run began, {fault}. Call fit again.")
        for number, before in enumerate([] if link.schedule else link.agreed):
            for name in before:
                if (value := self.param_groups[number][name]) != before[name]:
                    theirs[number][name] = groups[number][name] = value
        if theirs != link.agreed:
            self._take_settings(theirs)
        for own, group in zip(self.param_groups, groups, strict=True):
            for param, its in zip(own["params"], group["params"], strict=True):
                if its.requires_grad:
                    old = self._states.get(param, ())
                    self._states[param] = link.state_of(its, group, old)
        if isinstance(self, optim.Adam):
            numbers: dict[float, int] = {}
            counts = (state[-1] for state in self._states.values())
            self._cohorts.update((x, numbers.setdefault(x.item(), len(numbers))) for x in counts)

    def _theirs(self) -> list[dict[str, Any]]:
        """Under a scheduler, our `lr` is the rate before it has had its say."""
        link = self._link
        return link.schedule.first if link.schedule else link.settings()

    def _take_settings(self, settings: list[dict[str, Any]]) -> None:
        vars(self).update(settings[0])
        for group, own in zip(self.param_groups[1:], settings[1:], strict=True):
            group.update(own)
        self._link.agreed = settings

    # Stepping

    def step(self) -> None:
        """Eagerly, this is only called to explain a bad step, which is then undone."""
        if not self._link.fault:
            super().step()

    def step_in_pytorch(self, step: Callable[[], object]) -> None:
        """`step` calls PyTorch's optimiser."""
        if schedule := self._link.schedule:
            with schedule.set_for(self.steps, [group["lr"] for group in self.param_groups]):
                step()
        else:
            step()
        self._steps._storage.opened()[()] += 1

    def update(self, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        """Our rule, on a state that is laid out as PyTorch's, which ends with a count of steps."""
        if self._link.twin.rule in (Optimizer, optim.SGD):
            return super().update(param, grad, state)
        *parts, count = state
        if isinstance(self, optim.Adam):
            own = (*parts[:2], *self._weights_at(count, param), *parts[2:][: self.amsgrad])
            value, (mean, square, _, _, *peak) = super().update(param, grad, own)
            following = [mean, square, *(peak or parts[2:])]
        elif isinstance(self, optim.Adagrad):
            steps = count.to(param.device).astype(param.dtype)
            value, (total, _) = super().update(param, grad, (*parts, steps))
            following = [total]
        else:
            value, (*following,) = super().update(param, grad, tuple(parts))
        return value, (*following, count + 1)

    def _weights_at(self, count: Tensor, like: Tensor) -> list[Tensor]:
        """Adam's 1 - beta**count. Traced once for all equal counts, as a large model has many."""
        key = self._cohorts.get(count) if MODE.get().trace else None, like.dtype
        if key[0] is None or key not in self._traced:
            steps = count.to(like.device).astype(float64)  # float32 would lose half of the digits
            self._traced[key] = [
                (1 - beta**steps).astype(like.dtype) for beta in vars(self)["betas"]
            ]
        return self._traced[key]

    def _state_of(self, param: Tensor) -> State:
        return self._states.get(param, ())

    def _rules(self, factor: Any = None) -> list[tuple[Self, list[Tensor]]]:
        rules = [(copy.copy(rule), params) for rule, params in super()._rules(factor)]
        for rule, _ in rules:
            rule._traced = {}
        if schedule := self._link.schedule:
            rows = schedule.traced(self._steps) if MODE.get().trace else schedule.at(self.steps)
            for (rule, _), row in zip(rules, rows, strict=True):
                vars(rule).update(row, lr=rule.lr * row["lr"])
        return rules

    def _fixed_settings(self) -> dict[str, Any]:
        return super()._fixed_settings() | {"_states": tuple(self._states.items())}

    # Saving

    def _named_tensors(self) -> dict[str, Tensor]:
        return {"steps": self._steps}

    def state_dict(self) -> dict[str, Tensor]:
        return super().state_dict() | self._link.saved()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        theirs = {name: x for name, x in state.items() if name.startswith(_SAVED)}
        if not theirs:
            raise ValueError("it is not PyTorch's")
        super().load_state_dict({name: x for name, x in state.items() if name not in theirs})
        self._link.load(theirs)
        self.agree()


def stand_in_for(theirs: Any, scheduler: Any = None, saved: Sequence[Any] = ()) -> TorchOptimizer:
    link = Link(theirs, scheduler, saved)
    rule: Any = link.twin.rule
    return _class_for(type(theirs).__name__, rule)(link)


@cache
def _class_for(name: str, rule: Any) -> type[TorchOptimizer]:
    """The dashboard and a checkpoint call an optimiser by the name of its class."""
    return type(name, (TorchOptimizer, rule), {"__module__": __name__})
