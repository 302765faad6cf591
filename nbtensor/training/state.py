"""The tensors that training changes: finding them, copying them and putting them back."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from nbtensor.arrays.writing import write
from nbtensor.core import generator
from nbtensor.core.modes import pause
from nbtensor.core.tensor import Tensor, wrap
from nbtensor.graph.devices import Array, array_module, copied, using
from nbtensor.nn.module import Module
from nbtensor.nn.parameter import Parameter
from nbtensor.optim.optimizer import Optimizer
from nbtensor.training import background, randomness
from nbtensor.training.discovery import modules_behind


class Learner:
    """A model, its loss and its optimiser, with names for all that they hold.

    Attributes:
        modules: By path. For a model that is a function, the modules that it refers to.
        weights: Parameters and buffers. For a model that is a module, its `state_dict`.
        others: Its unsaved buffers, and what the loss or only the optimiser holds.
    """

    def __init__(self, model: Any, loss: Any, optimizer: Optimizer) -> None:
        self.model, self.loss, self.optimizer = model, loss, optimizer
        self._roots = dict(modules_behind(model))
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


@contextmanager
def no_trace(learner: Learner, eager: bool) -> Iterator[None]:
    """Undo all that a pass in training mode does. It always draws the same random numbers."""
    modules = learner.modules.values()
    attributes = [(module, dict(vars(module))) for module in modules if eager]
    members = (x for module in modules for _, x in module._members() if isinstance(x, Tensor))
    copies = Copies({*learner.buffers, *(x for x in members if not isinstance(x, Parameter))})
    grads = [(x._storage, x._storage.grad, x._storage.fresh) for x in learner.tensors.values()]
    # Code that compiles draws from no other generator. Beside a background run, putting Python's
    # and NumPy's back would make the other thread draw the same numbers again.
    others = randomness.get_state() if eager and not background.is_any_going() else None
    try:
        with generator.preserved():
            generator.set_state((0, 0, 0))
            learner.forget_gradients()
            yield
    finally:
        copies.restore()
        for module, old in attributes:
            vars(module).clear()
            vars(module).update(old)
        for storage, grad, fresh in grads:
            storage.grad, storage.fresh = grad, fresh
        if others is not None:
            randomness.set_state(others)


def put(tensor: Tensor, value: Array) -> None:
    """Write a whole tensor, unrecorded."""
    with pause():
        write(tensor, wrap(value))


def _array(tensor: Tensor) -> Array:
    return tensor._data


def _tensors_in(roots: dict[str, Module], *, unsaved: bool) -> Iterator[tuple[str, Tensor]]:
    for prefix, root in roots.items():
        yield from ((prefix + n, x) for n, x in root._named_tensors(unsaved=unsaved).items())
