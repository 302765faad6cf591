"""The nodes of one graph, with their names and the workers that they are placed on."""

import difflib
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import EllipsisType
from typing import Any

from nbtensor.graph.definition import Definition, Variable, WorkerId
from nbtensor.graph.errors import GraphError
from nbtensor.graph.membership import MEMBERS, Membership, label
from nbtensor.graph.node import Node
from nbtensor.graph.scopes import Scope
from nbtensor.graph.walk import ancestry
from nbtensor.ops.sources import assign, group, input_, pick

Choice = WorkerId | EllipsisType | None  # None is the client, and ... is wherever the operands are


class Contents:
    """It only grows, so what was worked out about some of its nodes stays true."""

    def __init__(self, graph: Callable[[], Any]) -> None:
        self._graph = graph
        self.names: dict[Node, str] = {}
        self.by_name: dict[str, Node] = {}
        self.placeholders: dict[Node, None] = {}  # an ordered set
        self.variables: dict[Node, Variable] = {}
        self.outputs: dict[str, Node] = {}
        self.paused: set[Node] = set()
        self.drawn_in_training: set[Node] = set()
        self.settings: dict[Node, Callable[[], float]] = {}  # variables that follow an optimiser
        self.constants: list[Node] = []  # those that were given names
        self.folded: list[Node] = []  # expressions that named constants were computed from
        self.placement = Placement()
        self._repeats: Counter[str] = Counter()

    def add(self, node: Node, name: str | None = None, kind: str | None = None) -> None:
        """Enter `node`, and all behind it that is not here yet. A taken name is numbered."""
        if node in self.names:
            return
        new = self.missing_nodes([*node.inputs, *node.after])
        for each in new:
            self._enter(each, scoped(each.scope, each.op.name))
        self._enter(node, name or scoped(node.scope, node.op.name), kind)

    def adopt(self, node: Node) -> None:
        """Enter a node that the user hands over, which may be from anywhere."""
        if self.missing_nodes([node]):
            self.add(node)

    def missing_nodes(self, roots: Iterable[Node]) -> list[Node]:
        """The nodes behind `roots` that are not here yet. All must be free to join."""
        found = [n for n in ancestry(roots, lambda n: n not in self.names) if n not in self.names]
        for node in reversed(found):
            if node in MEMBERS:
                raise GraphError(
                    f"{sentence(label(node))} belongs to another graph. Use it with that graph, or "
                    "define it again in this one. Running `g = nbt.Graph()` again makes a new one."
                )
        if any(node.op is input_ for node in found):
            raise GraphError(
                "This tensor is left over from tracing a function, and belongs to no graph. "
                "Compute it again inside `with graph:`."
            )
        return found

    def _enter(self, node: Node, wanted: str, kind: str | None = None) -> None:
        name = self.unique(wanted)
        self.names[node], self.by_name[name] = name, node
        MEMBERS[node] = Membership(self._graph, name, kind or node.op.name)
        self.placement.place(node)

    def unique(self, wanted: str) -> str:
        name = wanted
        while name in self.by_name:
            self._repeats[wanted] += 1
            name = f"{wanted}_{self._repeats[wanted]}"
        return name

    def unused(self, scope: Scope | None, name: str) -> str:
        """The full form of a name that the user chose, who means that very name."""
        if not isinstance(name, str) or not name:
            raise TypeError(f"A node's name is a string, and comes first, but got {name!r:.60}.")
        if (taken := self.by_name.get(full := scoped(scope, name))) is not None:
            raise GraphError(
                f"The graph already has {label(taken)}. Choose another name or scope, use that one "
                f"as graph[{full!r}], or start again with a new nbt.Graph()."
            )
        return full

    def add_placeholder(self, node: Node, name: str) -> None:
        self.add(node, name, "placeholder")
        self.placeholders[node] = None
        self.placement.put(node, None)  # a feed goes from the client to each worker that reads it

    def add_variable(self, variable: Variable, name: str) -> None:
        self.add(variable.node, name, "variable")
        self.variables[variable.node] = variable
        if variable.role in ("setting", "seed", "draws"):  # all workers share these
            self.placement.put(variable.node, None)

    def add_output(self, node: Node, name: str) -> None:
        """The node goes by this name from now on, unless it has a name of the user's already."""
        if node.inputs and node not in self.outputs.values():
            self.names[node] = name
            MEMBERS[node] = MEMBERS[node]._replace(name=name)
        self.outputs[name] = self.by_name[name] = node

    def find(self, name: str) -> Node:
        if (node := self.by_name.get(name)) is None:
            near = [full for full in self.by_name if full.endswith(f"/{name}")][:3]
            near = near or difflib.get_close_matches(str(name), self.by_name, 3)
            hint = f"Did you mean {' or '.join(map(repr, near))}? " if near else ""
            raise NoSuchNode(f"The graph has no node {name!r}. {hint}graph.nodes lists them all.")
        return node

    def working_nodes(self) -> list[Node]:
        """The nodes, oldest first, but for those that only give others their first values."""
        setup = set(ancestry([*self._initialisers(), *self.folded]))
        setup -= {*self.variables, *self.outputs.values(), *self.constants}
        return ancestry(node for node in self.names if node not in setup)

    def _initialisers(self) -> list[Node]:
        return [v.initial for v in self.variables.values() if isinstance(v.initial, Node)]

    def definition(self) -> Definition:
        nodes = ancestry([*self.working_nodes(), *self._initialisers()])
        return Definition(
            nodes,
            {node: self.names[node] for node in nodes},
            list(self.placeholders),
            list(self.variables.values()),
            dict(self.outputs),
            self.paused.intersection(nodes),
            dict(self.placement.workers),
        )

    def fill(self, given: Definition) -> None:
        """Take on copies of a definition's nodes, as a node belongs to one graph only."""
        starts = [v.initial for v in given.variables if isinstance(v.initial, Node)]
        sources = [*given.placeholders, *(v.node for v in given.variables)]
        new: dict[Node, Node] = {}
        for old in ancestry([*given.nodes, *given.outputs.values(), *sources, *starts]):
            new[old] = old.with_inputs([new[n] for n in old.inputs])
            new[old].after = tuple(new[n] for n in old.after)
        kinds = dict.fromkeys(sources, "variable") | dict.fromkeys(
            given.placeholders, "placeholder"
        )
        names = {node: name for name, node in given.outputs.items()} | given.names
        for old in sorted(new, key=lambda old: old not in names):  # given names have first pick
            if old.op is input_ and old not in kinds:
                raise GraphError(f"The input {names.get(old, old)!r} is never given a value.")
            own = old.attrs.get("name") if old in kinds else None
            wanted = names.get(old) or own or scoped(old.scope, old.op.name)
            self._enter(new[old], wanted, kinds.get(old))
        self.placeholders = dict.fromkeys(new[old] for old in given.placeholders)
        for v in given.variables:
            initial = new[v.initial] if isinstance(v.initial, Node) else v.initial
            self.variables[new[v.node]] = Variable(new[v.node], initial, v.trainable, v.role)
        self.outputs = {name: new[old] for name, old in given.outputs.items()}
        self.by_name |= self.outputs
        self.paused = {new[old] for old in given.paused if old in new}
        self.placement.workers = {new[old]: w for old, w in given.workers.items() if old in new}


class NoSuchNode(GraphError, KeyError):
    """It is a `KeyError` for those who treat a graph as a dict, but reads as a sentence."""

    __str__ = Exception.__str__


def scoped(scope: Scope | None, name: str) -> str:
    return name if scope is None else "/".join((*scope.path, name))


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


class Placement:
    """Which worker each node is for. It is settled when the node is made."""

    def __init__(self) -> None:
        self.workers: dict[Node, WorkerId] = {}  # any other node is the client's
        self.choice: Choice = ...  # for the nodes that are made next
        self.undecided: set[Node] = set()  # a module's variables, until its call first uses them

    @contextmanager
    def on(self, choice: Choice) -> Iterator[None]:
        before, self.choice = self.choice, choice
        try:
            yield
        finally:
            self.choice = before

    def beside(self, node: Node) -> AbstractContextManager[None]:
        """A block in which new nodes go where `node` is."""
        return self.on(self.workers.get(node))

    def place(self, node: Node) -> None:
        if node.op is assign or node.op is pick:
            self._decide(node.inputs[:1], self.choice)
            self.put(node, self.workers.get(node.inputs[0]))
        elif node.op is not group:
            self.put(node, self._by_operands(node) if self.choice is ... else self.choice)
            self._decide(node.inputs, self.workers.get(node))

    def put(self, node: Node, choice: Choice) -> None:
        if choice is None or choice is ...:
            self.workers.pop(node, None)
        else:
            self.workers[node] = choice

    def _by_operands(self, node: Node) -> WorkerId | None:
        """With a variable if there is one, so that weights do not travel."""
        placed = [source for source in node.inputs if source in self.workers]
        return self.workers[min(placed, key=lambda x: x.op is not input_)] if placed else None

    def _decide(self, variables: tuple[Node, ...], choice: Choice) -> None:
        for variable in self.undecided.intersection(variables):
            self.undecided.remove(variable)
            if choice is not ...:
                self.put(variable, choice)


def checked_worker(worker: Any) -> WorkerId:
    if isinstance(worker, str) and worker:
        return str(worker)
    if hasattr(worker, "__index__") and not isinstance(worker, bool) and worker >= 0:
        return operator.index(worker)
    raise GraphError(
        f"A worker is known by a number from 0 or by its name in Dask, not by {worker!r:.60}. "
        "Write graph.worker(0) or graph.worker('name'), and graph.device for a device."
    )
