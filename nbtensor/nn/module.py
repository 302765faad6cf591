"""Modules hold parameters and other modules, and say what to compute with them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from reprlib import recursive_repr
from typing import Any, Self

from nbtensor.arrays.creation import asarray, tensor
from nbtensor.arrays.modes import is_training, pause, train_mode
from nbtensor.arrays.tensor import Tensor
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.scopes import SCOPE, Scope

_CALLER: ContextVar[Module | None] = ContextVar("nbtensor.module", default=None)


class Parameter(Tensor):
    """A tensor that a module learns: a copy of `data`, with its gradient attached."""

    __slots__ = ()

    def __init__(self, data: Any) -> None:
        with pause():
            own = tensor(data)
        self._cell, self._step, self._data = own._cell, None, own._data
        self.attach_grad()


class Module:
    """The base of all layers and models. Assign parameters and modules, and define `forward`.

    They are found in attributes, and in lists, tuples and dicts that are attributes.
    """

    _pinned: bool | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, x).")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        kind, caller = type(self).__name__, _CALLER.get()
        name = kind if caller is None else caller._name_of(self) or kind
        scope, calling = SCOPE.set(Scope(name, SCOPE.get(), kind)), _CALLER.set(self)
        try:
            if self._pinned is None:
                return self.forward(*args, **kwargs)
            with train_mode(self._pinned):
                return self.forward(*args, **kwargs)
        finally:
            _CALLER.reset(calling)
            SCOPE.reset(scope)

    # Training mode

    @property
    def training(self) -> bool:
        """Whether this module would run in training mode now."""
        return is_training() if self._pinned is None else self._pinned

    def train(self, mode: bool | None = True) -> Self:
        """Pin this module and all inside it to training mode, or out of it. None unpins them."""
        for module in self.modules():
            module._pinned = None if mode is None else bool(mode)
        return self

    def eval(self) -> Self:
        """Pin this module and all inside it out of training mode, even inside `record()`."""
        return self.train(False)

    # What it holds

    def _members(self) -> Iterator[tuple[str, Module | Tensor]]:
        """The modules and tensors directly inside this one, by name."""
        for name, value in vars(self).items():
            yield from _named(name, value)

    def _name_of(self, child: Module) -> str | None:
        for name, value in vars(self).items():
            if value is child:
                return name
        return next((name for name, member in self._members() if member is child), None)

    def named_children(self) -> list[tuple[str, Module]]:
        """The modules directly inside this one."""
        return [(name, member) for name, member in self._members() if isinstance(member, Module)]

    def named_modules(self) -> list[tuple[str, Module]]:
        """This module, named "", and all inside it, each once."""
        found: dict[int, tuple[str, Module]] = {}
        waiting: list[tuple[str, Module]] = [("", self)]
        while waiting:
            path, module = waiting.pop()
            if id(module) not in found:
                found[id(module)] = (path, module)
                waiting += [(_join(path, n), m) for n, m in reversed(module.named_children())]
        return list(found.values())

    def modules(self) -> list[Module]:
        """This module and all inside it, each once."""
        return [module for _, module in self.named_modules()]

    def _named_tensors(self) -> dict[str, Tensor]:
        return {
            _join(path, name): member
            for path, module in self.named_modules()
            for name, member in module._members()
            if isinstance(member, Parameter)
        }

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """Every parameter with its dotted name. One that is shared is listed once."""
        first: dict[int, tuple[str, Parameter]] = {}
        for name, member in self._named_tensors().items():
            if isinstance(member, Parameter):
                first.setdefault(id(member), (name, member))
        return list(first.values())

    def parameters(self) -> list[Parameter]:
        """Every parameter, once."""
        return [parameter for _, parameter in self.named_parameters()]

    def zero_grad(self) -> None:
        """Set every parameter's `.grad` to None. Training never needs this."""
        for parameter in self.parameters():
            parameter.grad = None

    def state_dict(self) -> dict[str, Tensor]:
        """Copies of the parameters, by name."""
        return {name: member.detach() for name, member in self._named_tensors().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Overwrite the parameters with `state`. If any of it does not fit, nothing changes."""
        own = self._named_tensors()
        values = {
            name: asarray(state[name], own[name].dtype, device=own[name].device)
            for name in own
            if name in state
        }
        faults = [f"{name} is missing" for name in own if name not in state]
        faults += [f"{name} is not in the model" for name in state if name not in own]
        faults += [
            f"{name} has shape {value.shape} but the model's has {own[name].shape}"
            for name, value in values.items()
            if value.shape != own[name].shape
        ]
        if faults:
            raise ShapeError(
                f"load_state_dict: {'; '.join(faults)}. Nothing was loaded. Build the model as it "
                "was when the state was saved."
            )
        with pause():
            for name, value in values.items():
                own[name][...] = value

    # Showing

    def extra_repr(self) -> str:
        """The settings to print between this module's brackets."""
        return ""

    @recursive_repr()
    def __repr__(self) -> str:
        lines = [
            f"  ({name}): {child!r}".replace("\n", "\n  ") for name, child in self.named_children()
        ]
        inside = "\n".join([self.extra_repr(), *lines, ""]) if lines else self.extra_repr()
        return f"{type(self).__name__}({inside})"


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _named(name: str, value: Any) -> Iterator[tuple[str, Module | Tensor]]:
    if isinstance(value, Module | Tensor):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _named(f"{name}.{key}", item)
