"""An ONNX file as a module: each node of its graph is a step, and each scope a layer."""

from collections.abc import Container, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from nbtensor.arrays.creation import asarray
from nbtensor.core.generator import next_key
from nbtensor.core.modes import MODE, pause
from nbtensor.core.nests import unwrapped
from nbtensor.core.tensor import Tensor, apply, symbolic_constant, wrap
from nbtensor.graph.devices import CPU
from nbtensor.graph.errors import DTypeError, ShapeError
from nbtensor.graph.node import Node, make_node
from nbtensor.graph.op import OPS, Spec
from nbtensor.graph.sizes import Size, Symbol, evaluate, same_size, symbols_in
from nbtensor.graph.subgraph import bodies_in, depending_on, symbols_needed
from nbtensor.graph.walk import upstream
from nbtensor.io.onnx.naming import Layered
from nbtensor.nn.graph_module import GraphModule, Step, bound_sizes
from nbtensor.nn.parameter import Parameter
from nbtensor.ops.logic import copy
from nbtensor.ops.random import random_key
from nbtensor.ops.slicing import index
from nbtensor.ops.sources import constant, pick


class OnnxModel(GraphModule):
    """What `nbt.from_onnx` gives.

    Attributes:
        input_names: The names of its arguments, in order.
        classes: For a classifier from scikit-learn, the class of each column of its scores.
    """

    classes: tuple[int | str, ...] = ()
    _signature: Any = None  # named here, so that no layer takes the name

    def __init__(self, layered: Layered, trained: Container[str], as_dict: bool) -> None:
        graph, weights = layered.graph, {}
        for path, variable in layered.variables.items():
            values = wrap(np.asarray(variable.initial))
            weights[path] = Parameter(values) if path in trained else values.copy()
        keys: dict[Node, Any] = {v.node: path for path, v in layered.variables.items()}
        keys |= {node: place for place, node in enumerate(graph.placeholders)}
        # An output must be the caller's own, and not a weight or a constant.
        ends = {n: x if x.inputs else make_node(copy, (x,)) for n, x in layered.outputs.items()}
        nodes, sources = upstream(ends.values(), keys), set(keys)
        nodes.sort(key=lambda node: layered.places.get(node, node.number))
        keys |= {node: place for place, node in enumerate(nodes, len(keys))}
        results = {name: keys[node] for name, node in ends.items()}
        super().__init__(
            _steps(nodes, keys, sources, layered),
            {graph.names[node]: keys[node] for node in graph.placeholders},
            results if as_dict else next(iter(results.values())),
            weights,
            {key: node.shape for node, key in keys.items()},
        )
        self._signature = _Signature({graph.names[node]: node for node in graph.placeholders})
        self.classes = graph.classes

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        given = [unwrapped(x) for x in self._arguments(args, kwargs)]
        is_ready = all(isinstance(x, Tensor) for x in given)
        like = None if is_ready else next(iter(self.parameters()), None)
        return self._run(self._signature.checked(given, like), {})


class _Signature:
    """The shapes and dtypes that the model was exported for."""

    def __init__(self, inputs: Mapping[str, Node]) -> None:
        self._specs = {name: Spec(node.shape, node.dtype) for name, node in inputs.items()}

    def _fixed_settings(self) -> dict[str, object]:
        return {}

    def checked(self, given: Sequence[Any], like: Tensor | None) -> list[Tensor]:
        """The arguments as tensors. Arrays go to the device and the floats of the weight `like`."""
        tensors, sizes = [], dict[str, tuple[Size, str]]()
        for (name, (shape, dtype)), x in zip(self._specs.items(), given, strict=True):
            is_float = dtype.kind == "f"
            if not isinstance(x, Tensor):
                wide = like is not None and like.dtype == np.float64
                floats = (np.float64 if wide else dtype) if is_float else None
                x = asarray(x, floats, device=None if like is None else like.device)
            if x.dtype.kind == "f" and not is_float:
                raise DTypeError(
                    f"The input {name!r} holds {dtype}, but got {x.dtype}. Convert it with "
                    f".astype(nbt.{dtype}), or pass the inputs by name: {list(self._specs)}."
                )
            wrong = f"The input {name!r} has shape {shape} in the file, but got shape {x.shape}."
            if x.ndim != len(shape):
                raise ShapeError(f"{wrong} x[None] adds a batch axis.")
            for axis, (size, found) in enumerate(zip(shape, x.shape, strict=True)):
                if isinstance(size, Symbol):
                    known, source = sizes.setdefault(str(size), (found, name))
                    if not same_size(known, found):
                        raise ShapeError(
                            f"{wrong} In {source!r}, {size} is {known}. Make them equal."
                        )
                elif not same_size(size, found):
                    free = (*shape[:axis], None, *shape[axis + 1 :])
                    free = tuple(n if isinstance(n, int) else None for n in free)
                    raise ShapeError(
                        f"{wrong} If the model's ops allow other sizes, free that axis with "
                        f"nbt.from_onnx(path, shapes={{{name!r}: {free}}})."
                    )
            tensors.append(x if x.dtype.kind == "f" else x.astype(dtype, copy=False))
        return tensors


def _steps(
    nodes: list[Node], keys: Mapping[Node, Any], sources: set[Node], layered: Layered
) -> list[Step]:
    fed, steps = depending_on(sources, nodes), []
    drawn = {v.node for v in layered.graph.variables if v.role in ("seed", "draws")}
    for node in nodes:
        inputs = [x for x in node.inputs if x.op is not constant]
        function: Any
        if node.op is random_key and node.inputs[0] in drawn:
            function, inputs = partial(next_key, CPU), []
        elif node in drawn or not drawn.isdisjoint(inputs):
            drawn.add(node)  # it counts the draws, which the user's generator does itself
            continue
        elif node.op is constant:
            continue
        elif node.op is pick:
            function = itemgetter(node.attrs["part"])
        else:
            function = _Operation(node, fed, node in layered.paused)
        steps.append(Step(function, tuple(keys[x] for x in inputs), keys[node], node.scope))
    return steps


class _Operation:
    """A node as a function of those of its inputs that are not constants."""

    def __init__(self, node: Node, fed: set[Node], is_paused: bool) -> None:
        self._op = node.op.name if node.op.built_in else node.op  # so that a pickle finds the same
        self._attrs, self._is_paused = node.attrs, is_paused
        self._free = [name for name, value in node.attrs.items() if _has_free_sizes(value)]
        self._constants = [(i, x.attrs) for i, x in enumerate(node.inputs) if x.op is constant]
        # What no input or weight leads to is made on the CPU, and moved to meet the rest.
        self._leader = next((i for i, x in enumerate(node.inputs) if x in fed), None)
        self._followers = [i for i, x in enumerate(node.inputs) if x not in fed]
        self._takes_numbers = node.op.promoted == slice(None) and self._leader is not None
        is_slice = node.op is index and symbols_in((node.shape, node.inputs[0].shape))
        self._slice = (node.inputs[0].shape, node.shape) if is_slice else None

    def __call__(self, *inputs: Any) -> Any:
        sizes, operands = bound_sizes(), list(inputs)
        for place, attrs in self._constants:
            operands.insert(place, _constant(sizes, self._takes_numbers, **attrs))
        if self._leader is not None and (device := operands[self._leader].device) is not CPU:
            for place in self._followers:
                if isinstance(operands[place], Tensor):
                    operands[place] = operands[place].to(device)
        attrs = self._attrs
        if self._free:
            attrs = attrs | {name: _bound(attrs[name], sizes) for name in self._free}
        op = OPS[self._op] if isinstance(self._op, str) else self._op
        with pause() if self._is_paused else nullcontext():
            result = apply(op, operands, attrs)
        if self._slice is not None:
            self._check_slice(operands[0], result, sizes)
        return result

    def _check_slice(self, x: Tensor, part: Tensor, sizes: Mapping[str, Size]) -> None:
        """The ops that follow were chosen for a slice that lies inside its axis."""
        if symbols_in(self._slice) <= sizes.keys() and not symbols_in(list(sizes.values())):
            whole, promised = evaluate(self._slice, sizes)
            if x.shape == whole and part.shape != promised:
                known = ", ".join(f"{name} = {size}" for name, size in sizes.items())
                raise ShapeError(
                    f"With {known}, the model takes a part of shape {promised} from a tensor of "
                    f"shape {whole}, which has no such part. Pass an input of another length."
                )


def _has_free_sizes(setting: Any) -> bool:
    return bool(symbols_in(setting)) or any(symbols_needed(b.nodes) for b in bodies_in(setting))


def _bound(setting: Any, sizes: Mapping[str, Any]) -> Any:
    if bodies := [body.bind(sizes) for body in bodies_in(setting)]:
        return tuple(bodies) if type(setting) is tuple else bodies[0]
    return evaluate(setting, sizes)


def _constant(
    sizes: Mapping[str, Size], as_number: bool, *, value: Any, shape: Any, dtype: Any
) -> Any:
    value, shape = evaluate(value, sizes), evaluate(shape, sizes)
    if not isinstance(value, Symbol):
        value = np.asarray(value, dtype)[()]
        if as_number and not shape:
            return value
    if MODE.get().trace is not None:
        return symbolic_constant(value, shape, dtype, CPU)
    return wrap(constant.compute(np, shape=shape, dtype=dtype, value=value))
