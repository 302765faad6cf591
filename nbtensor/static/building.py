"""The trace behind `with graph:`. It enters each new node, and makes real tensors variables."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from nbtensor.arrays.creation import asarray
from nbtensor.capture.tracing import Trace
from nbtensor.core import generator
from nbtensor.core.modes import MODE, Switch
from nbtensor.core.nests import leaves_of, map_leaves
from nbtensor.core.storage import Storage
from nbtensor.core.tensor import Number, Tensor, assemble, symbolic
from nbtensor.graph.definition import Variable, VariableRole
from nbtensor.graph.devices import CPU, Array, Device, device_of, move
from nbtensor.graph.dtypes import DType, float64
from nbtensor.graph.errors import GraphError
from nbtensor.graph.membership import label
from nbtensor.graph.node import Node, make_node
from nbtensor.graph.op import Op
from nbtensor.graph.scopes import SCOPE, Scope
from nbtensor.graph.sizes import Shape
from nbtensor.graph.walk import ancestry
from nbtensor.nn.module import Module
from nbtensor.nn.parameter import Parameter
from nbtensor.ops.logic import copy
from nbtensor.ops.movement import to_device
from nbtensor.ops.random import random_key
from nbtensor.ops.sources import assign, group, input_
from nbtensor.static.contents import Contents, scoped, sentence
from nbtensor.static.variables import value_now

_SEED, _DRAWS = generator.SHARED.tensors
_GENERATOR: dict[Storage, VariableRole] = {_SEED._storage: "seed", _DRAWS._storage: "draws"}


class _WatchedStorage(Storage):
    """A symbolic storage that reports each write, and may refuse it."""

    def __init__(self, node: Node, on_write: Callable[[Node, Node], None]) -> None:
        super().__init__(None)
        self.source = self.node = node
        self.device, self._on_write = node.device, on_write

    def become(self, node: Node | None) -> None:
        if node is not None:
            self._on_write(self.source, node)
        super().become(node)


def handle(node: Node) -> Tensor:
    """The user's tensor for a node. A write would only make it stand for another node."""
    return (
        assemble(_WatchedStorage(node, _refuse), None, None)
        if node.op is input_
        else symbolic(node)
    )


def _refuse(source: Node, _: Node) -> None:
    raise GraphError(
        f"{sentence(label(source))} cannot be written to in place. For a new node, use x = x + y. "
        "To change a variable as the graph runs, use graph.assign, assign_add, assign_sub or "
        "optimizer.minimize. To set a layer's first weights, do so outside `with graph:`."
    )


class GraphTrace(Trace):
    """Layers write to their buffers, and a random draw to the generator's count.

    Each such write becomes an update, on which the next op depends, or failing that the result of
    the layer. So a run that computes a layer also moves its state on, as eager code does.
    """

    defines_graph = True

    def __init__(self, contents: Contents) -> None:
        super().__init__()
        self.contents = contents
        self.device: Device | None = None  # set by `Graph.device`
        self.dependencies: tuple[Node, ...] = ()  # set by `Graph.control_dependencies`
        self.variable_of: dict[Storage, Node] = {}  # for each real tensor that was used
        self._watched: dict[Storage, _WatchedStorage] = {}
        self._waiting: list[Node] = []  # updates on which nothing depends yet
        self._drawn: list[Node] = []  # the same, of the generator's count
        self._in_call: list[Node] | None = None  # all updates since the outermost layer began

    # New nodes

    def made(self, node: Node) -> None:
        recording = MODE.get().recording
        if node.inputs and node not in self.contents.names:
            if groups := [source for source in node.inputs if source.op is group]:
                raise GraphError(
                    f"{sentence(label(groups[0]))} is a group, and has no value for {node.op} to "
                    "use. Fetch it, or pass it to graph.control_dependencies."
                )
            follows, self._drawn = self._drawn, []
            if recording and self._waiting:  # a layer computes its updates under pause()
                follows, self._waiting = follows + self._waiting, []
                if self._in_call is None:
                    self._forget_writes()
            node.after = (*self.dependencies, *follows)
            if node.op is random_key and MODE.get().training:
                self.contents.drawn_in_training.add(node)
            if not recording and not node.op.is_view:
                self.contents.paused.add(node)
        self.contents.add(node)

    def placed(self, op: Op, operands: Sequence[Any]) -> Sequence[Any]:
        if self.device is None or op is to_device:
            return operands
        return [
            asarray(self.stand_in(x) if isinstance(x, Tensor) else x, device=self.device)
            if (isinstance(x, Tensor) and type(x) is not Number) or getattr(x, "shape", ()) != ()
            else x
            for x in operands
        ]

    @contextmanager
    def drawing(self) -> Iterator[None]:
        # All draws share one count, so it belongs to no scope, device, worker or dependency.
        before = self.device, self.dependencies, self._waiting
        self.device, self.dependencies, self._waiting = None, (), []
        token = SCOPE.set(Scope("random", None))
        try:
            with self.contents.placement.on(None):
                yield
        finally:
            SCOPE.reset(token)
            self.device, self.dependencies, self._waiting = before

    def source(self, shape: Shape, dtype: DType, device: Device, name: str) -> Node:
        return make_node(input_, (), {"shape": shape, "dtype": dtype, "name": name}, device=device)

    def variable(
        self, name: str, initial: Array | Node, device: Device, trainable: bool, role: VariableRole
    ) -> Node:
        if isinstance(initial, Node):
            self.contents.adopt(initial)
        else:
            initial = np.array(move(initial, CPU), order="C")
        name = self.contents.unique(name)
        node = self.source(initial.shape, initial.dtype, device, name)
        self.contents.add_variable(Variable(node, initial, trainable, role), name)
        return node

    def update(self, variable: Node, value: Node, name: str | None = None) -> Node:
        node = make_node(assign, (variable, value), device=variable.device, after=self.dependencies)
        self.contents.add(node, name)
        return node

    def setting(self, name: str, read: Callable[[], float], *, nonzero: bool = False) -> Tensor:
        node = self.variable(scoped(SCOPE.get(), name), float64.type(read()), CPU, False, "setting")
        node.attrs["nonzero"] = nonzero
        self.contents.settings[node] = read
        return symbolic(node, Number)

    # Real tensors

    def stand_in(self, tensor: Tensor) -> Tensor:
        storage = tensor._storage
        if storage.buffer is None:
            return tensor
        if storage not in self._watched:
            self._watched[storage] = _WatchedStorage(self.capture(storage), self._written)
        return assemble(self._watched[storage], tensor._step, None)

    def capture(
        self, storage: Storage, name: str | None = None, role: VariableRole | None = None
    ) -> Node:
        """The variable for a real tensor. It starts from the values that the tensor has now."""
        if storage not in self.variable_of:
            if storage in _GENERATOR:
                name, role = f"random/{_GENERATOR[storage]}", _GENERATOR[storage]
            role = role or ("parameter" if storage.attached else "buffer")
            name = name or scoped(SCOPE.get(), storage.name or role.replace("buffer", "tensor"))
            device = device_of(storage.buffer)
            if self.device is not None and storage not in _GENERATOR:
                device = self.device
            self.variable_of[storage] = self.variable(
                name, storage.buffer, device, storage.attached, role
            )
        return self.variable_of[storage]

    def with_values(self, tensor: Tensor) -> Tensor:
        return tensor if tensor._data is not None else value_now(self.contents, tensor._node())

    def resume_drawing(self) -> None:
        """In a graph that was loaded, new random draws follow on from those that it has."""
        storages = {role: storage for storage, role in _GENERATOR.items()}
        for node, variable in self.contents.variables.items():
            if (storage := storages.get(variable.role)) is not None:
                self.variable_of[storage] = node
                self._watched[storage] = watched = _WatchedStorage(node, self._written)
                for each in ancestry(self.contents.names):
                    if each.op is assign and each.inputs[0] is node:
                        watched.node = each.inputs[1]

    def _written(self, source: Node, value: Node) -> None:
        role = self.contents.variables[source].role
        if role == "parameter":
            _refuse(source, value)
        update = self.update(source, value)
        (self._drawn if role == "draws" else self._waiting).append(update)
        if self._in_call is not None and role != "draws":
            self._in_call.append(update)

    def after_writes(self, results: list[Tensor], drew_in_training: bool) -> list[Tensor]:
        updates, tied = (self._drawn, self._waiting), []
        with Switch(recording=True):
            for result in results:  # any one of them may be all that is fetched
                self._drawn, self._waiting = map(list, updates)
                tied.append(copy(result))
        if drew_in_training:
            self.contents.drawn_in_training.update(y._node() for y in tied)
        return tied

    def _forget_writes(self) -> None:
        """From here on, reads see the values from before the run again. Draws go on counting."""
        for storage, watched in self._watched.items():
            if storage not in _GENERATOR:
                watched.node = watched.source

    def pause_building(self) -> None:
        """At the end of `with graph:`, so that no update is tied to an op of a later block."""
        self._waiting.clear()
        self._forget_writes()

    # Layers

    def call(self, function: Any, run: Callable[[], Any]) -> Any:
        if self._in_call is not None:
            return run()
        if isinstance(function, Module):
            self._capture_all(function)
        with self._one_call() as updates:
            return self._after(updates, run())

    @contextmanager
    def _one_call(self) -> Iterator[list[Node]]:
        self._in_call = []
        try:
            yield self._in_call
        finally:
            self._in_call = None
            self.contents.placement.undecided.clear()
            self.pause_building()

    def _capture_all(self, module: Module) -> None:
        """Variables take the names that `state_dict` gives them."""
        scope = SCOPE.get()
        outer = scope.parent if scope is not None and scope.module is module else scope
        for name, tensor in module._each_tensor_once():
            if tensor._data is not None and tensor._storage not in self.variable_of:
                role: VariableRole = "parameter" if isinstance(tensor, Parameter) else "buffer"
                node = self.capture(tensor._storage, scoped(outer, name), role)
                self.contents.placement.undecided.add(node)  # `forward` may choose workers

    def _after(self, updates: list[Node], result: Any) -> Any:
        """`result`, with each of its tensors made to depend on all of `updates`."""
        if not updates or not any(isinstance(x, Tensor) for x in leaves_of(result)):
            return result
        self._waiting.clear()

        def tied(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            node = self.stand_in(x)._node()
            behind = set(ancestry([node], lambda each: each.number > updates[0].number))
            self._waiting = [update for update in updates if update not in behind]
            with Switch(recording=True):
                return copy(x) if self._waiting else x

        return map_leaves(tied, result)
