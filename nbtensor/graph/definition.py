"""A static graph as plain data: what `Graph` hands to a file, and is built from again.

There are no ops of its own but `group`. A placeholder and a variable are `input` nodes, an update
is `assign(variable, value)`, and a control dependency is an entry in a node's `after`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from numpy.typing import NDArray

from nbtensor.graph.node import Node
from nbtensor.graph.walk import ancestry

# Where a variable comes from: `Graph.variable`, a module, an optimiser (its state, or a setting
# such as the rate), or the random generator, whose two variables each session sets afresh.
VariableRole: TypeAlias = Literal["own", "parameter", "buffer", "state", "setting", "seed", "draws"]
WorkerId: TypeAlias = int | str  # of a cluster: its number, or its name in Dask


@dataclass(frozen=True, eq=False)
class Variable:
    """A value that a session keeps from one run to the next."""

    node: Node  # an `input` node
    initial: NDArray[Any] | Node  # values on the host, or an older node that computes them
    trainable: bool = True
    role: VariableRole = "own"


@dataclass
class Definition:
    """All that there is to a static graph.

    `nodes` may leave out what its members depend on, and `names` may leave out any node: a `Graph`
    completes both. In a definition that comes from a `Graph`, both are complete.
    """

    nodes: list[Node] = field(default_factory=list)  # oldest first
    names: dict[Node, str] = field(default_factory=dict)  # unique, and with their scopes: "a/b/w"
    placeholders: list[Node] = field(default_factory=list)  # `input` nodes; free axes are symbols
    variables: list[Variable] = field(default_factory=list)
    outputs: dict[str, Node] = field(default_factory=dict)
    paused: set[Node] = field(default_factory=set)  # made under pause(): no gradient passes them
    workers: dict[Node, WorkerId] = field(default_factory=dict)  # of the nodes that are placed
    guesses: set[Node] = field(default_factory=set)  # imported variables: a weight, or a buffer?
    classes: tuple[int | str, ...] = ()  # those of an imported classifier, if its file lists them

    @property
    def updates(self) -> list[Node]:
        """The `assign` nodes."""
        return [node for node in self.nodes if node.op.built_in and node.op.name == "assign"]

    def with_values(self, values: Mapping[Node, NDArray[Any]]) -> Definition:
        """The same graph, in which these variables start from these values."""
        variables = [replace(v, initial=values.get(v.node, v.initial)) for v in self.variables]
        # What served only an initialiser that has been replaced goes with it.
        old = [v.initial for v in self.variables if isinstance(v.initial, Node)]
        new = [v.initial for v in variables if isinstance(v.initial, Node)]
        setup = set(ancestry(old)) - {v.node for v in variables}
        nodes = ancestry([*(n for n in self.nodes if n not in setup), *self.outputs.values(), *new])
        names = {node: self.names[node] for node in nodes if node in self.names}
        paused = self.paused.intersection(nodes)
        return replace(self, nodes=nodes, names=names, variables=variables, paused=paused)
