"""What stands between a module and its caller while `Mode.probe` is set.

Unlike a hook, it leaves the model untouched, and other threads that use the model do not meet it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nbtensor.arrays.creation import tensor
from nbtensor.core.modes import MODE, Switch
from nbtensor.core.nests import unwrapped
from nbtensor.core.tensor import Tensor, view, wrap
from nbtensor.debug.probe.structures import map_tensors, tensors_in
from nbtensor.graph.devices import copied
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.node import Node, make_node
from nbtensor.graph.scopes import SCOPE, Scope
from nbtensor.nn.module import Module
from nbtensor.ops.movement import reshape
from nbtensor.ops.sources import variable

Replacements = Mapping[str, Callable[[Any], Any]]


class Replacer:
    """Passes the results of some of a model's layers through the user's functions."""

    def __init__(self, model: Module, replace: Replacements) -> None:
        self._model, self._replace = model, replace
        self._paths = {id(module): path for path, module in model.named_modules()}

    def call(self, scope: Scope, args: Any, kwargs: Any) -> Any:
        """The result of the module that has opened `scope`."""
        out = scope.module._forward_with_hooks(args, kwargs)
        path = self.path_of(scope)
        return self._replaced(path, out) if path is not None and path in self._replace else out

    def attended(self, weights: Tensor) -> None:
        """The running layer has computed these attention weights."""

    def path_of(self, scope: Scope) -> str | None:
        """None for a module that is no part of the model."""
        outermost = scope
        while outermost.holder is not None:
            outermost = outermost.holder
        # A module that the model holds twice has two paths, and only its scope tells which this is.
        if outermost.module is self._model and (path := scope.layer_path) is not None:
            return path
        return self._paths.get(id(scope.module))

    def _replaced(self, path: str, old: Any) -> Any:
        # Copies both ways: a residual branch may share `old`, and the model may write to `new`.
        with Switch(probe=None):  # the layers that the function calls are not the model's calls
            new = self._replace[path](map_tensors(Tensor.copy, old))
        if not (like := tensors_in(old)):
            return new

        def own(x: Any) -> Any:
            if isinstance(x, Tensor):
                return x.copy()
            return tensor(x, like[0].dtype if x.dtype.kind == "f" else None, device=like[0].device)

        new = map_tensors(own, new, arrays=True)
        check_replacement(path, old, new, Tensor)
        return new


def check_replacement(path: str, old: Any, new: Any, kind: type) -> None:
    """Raise unless `new` has tensors of the class `kind` where `old` has, of the same shapes."""
    shapes, wanted = ([tuple(x.shape) for x in tensors_in(each, kind)] for each in (new, old))
    is_single = isinstance(unwrapped(old), kind)
    is_alike = len(shapes) == len(wanted) and is_single == isinstance(unwrapped(new), kind)
    if is_alike and shapes == wanted:
        return
    fault = (
        f"probe: the function that replaces {path!r} returned {_described(new, kind)}, but the "
        f"layer returns {_described(old, kind)}."
    )
    if is_alike:
        library = "nbt" if kind is Tensor else "torch"
        raise ShapeError(f"{fault} {library}.broadcast_to(value, h.shape) repeats a value.")
    example = ", as in lambda out: (out[0] * 0, *out[1:])" if isinstance(old, tuple) else ""
    raise TypeError(f"{fault} Return the same{example}.")


def _described(value: Any, kind: type) -> str:
    shapes = " and ".join(str(tuple(x.shape)) for x in tensors_in(value, kind))
    if isinstance(unwrapped(value), kind):
        return f"shape {shapes}"
    return f"a {type(value).__name__} with " + (f"shape {shapes}" if shapes else "no tensor")


@dataclass(eq=False)
class Visit:
    """One call of a layer."""

    path: str
    kind: str
    value: Any = None  # a copy of its result
    has_returned: bool = False
    attentions: list[tuple[Node, Tensor]] = field(default_factory=list)


def visit_at(visits: Mapping[Scope, Visit], scope: Scope | None) -> Visit | None:
    """The innermost call of one of the model's layers."""
    while scope is not None and scope not in visits:
        scope = scope.parent
    return None if scope is None else visits[scope]


class Listener(Replacer):
    """Also keeps a copy of each result, and sees that a gradient can be taken at it."""

    def __init__(self, model: Module, replace: Replacements) -> None:
        super().__init__(model, replace)
        self.visits: dict[Scope, Visit] = {}
        self.nodes: dict[int, Node] = {}  # by the id of a copy, its original's place in the graph
        self._copies: dict[Node, Tensor] = {}

    def call(self, scope: Scope, args: Any, kwargs: Any) -> Any:
        if (path := self.path_of(scope)) is None:
            return super().call(scope, args, kwargs)
        visit = self.visits[scope] = Visit(path, scope.kind)
        out = super().call(scope, args, kwargs)
        if MODE.get().recording:
            given = set(map(id, tensors_in((args, kwargs))))
            out = map_tensors(lambda x: _with_own_node(x, id(x) in given), out)
        visit.value, visit.has_returned = map_tensors(self.copy_of, out), True
        return out

    def attended(self, weights: Tensor) -> None:
        if (visit := visit_at(self.visits, SCOPE.get())) is not None and weights._data is not None:
            visit.attentions.append((weights._node(), wrap(copied(weights._data))))

    def copy_of(self, x: Tensor) -> Tensor:
        """Its present values. A block and its last layer share one copy."""
        if not x._storage.tracked:
            return wrap(copied(x._data))
        if (node := x._node()) not in self._copies:
            self._copies[node] = wrap(copied(x._data))
            self.nodes[id(self._copies[node])] = node
        return self._copies[node]


def _with_own_node(x: Tensor, was_given: bool) -> Tensor:
    """`x`, such that the gradient at its node is that of the layer's result and nothing else."""
    if x.dtype.kind != "f":
        return x
    if x._storage.tracked:
        is_shared = was_given or x._storage.attached
        return view(x, reshape, {"shape": x.shape}) if is_shared else x
    # It comes from frozen layers, or from none with weights.
    own = wrap(copied(x._data))
    attrs = {"shape": x.shape, "dtype": x.dtype, "name": None, "owner": None}
    node = make_node(variable, (), attrs, device=x.device)
    node.tracked = True
    own._storage.become(node)
    return own
