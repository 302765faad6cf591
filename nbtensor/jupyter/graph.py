"""`show_graph`: the picture of how a tensor was computed."""

import inspect
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import numpy as np

from nbtensor.arrays.cell import Cell
from nbtensor.arrays.creation import holds_tensors, tensor
from nbtensor.arrays.generator import preserved
from nbtensor.arrays.modes import pause, record
from nbtensor.arrays.tensor import Tensor
from nbtensor.display import guard
from nbtensor.display.graph import (
    Name,
    Outline,
    Scene,
    draw,
    graph_dot,
    graph_html,
    graph_text,
    read_graph,
)
from nbtensor.graph.node import TINY, Node
from nbtensor.jupyter.names import named_tensors, variables
from nbtensor.nn.module import Module, Parameter

Named = list[tuple[str, Tensor]]  # of several names for one tensor, the first counts

_WHAT = "a graph"


class GraphView:
    """The picture of a graph as it was when `show_graph` was called. It keeps no tensor alive."""

    def __init__(self, outline: Outline | None, summary: str) -> None:
        self._found = outline
        self._summary = summary

    def svg(self) -> str:
        """The picture as the text of an SVG file."""
        return self._scene.svg(repr(self).partition("\n")[0])

    def dot(self) -> str:
        """The graph in Graphviz's DOT language."""
        return graph_dot(self._outline)

    def __repr__(self) -> str:
        return graph_text(self._found) if self._found else self._summary

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        def html() -> str | None:
            return graph_html(self._found, self._scene) if self._found else None

        return guard.bundle(_WHAT, repr(self), html)

    @property
    def _outline(self) -> Outline:
        if self._found is None:
            raise RuntimeError("This graph could not be read; show_graph's warning says why.")
        return self._found

    @cached_property
    def _scene(self) -> Scene:
        return draw(self._outline)


def show_graph(
    subject: Tensor | Callable[..., Any], /, *examples: Any, depth: int | None = None
) -> GraphView:
    """Draw how a tensor was computed, or what a model or function does with example inputs.

    Args:
        subject: A tensor computed inside `record()`, before or after `backward()`; or a model or
            function, which is run once, out of training mode, on copies of `examples`.
        examples: The arguments of the model or function.
        depth: How many levels of scopes to open. By default, as many as fit.
    """
    if depth is not None and (type(depth) is not int or depth < 0):
        raise ValueError(f"show_graph: depth is {depth!r}. Pass 0, 1, 2, ... or leave it out.")
    caller = sys._getframe(1)
    namespace = {**caller.f_globals, **caller.f_locals}
    if isinstance(subject, Tensor):
        if examples:
            raise TypeError(
                f"show_graph: got a tensor and {len(examples)} more. Pass one tensor, or a model "
                "or function and then its inputs."
            )
        return _view(subject, list(named_tensors(namespace)), depth, forward_only=False)
    if not callable(subject):
        raise TypeError(
            f"show_graph: a {type(subject).__name__} has no graph. Pass a tensor that was computed "
            "inside `with nbt.record():`, or a model or function and then its inputs."
        )
    return _view_of_call(subject, examples, namespace, depth)


def _view(result: Tensor, named: Named, depth: int | None, *, forward_only: bool) -> GraphView:
    root = result._node()
    names = _namer([(name, x) for name, x in named if x is result] + named)
    outline = guard.attempt(
        _WHAT,
        lambda: read_graph(root, result._data, names, depth=depth, forward_only=forward_only),
    )
    return GraphView(outline, f"Graph of {root!r}")


def _namer(named: Named) -> Callable[[Node], Name | None]:
    by_node: dict[Node, Name] = {}
    by_cell: dict[Cell | None, Name] = {}
    for text, x in reversed(named):
        name = Name(text, isinstance(x, Parameter))
        if x._step is None:
            by_cell[x._cell] = name
            if x._cell.node is not None:
                by_node[x._cell.node] = name
        elif x._step.built is not None:
            by_node[x._step.built[1]] = name

    def name_of(node: Node) -> Name | None:
        # A parameter has a new node after each update, but the old one still knows its cell.
        owner = node.attrs.get("owner")
        found = by_node.get(node) or (by_cell.get(owner()) if owner else None)
        return found or (Name(str(node.attrs["name"])) if node.attrs.get("name") else None)

    return name_of


def _view_of_call(
    function: Callable[..., Any],
    examples: Sequence[Any],
    namespace: Mapping[str, object],
    depth: int | None,
) -> GraphView:
    with pause():
        arguments = [_copied(example) for example in examples]
    labels = _argument_names(function, examples, namespace)
    named = [(n, x) for n, x in zip(labels, arguments, strict=True) if n and isinstance(x, Tensor)]
    named += named_tensors({**namespace, **_surroundings(function)})
    if isinstance(owner := getattr(function, "__self__", function), Module):
        named += owner.named_parameters()
    with _leaving_no_trace([x._cell for _, x in named]):
        with record(train=False, keep=True):
            result = function(*arguments)
        if not isinstance(result, Tensor):
            raise TypeError(
                f"show_graph: the result has type {type(result).__name__}, not Tensor. Give "
                "the call tensors, arrays or floats (2.0, not 2). If it has several results, "
                "choose one: show_graph(lambda x: model(x)[0], x)."
            )
        name = getattr(function, "__name__", "")
        named.append((name if name.isidentifier() else "output", result))
        return _view(result, named, depth, forward_only=True)


def _copied(example: Any) -> Any:
    """Data as a tensor of its own, with no past. Anything else, such as a size, as it is."""
    if isinstance(example, Tensor):
        return example.detach()
    if isinstance(example, list) and not holds_tensors(example):
        return tensor(example) if np.asarray(example).dtype.kind == "f" else example
    if isinstance(example, np.ndarray | np.floating | float):
        # As an operand, a float64 array would not have widened the model either.
        return tensor(example, np.float32 if np.asarray(example).dtype == np.float64 else None)
    return example


def _argument_names(
    function: Callable[..., Any], examples: Sequence[Any], namespace: Mapping[str, object]
) -> list[str | None]:
    """For each example, the variable that holds it, or else the parameter that receives it."""
    own: list[str] = []
    with suppress(TypeError, ValueError):  # not every callable has a signature
        found = inspect.signature(function.forward if isinstance(function, Module) else function)
        own = [p.name for p in found.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    held = [*variables(namespace, Tensor), *variables(namespace, np.ndarray)]
    return [
        next((name for name, x in held if x is example), own[i] if i < len(own) else None)
        for i, example in enumerate(examples)
    ]


def _surroundings(function: Callable[..., Any]) -> dict[str, object]:
    """The variables outside `function` that it refers to."""
    with suppress(TypeError, ValueError):  # only a plain function or method has any
        found = inspect.getclosurevars(function)
        return {**found.globals, **found.nonlocals}
    return {}


@contextmanager
def _leaving_no_trace(cells: list[Cell]) -> Iterator[None]:
    """Put back the random states, and drop the copies that keep=True leaves on parameters."""
    bare = [cell for cell in cells if cell.node is None or cell.node.value is None]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with preserved():
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for node in (cell.node for cell in bare):
            if node is not None and node.value is not None and node.value.size > TINY:
                node.value = None
