"""The tensors that training changes: finding them, copying them and putting them back."""

from collections.abc import Iterable, Iterator
from functools import partial
from inspect import getclosurevars
from types import FunctionType, MethodType
from typing import Any

from nbtensor.arrays import generator
from nbtensor.arrays.modes import pause
from nbtensor.arrays.tensor import Tensor, wrap
from nbtensor.arrays.writing import write
from nbtensor.graph.devices import Array, array_module, copied, using
from nbtensor.nn.module import Module
from nbtensor.nn.parameter import Parameter
from nbtensor.optim.optimizer import Optimizer

_MOST_LOOKED_AT = 10_000  # objects, in the search for modules behind a function


class Learner:
    """A model, its loss and its optimiser, with names for all that they hold.

    Attributes:
        modules: By path. For a model that is a function, the modules that it refers to.
        weights: Parameters and buffers. For a model that is a module, its `state_dict`.
        others: Its unsaved buffers, and what the loss or only the optimiser holds.
    """

    def __init__(self, model: Any, loss: Any, optimizer: Optimizer) -> None:
        self.model, self.loss, self.optimizer = model, loss, optimizer
        self._roots = dict(_modules_behind(model, ""))
        self._loss_roots = {"loss.": loss} if isinstance(loss, Module) else {}
        self.modules = {
            (prefix + name).rstrip("."): module
            for prefix, root in self._roots.items()
            for name, module in root.named_modules()
        }
        self.refresh()

    def refresh(self) -> None:
        """Look again, as eager code may put new tensors in the place of old ones."""
        self.weights = dict(_tensors_in(self._roots, unsaved=False))
        known = {id(tensor) for tensor in self.weights.values()}
        loose = ((f"parameter.{n}", param) for n, param in enumerate(self.optimizer.params))
        self.others: dict[str, Tensor] = {}
        for name, tensor in (*_tensors_in(self._roots | self._loss_roots, unsaved=True), *loose):
            if id(tensor) not in known:
                known.add(id(tensor))
                self.others[name] = tensor
        self.tensors = self.weights | self.others
        trained = {id(param) for param in self.optimizer.params}
        self.buffers = [
            tensor
            for tensor in self.tensors.values()
            if not isinstance(tensor, Parameter) and id(tensor) not in trained
        ]

    @property
    def loss_name(self) -> str:
        loss = self.loss.func if isinstance(self.loss, partial) else self.loss
        return getattr(loss, "__name__", type(loss).__name__).replace("<lambda>", "loss")

    def name_of(self, tensor: Tensor) -> str:
        return next((name for name, x in self.tensors.items() if x is tensor), "a parameter")

    def changing(self) -> list[Tensor]:
        """The parameters and buffers that a step may write to."""
        return [*(param for param in self.optimizer.params if param._cell.attached), *self.buffers]

    def forget_gradients(self) -> None:
        for tensor in self.tensors.values():
            tensor._cell.grad, tensor._cell.fresh = None, False


class Copies:
    """The values that some tensors have now."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.pairs: list[tuple[Tensor, Array]] = [(x, copied(_array(x))) for x in tensors]

    def restore(self) -> None:
        for tensor, value in self.pairs:
            put(tensor, value)


class Backup:
    """All that steps change, so that they can be undone."""

    def __init__(self, learner: Learner) -> None:
        self._optimizer = optimizer = learner.optimizer
        self._states = dict(optimizer._states)
        self._weights = Copies(learner.changing())
        self._rest = Copies([optimizer._steps, *(x for xs in self._states.values() for x in xs)])
        self._random = generator.get_state()

    def ruined(self) -> Tensor | None:
        """A parameter or buffer that was finite, and no longer is."""
        for tensor, old in self._weights.pairs:
            if old.dtype.kind == "f":
                isfinite = array_module(tensor.device).isfinite
                with using(tensor.device):
                    if not isfinite(tensor._data).all() and isfinite(old).all():
                        return tensor
        return None

    def restore(self) -> None:
        for param in self._optimizer._states.keys() - self._states.keys():
            del self._optimizer._states[param]
        self._weights.restore()
        self._rest.restore()
        generator.set_state(self._random)


def put(tensor: Tensor, value: Array) -> None:
    """Write a whole tensor, unrecorded."""
    with pause():
        write(tensor, wrap(value))


def _array(tensor: Tensor) -> Array:
    return tensor._data


def _tensors_in(roots: dict[str, Module], *, unsaved: bool) -> Iterator[tuple[str, Tensor]]:
    for prefix, root in roots.items():
        yield from ((prefix + n, x) for n, x in root._named_tensors(unsaved=unsaved).items())


def _modules_behind(model: Any, prefix: str) -> Iterator[tuple[str, Module]]:
    """The model itself if it is a module. Otherwise those in its variables and attributes."""
    waiting, seen, taken = [(prefix, model)], set(), set()
    for name, value in waiting:
        if id(value) in seen or len(waiting) > _MOST_LOOKED_AT:
            continue
        seen.add(id(value))
        if isinstance(value, Module):
            while name in taken:  # two functions may each have a variable of this name
                name = f"_{name}"
            taken.add(name)
            yield name, value
        else:
            waiting += [
                (f"{name}{key}." if key != "" else name, inner)
                for key, inner in _referred_to(value, value is model)
                if callable(inner) or _holds_callables(inner)
            ]


def _holds_callables(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value
    return (
        isinstance(value, list | tuple | dict) and len(value) < 1000 and any(map(callable, items))
    )


def _referred_to(value: Any, top: bool) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return [(key, inner) for key, inner in value.items() if isinstance(key, str | int)]
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, MethodType):
        owner = value.__self__
        return [("", owner if isinstance(owner, Module) else getattr(owner, "__dict__", {}))]
    if isinstance(value, partial):
        return [("", value.func), *enumerate(value.args), *value.keywords.items()]
    if isinstance(value, FunctionType):
        if not top and (value.__module__ or "").startswith(("nbtensor.", "numpy")):
            return ()
        try:
            variables = getclosurevars(value)
        except ValueError:  # one of them has no value yet
            return ()
        return sorted({**variables.globals, **variables.nonlocals}.items(), key=lambda v: v[0])
    return () if isinstance(value, type) else getattr(value, "__dict__", {}).items()
