"""`Graph.from_model`: eager code, called once on placeholders."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from nbtensor.arrays.creation import asarray
from nbtensor.arrays.modes import Switch
from nbtensor.arrays.nests import leaves_of, refilled
from nbtensor.arrays.tensor import Tensor, symbolic
from nbtensor.compiler.bystanders import own_draws, with_second_look
from nbtensor.compiler.guards import PYTHONS_RANDOM, Snapshot
from nbtensor.graph.dtypes import float32
from nbtensor.graph.errors import CompileError, GraphError, ShapeError
from nbtensor.nn.module import Module
from nbtensor.static.graph import Graph

_G = TypeVar("_G", bound=Graph)


def trace_model(
    kind: type[_G], model: Callable[..., Any], example: Any, batch: bool, shapes: Mapping[str, Any]
) -> _G:
    if not callable(model):
        raise TypeError(f"from_model takes a module or a function, not {type(model).__name__}.")
    try:
        return _traced(kind, model, example, batch, shapes)
    except _Changed as error:
        raise GraphError(
            f"from_model: {_name_of(model)} {error}, which a graph cannot do. Keep state in "
            "buffers, and draw random numbers with nbt.random."
        ) from None


class _Changed(CompileError):
    """The model changed something that a graph does not hold."""


def _name_of(model: Callable[..., Any]) -> str:
    return getattr(model, "__name__", type(model).__name__)


@contextmanager
def _changing_nothing(model: Callable[..., Any]) -> Iterator[None]:
    snapshots, ended = [Snapshot({_name_of(model): model})], False
    try:
        with own_draws() as generators:
            snapshots.append(generators)
            yield
            ended = True
    except CompileError:
        if ended:  # it is `own_draws` that raised it
            raise _Changed(f"changes {PYTHONS_RANDOM}") from None
        raise
    finally:
        changed = next(filter(None, (each.change() for each in snapshots)), None)
        for each in snapshots if changed else ():
            each.restore()
    if changed:
        raise _Changed(f"changes {changed}")


@with_second_look
def _traced(
    kind: type[_G], model: Callable[..., Any], example: Any, batch: bool, shapes: Mapping[str, Any]
) -> _G:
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
            if batch and "batch" in str(error):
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
