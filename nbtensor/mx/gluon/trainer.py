"""`Trainer`: applies an optimizer to a block's parameters, in every context that holds them."""

import copy
from collections.abc import Mapping
from typing import Any

from nbtensor.core.modes import pause
from nbtensor.io.files import as_path
from nbtensor.mx.base import require
from nbtensor.mx.gluon.parameter import Parameter, ParameterDict
from nbtensor.mx.optimizer import Optimizer, Updater, create


class Trainer:
    """Updates parameters from their gradients.

    Args:
        params: From `collect_params()`, or a list or dict of parameters.
        optimizer: A name such as "sgd" or "adam", or an `mx.optimizer.Optimizer`.
        optimizer_params: The settings for a name, such as `{"learning_rate": 0.1}`.
        kvstore: With None, the copies in several contexts learn apart. With any other that is
            not distributed, their gradients are summed.
        compression_params: Has no effect.
        update_on_kvstore: Has no effect.
    """

    def __init__(
        self,
        params: Any,
        optimizer: str | Optimizer,
        optimizer_params: Mapping[str, Any] | None = None,
        kvstore: Any = "device",
        compression_params: Any = None,
        update_on_kvstore: bool | None = None,
    ) -> None:
        if isinstance(params, dict | ParameterDict):
            params = [params[name] for name in sorted(params)]
        if not isinstance(params, list | tuple) or not all(
            isinstance(p, Parameter) for p in params
        ):
            raise ValueError("Trainer takes a list or dict of Parameters: net.collect_params().")
        if "dist" in str(kvstore):
            raise NotImplementedError(
                f"kvstore={kvstore!r} is not supported. See nbt.fit(cluster=...)."
            )
        self._params: list[Parameter] = list(dict.fromkeys(params))
        places = {tuple(param.list_ctx()) for param in self._params}
        require(len(places) < 2, f"The parameters must all be in the same contexts, not {places}.")
        if isinstance(optimizer, Optimizer):
            require(not optimizer_params, "Give the settings to the optimizer's constructor.")
        else:
            optimizer = create(optimizer, **optimizer_params or {})
        optimizer.param_dict = dict(enumerate(self._params))
        self._optimizer, self._scale = optimizer, optimizer.rescale_grad
        self._updaters, self._is_joint = [Updater(optimizer)], kvstore is not None
        self._has_begun = False

    @property
    def optimizer(self) -> Optimizer:
        return self._optimizer

    @property
    def learning_rate(self) -> float:
        return self._optimizer.learning_rate

    def set_learning_rate(self, lr: float) -> None:
        """Change the rate. That is refused if a scheduler sets it."""
        self._optimizer.set_learning_rate(lr)

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """Update each parameter, after `backward()`.

        Args:
            batch_size: What the gradients are divided by: 1 if the loss was a mean.
            ignore_stale_grad: Pass over parameters that `backward()` did not reach. By default
                one raises `UserWarning`, and nothing changes.
        """
        due = self._due(ignore_stale_grad)
        self._reduce(due)
        self._update(due, batch_size)

    def allreduce_grads(self) -> None:
        """The first half of `step`: give each context the sum of the gradients of all."""
        self._reduce(self._due(True))

    def update(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """The second half of `step`, for gradients that have been summed already."""
        self._update(self._due(ignore_stale_grad), batch_size)

    def _due(self, ignore_stale_grad: bool) -> list[tuple[int, list[Any]]]:
        """The index and the arrays of each parameter that has a new gradient."""
        due = []
        for index, param in enumerate(self._params):
            if param._grad_req == "null" or (ignore_stale_grad and not param._data):
                continue
            arrays, fresh = param.list_data(), False
            for array in arrays:
                if array._tensor._storage.fresh:
                    fresh = True
                elif not ignore_stale_grad:
                    raise UserWarning(
                        f"Gradient of Parameter `{param.name}` on context {array._ctx} has not "
                        "been updated by backward since last `step`. If the model means to use "
                        "only some of its parameters, pass ignore_stale_grad=True."
                    )
            if fresh:
                due.append((index, arrays))
        return due

    def _reduce(self, due: list[tuple[int, list[Any]]]) -> None:
        if self._is_joint and not self._has_begun:
            self._begin()
        for _, arrays in due if self._is_joint else ():
            if len(arrays) > 1:
                with pause():
                    first, *rest = (x.grad.copyto(arrays[0]._ctx) for x in arrays if x._fresh_grad)
                    total = sum(rest, first)
                    for array in arrays:
                        total.copyto(array.grad)

    def _begin(self) -> None:
        """All contexts start from the first one's values, even those that are not trained."""
        self._has_begun = True
        with pause():
            for first, *rest in (param._data for param in self._params if param._data):
                for array in rest:
                    first.copyto(array)

    def _update(self, due: list[tuple[int, list[Any]]], batch_size: float) -> None:
        self._optimizer.rescale_grad = self._scale / float(batch_size)
        for index, arrays in due:
            first = arrays[0]
            if self._is_joint or first._fresh_grad:
                self._updaters[0](index, first.grad, first)
            first._tensor._storage.fresh = False
            for place, array in enumerate(arrays[1:], 1):
                if self._is_joint:
                    with pause():
                        first.copyto(array)
                elif array._fresh_grad:
                    self._update_apart(place, index, array)
                array._fresh_grad = False

    def _update_apart(self, place: int, index: int, array: Any) -> None:
        """Another context has its own states, and an update there is not one more of the first."""
        while len(self._updaters) <= place:
            self._updaters.append(Updater(self._optimizer))
        updater, counts = self._updaters[place], self._optimizer._index_update_count
        updater.optimizer = copy.copy(self._optimizer)
        updater.optimizer._index_update_count = {index: counts.get(index, 1) - 1}
        updater(index, array.grad, array)

    def save_states(self, fname: str) -> None:
        """Write the optimizer's states, counts and settings as a safetensors file."""
        self._updaters[0]._save(as_path(fname, "save_states"), True)

    def load_states(self, fname: str) -> None:
        """Carry on from `save_states`. It runs no code, so it refuses MXNet's own pickles."""
        shapes = {i: p._shape if p._has_shape() else None for i, p in enumerate(self._params)}
        for updater in self._updaters:
            updater._load(as_path(fname, "load_states"), shapes)
