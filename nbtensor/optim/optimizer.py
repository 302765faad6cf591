"""What all optimisers share: the loop over parameters, their state, and their settings."""

import copy
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any, ClassVar, Self, TypedDict
from weakref import ref

from nbtensor.arrays.creation import asarray, zeros
from nbtensor.arrays.writing import write
from nbtensor.capture.tracing import Trace
from nbtensor.core import gradients
from nbtensor.core.base import traced_or_self
from nbtensor.core.modes import MODE, Switch, pause
from nbtensor.core.tensor import Number, Tensor, symbolic
from nbtensor.graph.devices import CPU, Array
from nbtensor.graph.dtypes import float64
from nbtensor.graph.errors import GraphError, ShapeError, refusal
from nbtensor.graph.membership import nearest_member
from nbtensor.graph.op import LARGE
from nbtensor.graph.scopes import as_one_op
from nbtensor.optim import clipping, saved_settings
from nbtensor.optim.retracing import traced_once
from nbtensor.optim.schedules import Plateau, plateau_in
from nbtensor.optim.updates import (
    UpdateRule,
    apply_update,
    is_state_for,
    keep_freed_memory,
    upcast,
    update_together,
)

State = tuple[Tensor, ...]
Params = Iterable[Tensor] | Iterable[Mapping[str, Any]]
Schedule = Callable[[Tensor], Any]

_NOT_SETTINGS = ("params", "param_groups", "_states", "_steps", "_plateau")


class Options(TypedDict, total=False):
    """The settings that every optimiser takes."""

    schedule: Schedule | None
    clip_norm: float | None
    clip_value: float | None


class Group(dict[str, Any]):
    """The "params" of a group, and the settings in which it differs from its optimiser.

    Reading any other setting gives the optimiser's, so `optimizer.lr = ...` still reaches it.
    """

    def __init__(self, optimizer: object = None, /, **entries: Any) -> None:
        super().__init__(entries)
        self._optimizer = optimizer

    def __missing__(self, name: str) -> Any:
        return vars(self._optimizer)[name]

    @property
    def own(self) -> dict[str, Any]:
        return {name: value for name, value in self.items() if name != "params"}


class Optimizer:
    """The base of all optimisers. A subclass gives the rule for one parameter: `update`.

    Settings are plain attributes. Floats among them, such as `lr`, may change at any time, also
    under compiled training. For a float16 parameter, the rule and its state are in float32.

    Args:
        params: Tensors, or groups: dicts of "params" and the settings that differ for them.
        lr: The learning rate.
        schedule: A function from the number of steps taken, as a tensor, to a factor on `lr`.
        clip_norm: Scale the gradients down, together, to at most this norm before each step.
        clip_value: Hold each element of each gradient within ± this, before `clip_norm`.
    """

    _built_in: ClassVar[bool] = False

    def __init_subclass__(cls, *, built_in: bool = False, **options: Any) -> None:
        # A built-in rule is written in ops alone, so it runs on bare arrays too. A subclass may
        # call what only tensors have, and so does not inherit the mark.
        super().__init_subclass__(**options)
        cls._built_in = built_in

    def __init__(
        self,
        params: Params,
        lr: float,
        *,
        schedule: Schedule | None = None,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        name = type(self).__name__
        if callable(lr) or not (schedule is None or callable(schedule)):
            raise TypeError(
                f"{name}: lr is a number, and schedule a function of the step that scales it, as "
                "in lr=0.1, schedule=optim.CosineDecay(1000)."
            )
        for setting, limit in (("clip_norm", clip_norm), ("clip_value", clip_value)):
            if limit is not None and not limit > 0:
                raise ValueError(f"{name}: {setting} is {limit}. Pass a limit above 0, or None.")
        self.params: list[Tensor] = []
        self.param_groups: list[Group] = []
        self.lr = self._checked("lr", lr)
        self.schedule = schedule
        self.clip_norm = None if clip_norm is None else float(clip_norm)
        self.clip_value = None if clip_value is None else float(clip_value)
        self._states: dict[Tensor, State] = {}
        with Switch(trace=None):
            self._steps = zeros((), float64)  # a tensor, so that compiled code counts too
            self._plateau = zeros(len(Plateau._fields), float64)  # written in place, for the guards
        given = self._listed(params)
        for group in given if given and isinstance(given[0], Mapping) else [{"params": given}]:
            self.add_param_group(group)
        if not self.params:
            raise ValueError(f"{name} got no parameters. Pass model.parameters().")
        keep_freed_memory()

    def initial_state(self, param: Tensor) -> State:
        """What to remember about one parameter before its first step."""
        return ()

    def update(self, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        """The parameter's next value and its next state. Change neither in place."""
        raise NotImplementedError(f"{type(self).__name__} must define update(param, grad, state).")

    # Stepping

    def step(self) -> None:
        """Update each parameter that has a fresh gradient. That uses it up; it stays readable."""
        mode = MODE.get()
        trace = mode.trace
        gradients.unused().stepping(ref(param._storage) for param in self.params)
        if mode.rehearsal is not None and trace is None:
            return mode.rehearsal(self)
        if trace is None:
            if not self._shortcut():
                self._update_all(None)
            steps = self._steps._storage.opened()
            steps[()] = steps.item() + 1
            return None
        # A static graph has scopes of its own, which are saved with it.
        with nullcontext() if trace.defines_graph else as_one_op(f"{type(self).__name__} update"):
            self._update_all(trace)
            with pause():
                self._steps += 1

    def minimize(self, loss: Tensor, *, name: str | None = None) -> Tensor:
        """Add a whole step to the static graph of `loss`, and return the node that takes it.

        The state becomes variables, of which each session has its own. Float settings, such as
        `lr`, are read from this optimiser at each run. Any other change makes that run raise.

        Args:
            loss: A node of a `Graph`. The parameters are its variables, or those of its layers.
            name: For the new node.
        """
        is_symbolic = isinstance(loss, Tensor) and loss._data is None
        member = nearest_member(loss._node()) if is_symbolic else None
        if member is None or (graph := member.graph()) is None:
            raise GraphError(
                f"{type(self).__name__}.minimize adds a step to a static graph, but the loss is no "
                "node of one. Compute it inside `with graph:`, or call loss.backward() and "
                "optimizer.step()."
            )
        step: Tensor = graph._minimize(self, loss, name)
        return step

    def zero_grad(self) -> None:
        """Set every `.grad` to None. Backward passes then add up, until the next `step()`."""
        gradients.clear(self.params)

    def observe(self, score: Any) -> None:
        """Tell a `PlateauDecay` schedule the latest score, such as the validation loss."""
        if MODE.get().trace is not None:
            raise refusal("it tells an optimiser a score")
        if (schedule := plateau_in(self.schedule)) is None:
            raise ValueError(
                f"{type(self).__name__}.observe: its schedule, {self.schedule!r}, takes no scores. "
                "Give it schedule=optim.PlateauDecay()."
            )
        if MODE.get().rehearsal is not None:
            return
        score = float(score.item() if hasattr(score, "item") else score)
        seen, is_stuck = schedule._after(score, Plateau(*self._plateau.tolist()))
        self._plateau._storage.opened()[...] = seen
        if is_stuck:
            for holder in self._holders().values():
                if "lr" in holder:
                    holder["lr"] = schedule._lowered(holder["lr"])

    @property
    def steps(self) -> int:
        """How many steps have been taken. Compiled code can compute with it, as for annealing."""
        if MODE.get().trace is None:
            return int(self._steps)
        count: Any = symbolic(traced_or_self(self._steps)._node(), Number)
        return count

    @property
    def current_lr(self) -> float:
        """The rate of the next step, for the first group: `lr` times the schedule's factor."""
        rule, _ = self._rules(self._factor())[0]
        return float(rule.lr)

    def _update_all(self, trace: Trace | None) -> None:
        grads = clipping.fresh_gradients(f"{type(self).__name__}.step()", self.params)
        now = self if trace is None else self._with_symbolic_settings(trace)
        grads = clipping.limited(grads, now.clip_value, now.clip_norm)
        on_arrays = self._built_in and trace is None
        for rule, params in now._rules(self._factor()):
            if on_arrays:
                params = rule._update_together(params, grads)
            update: UpdateRule = rule.update
            if self._built_in and trace is not None and not trace.defines_graph:
                update = traced_once(update, trace)
            for param in params:
                if (grad := grads.get(param)) is not None:
                    apply_update(update, param, grad, rule._state_of(param), on_arrays)
                elif (storage := traced_or_self(param)._storage).is_summing():
                    storage.fresh = False

    def _update_together(self, params: list[Tensor], grads: dict[Tensor, Tensor]) -> list[Tensor]:
        """One program moves a GPU's parameters, or the CPU's large ones. Returns the others."""
        ready = [param for param in params if _gains_by_a_program(param) and param in grads]
        if not ready:
            return params
        states, settings = list(map(self._state_of, ready)), self._settings() | {"schedule": None}
        if not update_together(
            type(self), settings, fixed_settings(settings), ready, grads, states
        ):
            return params
        return [param for param in params if not _gains_by_a_program(param) or param not in grads]

    def _shortcut(self) -> bool:
        """Do what `_update_all` would in a quicker way, if there is one. Only SGD has one."""
        return False

    def _factor(self) -> Any:
        """The schedule's factor as a Python float or, while tracing, the symbol for one."""
        if self.schedule is None:
            return None
        with pause():
            factor = asarray(self.schedule(self._steps.copy()), float64).reshape(())
        return (
            symbolic(traced_or_self(factor)._node(), Number) if MODE.get().trace else factor.item()
        )

    def _rules(self, factor: Any = None) -> list[tuple[Self, list[Tensor]]]:
        """For each group, this optimiser under that group's settings, and its parameters."""
        rules = []
        for group in self.param_groups:
            rule = self if len(group) == 1 and factor is None else self._for_group(group, factor)
            rules.append((rule, group["params"]))
        return rules

    def _for_group(self, group: Group, factor: Any) -> Self:
        known = self._settings().keys() - Options.__optional_keys__
        if unknown := group.own.keys() - known:
            raise ValueError(
                f"{type(self).__name__}: a group cannot set {sorted(unknown)}. It can set "
                f"{sorted(known)}."
            )
        rule = copy.copy(self)
        vars(rule).update(group.own)
        if factor is not None:
            with pause():
                rule.lr = rule.lr * factor
        if (trace := MODE.get().trace) is not None:
            trace.twins.append((rule, dict(vars(rule))))
        return rule

    def _state_of(self, param: Tensor) -> State:
        old = self._states.get(param)
        if old is not None and (not old or is_state_for(old[0], param)):
            return old
        with Switch(trace=None, recording=False):
            first = self.initial_state(upcast(param))
            if old is None:
                state = tuple(part.copy() for part in first)
            else:  # the model has moved, with `to`
                pairs = zip(old, first, strict=True)
                state = tuple(asarray(x, like.dtype, device=like.device) for x, like in pairs)
        self._states[param] = state
        return state

    # Parameters and settings

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        """Take on more parameters: a dict of "params" and the settings that differ for them."""
        name = type(self).__name__
        if not isinstance(group, Mapping) or "params" not in group:
            raise TypeError(f"{name}: a group is a dict such as {{'params': [...], 'lr': 0.1}}.")
        given = group["params"]
        params = {id(p): p for p in ([given] if isinstance(given, Tensor) else self._listed(given))}
        for param in params.values():
            if not isinstance(param, Tensor) or param.dtype.kind != "f":
                kind = getattr(param, "dtype", "") if isinstance(param, Tensor) else type(param)
                raise TypeError(f"{name} takes float tensors, but got {kind}. Use nn.Parameter.")
            is_own = param._storage.attached and param._step is None
            if param._data is not None and param._storage.tracked and not is_own:
                raise ValueError(
                    f"{name}: the tensor of shape {param.shape} is a view of another, or was "
                    "computed from one, so it gets no .grad. Pass that parameter itself, or make a "
                    "new one with nn.Parameter(x)."
                )
        if taken := [param.shape for param in self.params if id(param) in params]:
            raise ValueError(
                f"{name}: a parameter of shape {taken[0]} is in two groups. Leave it in one."
            )
        own = {
            key: self._checked(key, value) if type(value) in (int, float) else value
            for key, value in group.items()
        }
        self.params = [*self.params, *params.values()]
        self.param_groups.append(Group(self, **own | {"params": list(params.values())}))

    def _listed(self, params: Any) -> list[Any]:
        if (
            isinstance(params, Tensor | Mapping)
            or callable(params)
            or hasattr(params, "parameters")
        ):
            raise TypeError(
                f"{type(self).__name__} takes a list of tensors or of groups, but got one "
                f"{type(params).__name__}. Pass model.parameters(), or [x]."
            )
        return list(params)

    def _checked(self, name: str, value: float, below: float = float("inf")) -> float:
        if isinstance(value, Tensor) and value._data is None:
            raise TypeError(
                f"{type(self).__name__}: {name} is a number, not a node. To change it as a graph "
                f"trains, set optimizer.{name} between runs, or pass a schedule."
            )
        if not 0 <= value < below:
            raise ValueError(
                f"{type(self).__name__}: {name} is {value}. It must be 0 or more, below {below}."
            )
        return float(value)

    def _settings(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if name not in ("params", "param_groups") and not name.startswith("_")
        }

    def __repr__(self) -> str:
        shown = [(name, value) for name, value in self._settings().items() if value is not None]
        shown.sort(key=lambda setting: setting[0] in Options.__optional_keys__)
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in shown)})"

    # Saving

    def _named_tensors(self) -> dict[str, Tensor]:
        states = {p: rule._state_of(p) for rule, params in self._rules() for p in params}
        return {"steps": self._steps} | {
            f"state.{number}.{place}": part
            for number, param in enumerate(self.params)
            for place, part in enumerate(states[param])
        }

    def _holders(self) -> dict[str, dict[str, Any]]:
        """Where the settings live, by their prefix in `state_dict`."""
        groups = {f"group.{number}": group for number, group in enumerate(self.param_groups)}
        return {"setting": vars(self), **groups}

    def state_dict(self) -> dict[str, Tensor]:
        """Copies of all that a run needs to carry on: steps, state and settings."""
        state = {name: part.detach() for name, part in self._named_tensors().items()}
        if self._plateau.any():
            state["plateau"] = self._plateau.detach()
        for prefix, holder in self._holders().items():
            for name, value in holder.items():
                if name not in _NOT_SETTINGS:
                    state |= saved_settings.encoded(f"{prefix}.{name}", value, self.params)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Carry on from a `state_dict`. If any of it does not fit, nothing changes."""
        twin, bad_settings = self._with_settings_from(state)
        saved = [name for name in state if not name.startswith(("setting.", "group.", "array."))]
        own = twin._named_tensors()
        # A setting, such as amsgrad, may call for other state.
        if own.keys() != set(saved) - {"plateau"}:
            twin._states = {}
            own = twin._named_tensors()
        own["plateau"], state = self._plateau, {"plateau": Plateau(), **state}
        faults = [f"{name} is missing" for name in own if name not in state]
        faults += [f"{name} is not in this optimiser" for name in saved if name not in own]
        values = {
            name: asarray(state[name], part.dtype, device=part.device)
            for name, part in own.items()
            if name in state
        }
        faults += [
            f"{name} has shape {value.shape}, not {own[name].shape}"
            for name, value in values.items()
            if value.shape != own[name].shape
        ]
        if faults := faults + bad_settings:
            raise ShapeError(
                f"load_state_dict: {'; '.join(faults[:5])}{'; ...' * (len(faults) > 5)}. Nothing "
                "was loaded. Build the optimiser as it was when the state was saved."
            )
        with pause():
            for name, value in values.items():
                write(own[name], value)
        self._states.update(twin._states)
        for holder, new in zip(self._holders().values(), twin._holders().values(), strict=True):
            for name in holder.keys() - new.keys():
                del holder[name]
            holder.update({name: new[name] for name in new if name not in _NOT_SETTINGS})

    def _with_settings_from(self, state: Mapping[str, Any]) -> tuple[Self, list[str]]:
        """A twin with the settings of a `state_dict`, and what is wrong with those."""
        twin, faults = copy.copy(self), []
        twin._states = dict(self._states)
        # Version 1 left out all but floats, so there a group keeps what the state does not name.
        whole = "setting.schedule" in state
        twin.param_groups = [
            Group(twin, **{"params": group["params"]} if whole else group)
            for group in self.param_groups
        ]
        holders, present = twin._holders(), self._holders()
        for key in state:
            prefix, _, name = key.rpartition(".")
            if not key.startswith(("setting.", "group.")):
                continue
            if prefix not in holders or name in _NOT_SETTINGS or not hasattr(self, name):
                faults.append(f"{key} is not in this optimiser")
                continue
            old = present[prefix].get(name, getattr(self, name))
            try:
                holders[prefix][name] = saved_settings.decoded(key, state, old, self.params)
            except ValueError as fault:
                faults.append(f"{key} {fault}")
        return twin, faults

    # Compiling

    def _fixed_settings(self) -> dict[str, Any]:
        """All that compiled code takes for granted about this optimiser, state included."""
        for rule, params in self._rules():
            for param in params:
                if param._storage.attached:
                    rule._state_of(param)
        groups = tuple(tuple(fixed_settings(group).items()) for group in self.param_groups)
        return fixed_settings(vars(self)) | {"param_groups": groups}

    def _with_symbolic_settings(
        self, trace: Trace, check: Callable[[], None] | None = None
    ) -> Self:
        """A twin whose float settings are inputs of the graph. `check` precedes each read."""
        twin = copy.copy(self)
        vars(twin).update(_as_inputs(vars(self), trace, check))
        twin.param_groups = [
            Group(twin, **_as_inputs(group, trace, check)) for group in self.param_groups
        ]
        trace.twins.append((twin, dict(vars(twin))))
        return twin


def _gains_by_a_program(param: Tensor) -> bool:
    data: Array = param._data
    return (param._storage.device is not CPU or data.size >= LARGE) and data.itemsize > 2


# Settings in compiled code. Floats such as `lr` are its inputs, and all others are built in.


def _is_input(name: str, value: Any) -> bool:
    """An exact 0 is built in, as it switches a term off."""
    return name == "lr" or (isinstance(value, float) and value != 0)


def fixed_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings with `float` for each input. Compiled code holds while this stays the same."""
    return {name: _fixed(name, value) for name, value in settings.items()}


def _fixed(name: str, value: Any) -> Any:
    if type(value) is tuple:
        return tuple(_fixed(name, item) for item in value)
    return float if _is_input(name, value) else value


def _as_inputs(
    settings: Mapping[str, Any], trace: Trace, check: Callable[[], None] | None = None
) -> dict[str, Any]:
    """The settings with a symbol for each input, which is read from `settings` at every run."""
    return {name: _setting(settings, name, trace, check) for name in settings}


def _setting(
    settings: Mapping[str, Any], name: str, trace: Trace, check: Callable[[], None] | None
) -> Any:
    def symbol(read: Callable[[], Any]) -> Any:
        if not _is_input(name, value := read()):
            return value

        def checked() -> Any:
            if check is not None:
                check()
            return read()

        return trace.setting(name, checked if check else read, nonzero=name != "lr")

    def item(place: int) -> Any:
        return symbol(lambda: settings[name][place])

    if type(settings[name]) is tuple:  # such as Adam's betas
        return tuple(map(item, range(len(settings[name]))))
    return symbol(lambda: settings[name])
