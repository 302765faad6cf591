"""All that a view knows about a graph. It is read once, and does not change afterwards."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from nbtensor.core.backward import is_end
from nbtensor.debug.find_nan import Fault, first_fault
from nbtensor.debug.history import History, quietly
from nbtensor.display.explorer.hierarchy import Hierarchy
from nbtensor.display.explorer.items import COPY_BYTES, Item, Items, Name
from nbtensor.display.explorer.replay import Replay
from nbtensor.graph.devices import Array
from nbtensor.graph.node import TINY, Node
from nbtensor.graph.scopes import Scope
from nbtensor.graph.walk import uncollected

MODEL_PARAMETERS = 100_000
MODEL_LAYERS = 12


@dataclass(frozen=True)
class GraphSnapshot:
    hierarchy: Hierarchy
    leaves: list[Item]
    operations: list[Item]
    roots: list[Item]  # gradients are those of the first
    shows_gradients: bool  # False before backward(): they are known, but wait to be stepped to
    ran_backward: bool
    has_values: bool  # a graph that was only defined has none, and so has freed none
    fault: Fault | None
    culprit: Item | None  # where the fault, or the error, is
    error: str
    unused: tuple[str, ...]  # parameters that the gradient does not reach
    models: dict[Scope, str]  # the variables that hold the outermost modules
    nbytes: int
    defined: str = ""  # "graph" for the whole of a static graph, and "part" for a part of one
    replay: Replay | None = None  # computes again what was too large to copy
    is_model: bool = False  # it is first shown layer by layer

    @property
    def root(self) -> Item:
        return self.roots[0]

    @cached_property
    def has_freed(self) -> bool:
        """Whether any value or gradient is missing that record(keep=True) would have kept."""
        return self.has_values and any(
            item.size > TINY and (item.value is None or (item.flows and item.gradient is None))
            for item in self.operations
        )

    @cached_property
    def has_changed(self) -> bool:
        """Whether any parameter's value or gradient is no longer to be had."""
        return self.has_values and any(
            leaf.is_weight
            and (leaf.value is None or (self.ran_backward and leaf.flows and not leaf.gradient))
            for leaf in self.leaves
        )

    @cached_property
    def all_zero(self) -> list[str]:
        """The parameters whose gradient is zero throughout."""
        if self.root.size > 1 and not self.ran_backward:
            return []  # the sum of a softmax, say, is constant, and that is no fault of the model
        return [
            leaf.name.text
            for leaf in self.leaves
            if leaf.name and leaf.name.is_parameter and leaf.gradient and leaf.gradient.norm == 0
        ]


@uncollected()
def read_graph(
    roots: Sequence[Node],
    held: Mapping[Node, Array],
    name_of: Callable[[Node], Name | None],
    *,
    models: Sequence[Sequence[str]] = (),
    loops: bool = True,
    with_gradients: bool = False,
    error: str = "",
    defined: str = "",
    as_model: bool = False,
) -> GraphSnapshot:
    """Read all that `roots` were computed from. Nodes need have no values.

    Args:
        roots: The nodes of the results.
        held: Values that tensors still hold, whether or not the graph does.
        name_of: What the user calls a node, if anything.
        models: For each model in sight, the names of its parameters. If one of them is in the
            graph, all ought to get a gradient.
        loops: Roll loops up.
        with_gradients: Show the gradients even if `backward()` has not run.
        error: What was raised, if the first root stands for a call that failed.
        defined: "graph" if these are all the ends of a static graph, and "part" if some.
        as_model: Show it layer by layer, however small it is.
    """
    with quietly():
        history = History(roots, held)
        fault = None if defined else first_fault(history)
        lacking = not defined and _lacks_numbers(history)
        if (fault and not fault.certain) or lacking:
            history.recompute()
            fault = first_fault(history)
        is_model = not (defined or error or fault) and (as_model or _is_real_model(history.nodes))
        arrays = (*history.values.values(), *history.gradients.values())
        is_large = sum(getattr(x, "nbytes", 0) for x in arrays) > COPY_BYTES
        replay = Replay(history) if is_model or (is_large and not error) else None
        items = Items(history, name_of, replay)
    hierarchy = Hierarchy(items, loops=loops, static=bool(defined))
    culprit = None
    if fault:
        everything = sorted((*items.leaves, *items.operations), key=lambda item: item.number)
        culprit = next((item for item in everything if item.number >= fault.number), items.roots[0])
        fault = replace(fault, inputs=(None,) * len(fault.inputs))
    reached = {leaf.name.text for leaf in items.leaves if leaf.name and leaf.flows}
    present = {leaf.name.text for leaf in items.leaves if leaf.name}
    expected = {name: None for names in models if not present.isdisjoint(names) for name in names}
    return GraphSnapshot(
        hierarchy=hierarchy,
        leaves=items.leaves,
        operations=items.operations,
        roots=items.roots,
        shows_gradients=with_gradients or history.ran_backward,
        ran_backward=history.ran_backward,
        has_values=not defined
        and any(node in history.values for node in (*roots, *roots[0].inputs[: bool(error)])),
        fault=fault,
        culprit=items.roots[0] if error else culprit,
        error=error,
        unused=tuple(name for name in expected if name not in reached and history.root.tracked),
        models=_models(items.leaves),
        nbytes=items.budget.nbytes + 1000 * (len(items.leaves) + len(items.operations)),
        defined=defined,
        replay=replay,
        is_model=bool(is_model and replay and replay.has_values and items.operations),
    )


def _lacks_numbers(history: History) -> bool:
    return any(
        node not in history.values or (node in history.reached and node not in history.gradients)
        for node in history.nodes
        if not node.parts and (node.inputs or node.tracked)
    )


def _is_real_model(nodes: Sequence[Node]) -> bool:
    """Whether its layers say more than its operations: it is large, or deep and not an MLP."""
    scopes = {node.scope for node in nodes if node.scope and node.scope.kind}
    layers = len({scope.path for scope in scopes})
    weights = (node for node in nodes if layers and is_end(node) and node.attrs.get("owner"))
    if layers >= 3 and sum(math.prod(node.shape) for node in weights) >= MODEL_PARAMETERS:
        return True
    return layers >= MODEL_LAYERS and any(node.op.name in ("conv2d", "embedding") for node in nodes)


def _models(leaves: list[Item]) -> dict[Scope, str]:
    """A model's scope bears only its class, but `net.0.weight` gives away that it is `net`."""
    found = {}
    for leaf in leaves:
        if leaf.name and leaf.name.is_parameter:
            variable, _, path = leaf.name.text.rpartition(".")[0].partition(".")
            for reader, _ in leaf.readers:
                modules, scope = [], reader.scope
                while scope is not None:
                    modules += [scope] if scope.kind else []
                    scope = scope.parent
                inner = ".".join(module.name for module in reversed(modules[:-1]))
                if modules and variable and path == inner:
                    found[modules[-1]] = variable
    return found
