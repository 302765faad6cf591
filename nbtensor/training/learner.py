"""What is being trained: finding its modules and tensors, and naming them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from nbtensor.training.named_losses import own_loss
from nbtensor.training.optimizers import Optimizers


class Learner:
    """The models, the loss or the step, and the optimisers, with names for all that they hold.

    Args:
        models: One or, if there is a step, a list or a dict of them.
        loss: A function of (prediction, target). With none, the data has no target.
        optimizers: One or, if there is a step, several.
        step: The user's own, if there is one. The loss then serves only to evaluate.
        has_data: If not, each batch is one dummy row, which the user's code does not get.
        on_evaluation: The user's function, whose state is part of the run's.

    Attributes:
        model, optimizer: The first of each. That model is the one that predicts.
        modules: By path. For a model that is a function, the modules that it refers to.
        weights: Parameters and buffers. For a model that is a module, its `state_dict`.
        others: Its unsaved buffers, and what the loss, the step or only an optimiser holds.
    """

    def __init__(
        self,
        models: Any,
        loss: Any,
        optimizers: Optimizer | Sequence[Optimizer],
        step: Any = None,
        *,
        has_data: bool = True,
        on_evaluation: Any = None,
    ) -> None:
        self.models, self.loss, self.step = models, loss, step
        self.optimizers = Optimizers(members_of(optimizers))
        self.model, self.optimizer = members_of(models)[0], self.optimizers[0]
        self.has_data, self.on_evaluation = has_data, on_evaluation
        self.step_is_pure: bool | None = None  # see rehearsal.py
        self._roots = modules_behind(models)
        self._loss_roots = {"loss.": loss} if isinstance(loss, Module) else {}
        if step is not None:
            self._loss_roots |= {f"step.{n}": x for n, x in modules_behind(step).items()}
        self.modules = {
            (prefix + name).rstrip("."): module
            for prefix, root in self._roots.items()
            for name, module in root.named_modules()
        }
        self.refresh()

    @property
    def params(self) -> list[Tensor]:
        return self.optimizers.params

    @property
    def roots(self) -> dict[str, object]:
        """All that leads to the user's code, by name. Checkpoints hold these names."""
        roots = {"model": self.models, "loss": self.loss, **self.optimizers.by_name()}
        return roots if self.step is None else {"step": self.step} | roots

    def call(self, batch: Sequence[Tensor]) -> Any:
        """The step, or else the model that computes its own loss, on a whole batch."""
        function = self.model if self.step is None else self.step
        arguments = batch if self.has_data else ()
        try:
            return function(*arguments)
        except TypeError as error:
            if "positional argument" in str(error):
                who = (
                    "With no loss=, fit calls the model" if self.step is None else "fit calls step"
                )
                error.add_note(f"{who} with all {len(arguments)} arrays of each batch.")
            raise

    def rows_of(self, batch: Sequence[Tensor]) -> int | None:
        return batch[0].shape[0] if self.has_data else None

    def forward(self, batch: Sequence[Tensor]) -> tuple[Any, Tensor]:
        """The model's output, and the loss. It is not for a step of the user's own."""
        if self.loss is None:
            return (output := self.call(batch)), own_loss(output)
        return (output := self.model(*batch[:-1])), self.loss(output, batch[-1])

    def refresh(self) -> None:
        """Look again, as eager code may put new tensors in the place of old ones."""
        self.weights = dict(_tensors_in(self._roots, unsaved=False))
        known = {id(tensor) for tensor in self.weights.values()}
        loose = ((f"parameter.{n}", param) for n, param in enumerate(self.params))
        self.others: dict[str, Tensor] = {}
        for name, tensor in (*_tensors_in(self._roots | self._loss_roots, unsaved=True), *loose):
            if id(tensor) not in known:
                known.add(id(tensor))
                self.others[name] = tensor
        self.tensors = self.weights | self.others
        trained = {id(param) for param in self.params}
        self.buffers = [
            tensor
            for tensor in self.tensors.values()
            if not isinstance(tensor, Parameter) and id(tensor) not in trained
        ]

    @property
    def loss_name(self) -> str:
        if self.loss is None:
            return "the model's own" if self.step is None else "the step's own"
        loss = self.loss.func if isinstance(self.loss, partial) else self.loss
        return getattr(loss, "__name__", type(loss).__name__).replace("<lambda>", "loss")

    def name_of(self, tensor: Tensor) -> str:
        return next((name for name, x in self.tensors.items() if x is tensor), "a parameter")

    def changing(self) -> list[Tensor]:
        """The parameters and buffers that a step may write to."""
        if self.step is not None:  # it may keep an average of the weights, say
            return list(self.tensors.values())
        return [*(param for param in self.params if param._storage.attached), *self.buffers]

    def forget_gradients(self) -> None:
        for tensor in self.tensors.values():
            tensor._storage.grad, tensor._storage.fresh = None, False

    def undoing_draws(self) -> AbstractContextManager[None]:
        """For a view's passes. They come by the clock, so what they draw must not move the run."""
        return restoring(_restorable([*global_generators(), *self._own_generators]))

    @cached_property
    def _own_generators(self) -> list[object]:
        found = reachable(self.models, self.loss, self.step)
        return list(filter(is_generator, islice(found, MOST_OBJECTS)))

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


def members_of(given: Any) -> list[Any]:
    """Those in a list, a tuple or a dict. Anything else is the only one."""
    if callable(given) or not isinstance(given, list | tuple | Mapping):
        return [given]
    return list(given.values() if isinstance(given, Mapping) else given)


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
