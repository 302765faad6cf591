"""`Graph.from_model`: eager code, called once on placeholders."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from nbtensor.arrays.creation import asarray
from nbtensor.capture.guards.guard import Guard
from nbtensor.capture.guards.snapshot import Snapshot
from nbtensor.capture.undo import restoring
from nbtensor.core.modes import Switch
from nbtensor.core.nests import leaves_of, refilled
from nbtensor.core.tensor import Tensor, symbolic
from nbtensor.graph.dtypes import float32
from nbtensor.graph.errors import CompileError, GraphError, ShapeError
from nbtensor.graph.sizes import symbols_in
from nbtensor.nn.graph_module import GraphModule
from nbtensor.nn.module import Module
from nbtensor.static.graph import Graph

_G = TypeVar("_G", bound=Graph)


def trace_model(
    kind: type[_G], model: Callable[..., Any], example: Any, batch: bool, shapes: Mapping[str, Any]
) -> _G:
    if not callable(model):
        raise TypeError(f"from_model takes a module or a function, not {type(model).__name__}.")
    graph, name = kind(), _name_of(model)
    examples = example if type(example) is tuple else (example,)
    arguments = _placeholders(graph, model, examples, batch, shapes)
    if unknown := [name for name in shapes if name not in graph.placeholders]:
        raise GraphError(f"shapes has {unknown}, but the inputs are {list(graph.placeholders)}.")
    with graph:
        try:
            with _changing_nothing(model):
                result = graph._builder.call(model, lambda: model(*arguments))
        except ShapeError as error:
            if batch and any("batch" in symbols_in(x.shape) for x in graph.placeholders.values()):
                error.add_note("The first axis is free. To fix it, pass batch=False.")
            raise
        results = [graph._builder.stand_in(x) for x in leaves_of(result) if isinstance(x, Tensor)]
    if not results:
        raise TypeError(f"from_model: {name} returned {type(result).__name__}, and no tensor.")
    names = [f"output{i}" for i in range(len(results))] if len(results) > 1 else ["output"]
    if isinstance(result, dict) and all(isinstance(x, Tensor) for x in result.values()):
        names = list(map(str, result))
    for wanted, x in zip(names, results, strict=True):
        graph._contents.add_output(graph._node(x), graph._contents.unique(wanted))
    return graph


class _DrawGuard(Guard):
    """It stops the model at a random draw alone. Whatever else it reads becomes a constant."""

    drawn_from: str | None = None

    def _cannot_watch(self, reason: str) -> None:
        pass

    def _found_shared_generator(self, name: str) -> None:
        self.drawn_from = name
        super()._found_shared_generator(name)


def _name_of(model: Callable[..., Any]) -> str:
    return getattr(model, "__name__", type(model).__name__)


@contextmanager
def _changing_nothing(model: Callable[..., Any]) -> Iterator[None]:
    roots: dict[str, object] = {_name_of(model): model}
    snapshot, guard = Snapshot(roots), _DrawGuard(roots)
    with restoring([snapshot]):
        try:
            with guard.observing():
                yield
        except CompileError:
            if not guard.drawn_from:
                raise
        changed = snapshot.change() or guard.drawn_from
    if changed:
        raise GraphError(
            f"from_model: {_name_of(model)} changes {changed}, which a graph cannot do. Keep state "
            "in buffers, and draw random numbers with nbt.random."
        )


def _placeholders(
    graph: Graph,
    model: Callable[..., Any],
    examples: tuple[Any, ...],
    batch: bool,
    shapes: Mapping[str, Any],
) -> list[Any]:
    """The examples, with a placeholder for each array in them."""
    names: list[str] = []
    with suppress(TypeError, ValueError):  # not every callable has a signature
        found = inspect.signature(model.forward if isinstance(model, Module) else model)
        names = [p.name for p in found.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    names = list(model.input_names) if isinstance(model, GraphModule) else names
    owner = getattr(model, "__self__", model)
    like = next(iter(owner.parameters()), None) if isinstance(owner, Module) else None
    rows: list[int] = []

    def stand_in(name: str, value: Any) -> Any:
        if not hasattr(value, "shape") and not isinstance(value, list):
            return value  # a setting, such as a flag
        with Switch(trace=None, recording=False):
            x = asarray(value)
        dtype, device = x.dtype, x.device
        if not isinstance(value, Tensor):  # as in an op, an array never widens the weights
            dtype = (like.dtype if like is not None else float32) if dtype.kind == "f" else dtype
            device = device if like is None else like.device
        rows.extend(x.shape[:1])
        shape = (None, *x.shape[1:]) if batch and x.shape and x.shape[0] == rows[0] else x.shape
        name = graph._contents.unique(name)
        with graph.device(device):
            made = graph.placeholder(name, shapes.get(name, shape), dtype)
        return symbolic(made._node())  # which the model may write to

    arguments = []
    for place, example in enumerate(examples):
        name = names[place] if place < len(names) else f"input{place}"
        arguments.append(refilled(example, [stand_in(name, x) for x in leaves_of(example)]))
    return arguments
