"""What one run needs, and checking what it is fed. Nothing is computed here."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from nbtensor.arrays.creation import asarray
from nbtensor.core.modes import Switch
from nbtensor.core.tensor import Tensor, symbol
from nbtensor.graph.devices import Array, move, using
from nbtensor.graph.errors import DTypeError, GraphError, ShapeError
from nbtensor.graph.membership import label
from nbtensor.graph.node import Node
from nbtensor.graph.sizes import Shape, Symbol, evaluate
from nbtensor.graph.subgraph import Subgraph, symbols_needed
from nbtensor.graph.walk import ancestry, interpret
from nbtensor.ops.sources import assign, group
from nbtensor.static.contents import Contents, sentence


class RunPlan:
    """The part of a graph that some fetches need, given that some nodes are fed.

    Args:
        contents: The graph.
        fetches: The nodes that are asked for.
        fed: The nodes whose values are given. What lies behind them is not needed.
        aliases: Variables that are read as another, older node: their initialiser.
    """

    def __init__(
        self,
        contents: Contents,
        fetches: Sequence[Node],
        fed: Collection[Node],
        aliases: Mapping[Node, Node] | None = None,
    ) -> None:
        self._aliases = aliases or {}
        given = set(fed)
        self.nodes = ancestry([*fetches, *self._aliases.values()], lambda node: node not in given)
        self.fed = [node for node in self.nodes if node in given]
        own = [node for node in self.nodes if node not in given]
        if missing := [node for node in own if node in contents.placeholders]:
            raise _unfed(missing, fetches, given)
        self.reads = [n for n in own if n in contents.variables]
        self.results = [node for node in dict.fromkeys(fetches) if node.op is not group]
        updates = [node for node in own if node.op is assign]
        self.writes = _last_updates(contents, updates)
        overtaken = {u.inputs[0] for u in updates if self.writes[u.inputs[0]] is not u}
        self._moved_twice = {v for v in overtaken if contents.variables[v].role == "buffer"}
        # Nothing reads these, but a control dependency asks that they run, and they may fail.
        read = {source for node in own for source in node.inputs}.union(self.results)
        self.checks = [n for n in own if n not in read and n.inputs and n.op is not assign]
        self.checks = [node for node in self.checks if not node.parts]
        self.symbols = symbols_needed(self.nodes)

    def graph(self, sizes: Mapping[str, int]) -> Subgraph:
        """The run as data flow alone, for these sizes of the free axes.

        Its inputs are `fed` and then `reads`, its outputs `results` and then `checks`, and its
        updates those of `writes`.
        """
        inputs = [*self.fed, *self.reads]
        new = {node: node for node in inputs if node not in self._aliases}
        origins: dict[Node, Node] = {}
        # A layer that runs twice moves its buffers on twice. These are the nodes once more, but
        # reading what its earlier calls wrote; only its updates use them.
        moved: dict[Node, Node] = {}

        def rewired(node: Node, inputs: list[Node]) -> Node:
            copy = node if tuple(inputs) == node.inputs else node.with_inputs(inputs)
            origins[copy] = node
            return copy

        def resolved(node: Node, inputs: list[Node]) -> Node:
            if node in self._aliases:
                return new[self._aliases[node]]
            if node.op is assign:
                variable, value = node.inputs
                if variable not in self._moved_twice:
                    return new[value]
                moved[variable] = moved.get(value, new[value])
                return moved[variable]
            if moved and any(x in moved for x in node.inputs):
                moved[node] = rewired(node, [moved.get(x, new[x]) for x in node.inputs])
            return rewired(node, inputs)

        interpret(self.nodes, resolved, new)
        outputs = [new[node] for node in (*self.results, *self.checks)]
        updates = {variable: new[update] for variable, update in self.writes.items()}
        return Subgraph(inputs, outputs, updates, origins).bind(sizes)


def _last_updates(contents: Contents, updates: list[Node]) -> dict[Node, Node]:
    """For each variable, the update that counts."""
    last: dict[Node, Node] = {}
    for update in updates:
        variable = update.inputs[0]
        earlier = last.get(variable)
        by_layers = contents.variables[variable].role in ("buffer", "draws")
        if earlier is not None and not by_layers and _loses(update, earlier):
            raise GraphError(
                f"This run updates {label(variable)} twice, in {label(earlier)} and in "
                f"{label(update)}, and one would be lost: both see its value from before the run. "
                "Run them one after the other, or compute the second from the result of the first, "
                "as in graph.assign(w, first + 1)."
            )
        last[variable] = update
    return last


def _loses(later: Node, earlier: Node) -> bool:
    """Whether `later` neither builds on `earlier` nor is plainly meant to overwrite it."""
    variable, value = later.inputs
    read, waiting = {value}, [value]
    for node in waiting:
        if node is earlier:
            return False
        waiting += [source for source in dict.fromkeys(node.inputs) if source not in read]
        read.update(node.inputs)
    return variable in read or earlier not in ancestry([later], lambda n: n.number > earlier.number)


def _unfed(missing: list[Node], fetches: Sequence[Node], fed: set[Node]) -> GraphError:
    needy = next(f for f in fetches if missing[0] in ancestry([f], lambda node: node not in fed))
    listed = " and ".join(f"{label(node)} of shape {node.shape}" for node in missing)
    who = "This run" if needy in missing else sentence(label(needy))
    who = who if len(missing) == 1 or len(fetches) == 1 else "This run"
    example = ", ".join(f"{node.attrs.get('name')!r}: ..." for node in missing)
    return GraphError(f"{who} needs a value for {listed}. Pass feed={{{example}}}.")


def as_feed(node: Node, value: Any) -> Array:
    """`value` as an array of the node's dtype, on its device. No whole number may change."""
    if isinstance(value, Tensor) and value._data is None:
        raise GraphError(
            f"{sentence(label(node))} was fed a symbolic tensor. Feed values, made outside "
            "`with graph:`."
        )
    try:
        with Switch(trace=None, recording=False):
            # Python's floats must not be rounded to float32 on their way to another dtype.
            plain = isinstance(value, float | complex | list | tuple)
            exact = plain and node.dtype.kind in "fc"
            array: Array = asarray(value, node.dtype if exact else None)._data
            if plain and not exact and array.dtype.kind == "f":
                array = asarray(value, np.float64)._data
    except (ValueError, TypeError) as error:
        kind = ShapeError if isinstance(error, ShapeError) else DTypeError
        raise kind(f"{sentence(label(node))} cannot be fed {value!r:.60}. {error}") from None
    array = move(array, node.device)
    if array.dtype == node.dtype:
        return array
    if array.dtype.kind == "c" and node.dtype.kind != "c":
        raise DTypeError(f"{sentence(label(node))} is {node.dtype}, but was fed {array.dtype}.")
    with using(node.device), np.errstate(all="ignore"):
        converted = array.astype(node.dtype)
        if node.dtype.kind in "biu" and not bool((converted == array).all()):
            raise DTypeError(
                f"{sentence(label(node))} is {node.dtype}, which cannot hold the {array.dtype} "
                "values that it was fed. Round them first, or give it another dtype."
            )
    return converted


def free_sizes(
    contents: Contents, plan: RunPlan, fed: Sequence[Node], shapes: Sequence[Shape]
) -> dict[str, int]:
    """The size of each free axis. A feed that the run does not need may differ from the others."""
    sizes: dict[str, int] = {}
    setters: dict[str, Node] = {}
    needed = set(plan.fed)
    pairs = sorted(zip(fed, shapes, strict=True), key=lambda pair: pair[0] not in needed)
    for node, shape in pairs:
        fits = len(shape) == node.ndim and all(
            isinstance(want, Symbol) or want == size
            for want, size in zip(node.shape, shape, strict=True)
        )
        if not fits:
            raise _wrong_shape(node, shape, _advice(node.shape, shape))
        for want, size in zip(node.shape, shape, strict=True):
            if isinstance(want, Symbol) and want == symbol(name := repr(want)):
                first = setters.setdefault(name, node)
                if sizes.setdefault(name, size) != size and node in needed:
                    raise _wrong_shape(
                        node,
                        shape,
                        f"{name} is {sizes[name]} in {label(first)}. If they may differ, name "
                        "the axes apart, as in graph.placeholder('x', ('rows', 3)).",
                    )
    for name in sorted(plan.symbols - sizes.keys()):
        owners = [label(n) for n in contents.placeholders if symbol(name) in n.shape]
        user = next(n for n in plan.nodes if name in symbols_needed([n]))
        raise GraphError(
            f"{sentence(label(user))} needs the size of the free axis {name!r}. Feed "
            f"{' or '.join(owners) or 'a placeholder that has it'}."
        )
    for node, shape in pairs:
        if node in needed and (wanted := evaluate(node.shape, sizes)) != shape:
            raise _wrong_shape(node, shape, f"With the other feeds, it must be {wanted}.")
    return sizes


def _wrong_shape(node: Node, shape: Shape, advice: str) -> ShapeError:
    return ShapeError(
        f"{sentence(label(node))} has shape {node.shape}, but was fed shape {shape}. {advice}"
    )


def _advice(wanted: Shape, given: Shape) -> str:
    if wanted[1:] == given and isinstance(wanted[0], Symbol):
        return "For one sample, feed x[None]."
    if len(wanted) == len(given) + 1 and wanted[-1] == 1:
        return "For a column, feed x[..., None]."
    return "Reshape the feed, or leave that axis free with None."
