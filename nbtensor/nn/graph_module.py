"""Another program's graph as a module, with a tree of layers that are really called.

A graph is a flat list of steps, each of which knows the layers that were running when it was made.
A run of steps in one layer becomes a call of a module. So hooks, `probe` and the views work as on
any model, and assigning another module to a path puts that one in the layer's place.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, reduce
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

from nbtensor.core.nests import leaves_of, refilled
from nbtensor.core.tensor import Tensor
from nbtensor.graph.scopes import Scope
from nbtensor.graph.sizes import Shape, Size, Symbol
from nbtensor.nn.module import Module
from nbtensor.nn.parameter import Parameter

Key: TypeAlias = Hashable  # the name of a value
Path: TypeAlias = tuple[str, ...]

_DEEPEST = 40  # layers inside each other. Each takes a few of Python's frames.


class Step(NamedTuple):
    """`output = function(*inputs)`.

    `scope` is the innermost layer's call, or None for the model itself. Its name may have dots, as
    "blocks.0" has, and its kind is the layer's class. Two calls of a layer have two scopes.
    """

    function: Callable[..., Any]
    inputs: tuple[Key, ...]
    output: Key
    scope: Scope | None = None


class _Call(NamedTuple):
    """In a program, a call of the layer at `path` below the one that runs it."""

    path: Path
    program: _Program


class _Program:
    """What one call of a layer does. Its values are known by number."""

    def __init__(self, layer: Module) -> None:
        self.layer = layer
        self.inputs: list[int] = []
        self.outputs: list[int] = []
        self.weights: dict[int, Path] = {}  # where to find each, from the layer
        self.sizes: list[tuple[int, int, str]] = []  # an input's place, an axis, and its name
        # A function or a call, its inputs, its outputs, and the values that nothing later reads.
        self.lines: list[tuple[Any, Sequence[int], Sequence[int], list[int]]] = []

    def _fixed_settings(self) -> dict[str, object]:
        """It never changes, so compiled code has nothing to watch here."""
        return {}

    def run(self, layer: Module, args: Sequence[Any], sizes: Mapping[str, Size]) -> list[Any]:
        shapes = [getattr(x, "shape", ()) for x in args]
        own = {name: shapes[i][axis] for i, axis, name in self.sizes if axis < len(shapes[i])}
        sizes = {**sizes, **own}
        values = dict(zip(self.inputs, args, strict=True))
        values |= {number: reduce(getattr, path, layer) for number, path in self.weights.items()}
        with _running(self, sizes):
            for action, inputs, outputs, finished in self.lines:
                given = [values[number] for number in inputs]
                if type(action) is _Call:
                    with _running(action.program, sizes):
                        results = _called(layer, action.path, given, len(outputs))
                    values.update(zip(outputs, results, strict=True))
                else:
                    values[outputs[0]] = action(*given)
                for number in finished:
                    del values[number]
        return [values[number] for number in self.outputs]


# A layer is called with its inputs alone, so that any module can stand in for it. Which of its
# programs is meant, and the model's free sizes, reach it this way.
_RUNNING: ContextVar[tuple[_Program | None, Mapping[str, Size]]] = ContextVar(
    "nbtensor.graph_module", default=(None, {})
)


@contextmanager
def _running(program: _Program, sizes: Mapping[str, Size]) -> Iterator[None]:
    token = _RUNNING.set((program, sizes))
    try:
        yield
    finally:
        _RUNNING.reset(token)


def bound_sizes() -> Mapping[str, Size]:
    """For a step's function: the values of the free sizes in this call."""
    return _RUNNING.get()[1]


def _called(layer: Module, path: Path, args: list[Any], count: int) -> Sequence[Any]:
    out = reduce(getattr, path, layer)(*args)
    if count <= 1:
        return [out][:count]
    if not isinstance(out, tuple | list) or len(out) != count:
        raise TypeError(
            f"The layer {'.'.join(path)!r} must return a tuple of {count} values, which the model "
            f"goes on to use, but it returned a {type(out).__name__}. nbt.probe shows them."
        )
    return out


class GraphLayer(Module):
    """A layer of a `GraphModule`. It takes what it reads from outside, in the order of first use.

    It gives what the rest of the model reads from it: one value, or a tuple.
    """

    _programs: tuple[_Program, ...] = ()

    def forward(self, *args: Any) -> Any:
        program, sizes = _RUNNING.get()
        if program is None or program.layer is not self:  # the user calls it
            program, sizes = self._program_for(args), {}
        elif len(args) != len(program.inputs):
            program = self._program_for(args)
        results = program.run(self, args, sizes)
        return results[0] if len(results) == 1 else tuple(results)

    def _program_for(self, args: Sequence[Any]) -> _Program:
        for program in self._programs:
            if len(program.inputs) == len(args):
                return program
        if not self._programs:
            raise TypeError("This layer only holds others, or weights. The model never calls it.")
        raise TypeError(
            f"{type(self).__name__} takes {len(self._programs[0].inputs)} input(s), but got "
            f"{len(args)}. A hook from register_forward_pre_hook shows what the model passes."
        )

    def __getitem__(self, index: int) -> Any:
        """A numbered layer, as in `model.blocks[0]`."""
        return getattr(self, self._numbered(index))

    def __setitem__(self, index: int, layer: Module) -> None:
        setattr(self, self._numbered(index), layer)

    def _numbered(self, index: int) -> str:
        numbers = sorted(int(name) for name in vars(self) if name.isdecimal())
        if isinstance(index, int) and -len(numbers) <= index < 0:
            index = numbers[index]
        if index not in numbers:
            raise IndexError(f"There is no layer {index!r} here. The numbers are {numbers}.")
        return str(index)

    def extra_repr(self) -> str:
        tensors = ((name, x) for name, x in self._members() if isinstance(x, Tensor))
        return ", ".join(f"{name}={x.shape}" for name, x in tensors)

    def __reduce__(self) -> Any:
        return _new_layer, (type(self).__name__,), vars(self)


@cache
def _layer_class(kind: str) -> type[GraphLayer]:
    """Views and messages call a layer by the name of its class."""
    return type(kind, (GraphLayer,), {"__module__": __name__})


def _new_layer(kind: str) -> GraphLayer:
    return _layer_class(re.sub(r"[^\w +]", "", kind[:100]) or "Layer")()


class GraphModule(GraphLayer):
    """The module that runs `steps`.

    Args:
        steps: In order. All of them run, whether or not anything reads their results.
        inputs: The keys of the arguments, by their names.
        outputs: A key, or tuples and dicts of them, laid out as the result is to be.
        weights: Parameters and buffers by their paths, which are also their keys. They are not
            copied. A layer that reads one from outside itself holds it too, as a tied weight.
        shapes: For values that have free sizes, their shapes. A layer learns those sizes from its
            arguments, and a step's function finds them in `bound_sizes()`.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        inputs: Mapping[str, Key],
        outputs: Any,
        weights: Mapping[str, Tensor],
        shapes: Mapping[Key, Shape] | None = None,
    ) -> None:
        self.input_names = tuple(inputs)
        self._layout = refilled(outputs, [None] * len(leaves_of(outputs)))
        builder = Builder(self, steps, weights, shapes or {})
        self._programs = (builder.built(list(inputs.values()), leaves_of(outputs)),)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._arguments(args, kwargs), {})

    def _run(self, args: Sequence[Any], sizes: Mapping[str, Size]) -> Any:
        return refilled(self._layout, self._programs[0].run(self, args, sizes))

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """One for each input. They may come by position, by name, or as one dict."""
        names = self.input_names
        if len(args) == 1 and not kwargs and isinstance(args[0], Mapping):
            return self._arguments((), dict(args[0]))
        if len(args) > len(names) or set(kwargs) != set(names[len(args) :]):
            given = [f"{len(args)} by position"] * bool(args) + list(map(repr, kwargs))
            raise TypeError(
                f"The model's inputs are {list(names)}, but it got {', '.join(given) or 'none'}."
            )
        return [*args, *(kwargs[name] for name in names[len(args) :])]

    __reduce__ = object.__reduce__


class Builder:
    """Makes the layers of `model`, and a program for each of their calls."""

    def __init__(
        self,
        model: GraphModule,
        steps: Sequence[Step],
        weights: Mapping[str, Tensor],
        shapes: Mapping[Key, Shape],
    ) -> None:
        self._model, self._weights, self._shapes = model, weights, shapes
        self._take(steps, is_default=True)
        self._layers: dict[Path, GraphLayer] = {(): model}
        self._names: dict[Path, str] = {}  # of the attribute that holds a layer or a tensor
        self._homes: dict[Tensor, list[Path]] = {}
        self._kinds: dict[Path, str] = {}

    def _take(self, steps: Sequence[Step], is_default: bool) -> None:
        self._steps, self._is_default = steps, is_default
        self._scopes = [_outermost_first(step.scope) for step in steps]
        self._last_read = {key: place for place, step in enumerate(steps) for key in step.inputs}
        self._numbers: dict[Key, int] = {}

    def built(self, inputs: list[Key], outputs: list[Key]) -> _Program:
        self._last_read |= dict.fromkeys(outputs, len(self._steps))
        for scopes in dict.fromkeys(self._scopes):
            path: Path = ()
            for scope in scopes:
                path += tuple(scope.name.split("."))
                self._kinds[path] = self._kinds.get(path) or scope.kind
        self.add_layers({})
        return self._program((), 0, range(len(self._steps)), (inputs, outputs))[0]

    def add_layers(self, kinds: Mapping[str, str]) -> None:
        """Make the layers, with these besides, which are paths and the names of their classes."""
        self._kinds |= {tuple(path.split(".")): kind for path, kind in kinds.items()}
        for path in self._kinds:
            self._layer(path)
        for name, tensor in self._weights.items():
            self._hold(tuple(name.split(".")), tensor)

    def another(
        self, steps: Sequence[Step], inputs: list[Key], outputs: list[Key], is_default: bool = False
    ) -> _Program:
        """A program for other steps through the same layers, which it leaves as they are.

        Only if it `is_default` does a layer that is called by itself get its part of the program.
        """
        self._take(steps, is_default)
        self._last_read |= dict.fromkeys(outputs, len(steps))
        program = self._program((), 0, range(len(steps)), (inputs, outputs))[0]
        self._take((), is_default)
        return program

    def layer_at(self, path: str) -> GraphLayer:
        return self._layers[tuple(path.split(".")) if path else ()]

    def weights(self) -> list[Tensor]:
        return list(self._weights.values())

    def _layer(self, path: Path) -> GraphLayer:
        for depth in range(1, len(path) + 1):
            if (start := path[:depth]) not in self._layers:
                self._layers[start] = layer = _new_layer(self._kinds.get(start, ""))
                if start not in self._kinds:
                    layer._is_container = True
                self._names[start] = _attach(self._layers[start[:-1]], start[-1], layer)
        return self._layers[path]

    def _hold(self, path: Path, tensor: Tensor) -> Path:
        layer = self._layer(path[:-1])
        name = _attach(layer, path[-1], tensor)
        if not isinstance(tensor, Parameter):
            layer._buffer_names = (*layer._buffer_names, name)
        self._homes.setdefault(tensor, []).append(home := (*path[:-1], name))
        return home

    def _way(self, start: Path, end: Path) -> Path:
        """The attributes that lead from one layer to another inside it."""
        return tuple(self._names[end[: depth + 1]] for depth in range(len(start), len(end)))

    def _way_to_weight(self, path: Path, key: str) -> Path:
        tensor = self._weights[key]
        inside = (home for home in self._homes[tensor] if home[:-1][: len(path)] == path)
        home = next(inside, None) or self._hold((*path, key.rpartition(".")[2]), tensor)
        return (*self._way(path, home[:-1]), home[-1])

    def _program(
        self, path: Path, depth: int, places: range, ends: tuple[list[Key], list[Key]] | None = None
    ) -> tuple[_Program, list[Key], list[Key]]:
        """The steps at `places` as one call of the layer at `path`; and its inputs and outputs."""
        lines: list[tuple[Any, Sequence[Key], Sequence[Key]]] = []
        for scopes, group in groupby(places, lambda place: self._scopes[place][depth : depth + 1]):
            run = list(group)
            if not scopes:
                steps = (self._steps[place] for place in run)
                lines += [(step.function, step.inputs, [step.output]) for step in steps]
                continue
            inner = (*path, *scopes[0].name.split("."))
            program, inputs, outputs = self._program(inner, depth + 1, range(run[0], run[-1] + 1))
            if self._is_default:
                self._layers[inner]._programs += (program,)
            lines.append((_Call(self._way(path, inner), program), inputs, outputs))

        read = {key: place for place, (_, inputs, _) in enumerate(lines) for key in inputs}
        made = {key: place for place, (_, _, outputs) in enumerate(lines) for key in outputs}
        inputs, outputs = ends or (
            [key for key in read if key not in made and key not in self._weights],
            [key for key in made if self._last_read.get(key, -1) >= places.stop],
        )
        program = _Program(self._layers[path])
        program.inputs, program.outputs = self._numbered(inputs), self._numbered(outputs)
        for key in (*read, *outputs):
            if isinstance(key, str) and key in self._weights:
                program.weights[self._numbered([key])[0]] = self._way_to_weight(path, key)
        program.sizes = [
            (place, axis, str(size))
            for place, key in enumerate(inputs)
            for axis, size in enumerate(self._shapes.get(key, ()))
            if isinstance(size, Symbol) and str(size).isidentifier()
        ]
        program.lines = [(f, self._numbered(a), self._numbered(b), []) for f, a, b in lines]
        kept = set(outputs)
        for key, place in (made | read).items():
            if key not in kept:
                program.lines[place][3].extend(self._numbered([key]))
        return program, inputs, outputs

    def _numbered(self, keys: Sequence[Key]) -> list[int]:
        return [self._numbers.setdefault(key, len(self._numbers)) for key in keys]


def _outermost_first(scope: Scope | None) -> tuple[Scope, ...]:
    scopes = []
    while scope is not None:
        scopes.append(scope)
        scope = scope.parent
    return tuple(scopes[::-1][:_DEEPEST])


def _attach(layer: Module, name: str, member: Module | Tensor) -> str:
    """Set an attribute, under another name if a method or a sibling has this one."""
    free, count = name, 0
    while not free or hasattr(layer, free) or free.startswith("__"):
        free = f"{name.lstrip('_')}_{(count := count + 1)}"
    setattr(layer, free, member)
    return free
