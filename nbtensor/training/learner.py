"""What is being trained: finding its modules and tensors, and naming them."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from itertools import islice
from types import FunctionType, MethodType
from typing import Any

from nbtensor.capture.references import (
    MOST_ITEMS,
    MOST_OBJECTS,
    Member,
    Walker,
    outer_variables,
    own_dict,
    package_of,
    reachable,
)
from nbtensor.capture.undo import global_generators, is_generator, restoring
from nbtensor.core import generator
from nbtensor.core.tensor import Tensor
from nbtensor.nn.module import Module
from nbtensor.nn.parameter import Parameter
from nbtensor.optim.optimizer import Optimizer
from nbtensor.training import background


class Learner:
    """A model, its loss and its optimiser, with names for all that they hold.

    Attributes:
        modules: By path. For a model that is a function, the modules that it refers to.
        weights: Parameters and buffers. For a model that is a module, its `state_dict`.
        others: Its unsaved buffers, and what the loss or only the optimiser holds.
    """

    def __init__(self, model: Any, loss: Any, optimizer: Optimizer) -> None:
        self.model, self.loss, self.optimizer = model, loss, optimizer
        self._roots = modules_behind(model)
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
        return [
            *(param for param in self.optimizer.params if param._storage.attached),
            *self.buffers,
        ]

    def forget_gradients(self) -> None:
        for tensor in self.tensors.values():
            tensor._storage.grad, tensor._storage.fresh = None, False

    def undoing_draws(self) -> AbstractContextManager[None]:
        """For a view's passes. They come by the clock, so what they draw must not move the run."""
        return restoring(_restorable([*global_generators(), *self._own_generators]))

    @cached_property
    def _own_generators(self) -> list[object]:
        return list(filter(is_generator, islice(reachable(self.model, self.loss), MOST_OBJECTS)))

    @contextmanager
    def dry_run(self, *, eager: bool = True) -> Iterator[None]:
        """Undo all that a pass in training mode does. It always draws the same random numbers."""
        modules = self.modules.values()
        members = (x for module in modules for _, x in module._members() if isinstance(x, Tensor))
        tensors = [x for x in {*self.tensors.values(), *members} if x._data is not None]
        # Code that compiles sets no attribute, and draws from no other generator.
        generators = _restorable(global_generators()) if eager else [generator.CURRENT.get()]
        with restoring([*tensors, *(modules if eager else ()), *generators]):
            generator.set_state((0, 0, 0))
            self.forget_gradients()
            yield


def _restorable(generators: list[object]) -> list[object]:
    """Beside a background run, putting back any but ours could repeat another thread's draws."""
    return [generator.CURRENT.get()] if background.is_any_going() else generators


def modules_behind(model: Any) -> dict[str, Module]:
    """The model itself if it is a module. Otherwise those in its variables and attributes.

    Each is under the prefix of its weights' names, such as "net.". Files hold those names.
    """
    modules: dict[str, Module] = {}
    walker = Walker({"": model})
    for path, value, _ in islice(walker, MOST_OBJECTS):
        if isinstance(value, Module):
            while path in modules:  # two functions may each have a variable of this name
                path = f"_{path}"
            modules[path] = value
        else:
            for name, member in _named_members(value, walker, is_model=value is model):
                if name is not None and _leads_to_callables(member):
                    walker.reach(f"{path}{name}." if name != "" else path, member)
    return modules


def _named_members(value: Any, walker: Walker, is_model: bool) -> Iterable[Member]:
    """By the names that the user's code has for them: a wrapper or a closure's cell adds none."""
    if isinstance(value, MethodType):
        owner = value.__self__
        return [("", owner if isinstance(owner, Module) else own_dict(owner))]
    if isinstance(value, partial):
        return [("", value.func), *enumerate(value.args), *value.keywords.items()]
    if isinstance(value, FunctionType):
        is_followed = is_model or package_of(value.__module__) not in ("nbtensor", "numpy")
        return sorted(outer_variables(value).items()) if is_followed else ()
    if isinstance(value, list | tuple | dict):
        return [(name, member) for name, member in walker.members(value) if name != "class"]
    return () if isinstance(value, type) else own_dict(value).items()


def _leads_to_callables(value: Any) -> bool:
    if not isinstance(value, list | tuple | dict):
        return callable(value)
    items = value.values() if isinstance(value, dict) else value
    return callable(value) or (len(value) <= MOST_ITEMS and any(map(callable, items)))


def _tensors_in(roots: dict[str, Module], *, unsaved: bool) -> Iterator[tuple[str, Tensor]]:
    for prefix, root in roots.items():
        yield from ((prefix + n, x) for n, x in root._named_tensors(unsaved=unsaved).items())
