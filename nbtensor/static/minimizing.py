"""`Optimizer.minimize`: the optimiser's own rule, with its state in variables of the graph."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from operator import is_
from typing import TYPE_CHECKING, Any

from nbtensor.arrays.writing import fitted
from nbtensor.core.modes import pause
from nbtensor.core.tensor import Tensor, symbolic
from nbtensor.graph.devices import CPU
from nbtensor.graph.errors import GradientError, GraphError
from nbtensor.graph.membership import label
from nbtensor.graph.node import Node
from nbtensor.graph.scopes import SCOPE, scope
from nbtensor.optim import clipping
from nbtensor.optim.optimizer import Optimizer, fixed_settings
from nbtensor.optim.updates import upcast
from nbtensor.static.contents import scoped
from nbtensor.static.gradients import gradients_of

if TYPE_CHECKING:
    from nbtensor.static.graph import Graph


def minimize(graph: Graph, optimizer: Optimizer, loss: Tensor, name: str | None) -> Tensor:
    """A group of the updates that make one step."""
    kind = type(optimizer).__name__
    if name is not None:
        graph._contents.unused(SCOPE.get(), name)
    with graph._building(anywhere=True):
        root = graph._node(loss)
        nodes = _variables(graph, optimizer)
        with scope("gradients"):
            found = gradients_of(graph._contents, root, list(nodes.values()))
        grads = {param: found[node] for param, node in nodes.items() if node in found}
        if not grads:
            raise GradientError(
                f"{kind}.minimize: {label(root)} depends on none of its {len(optimizer.params)} "
                "parameters. Check that they are those of the model in use, and not all frozen."
            )
        with scope(kind), pause():
            updates = _step(graph, optimizer, nodes, grads)
        return graph._group(updates, name, "minimize")


def _variables(graph: Graph, optimizer: Optimizer) -> dict[Tensor, Node]:
    """The trainable variable behind each parameter that the graph has."""
    nodes: dict[Tensor, Node] = {}
    for param in optimizer.params:
        if param._data is None:
            node = graph._variable(param, f"{type(optimizer).__name__}.minimize")
            if graph._contents.variables[node].trainable and node not in nodes.values():
                nodes[param] = node
        elif param._storage.attached and param._storage in graph._builder.variable_of:
            nodes[param] = graph._builder.variable_of[param._storage]
    return nodes


def _step(
    graph: Graph, optimizer: Optimizer, nodes: dict[Tensor, Node], grads: dict[Tensor, Tensor]
) -> list[Node]:
    builder, updates = graph._builder, []
    steps = builder.capture(optimizer._steps._storage, scoped(SCOPE.get(), "steps"), "state")
    now = optimizer._with_symbolic_settings(builder, _settings_check(optimizer))
    grads = clipping.limited(grads, now.clip_value, now.clip_norm)
    for rule, params in now._rules(optimizer._factor()):
        for param in filter(grads.__contains__, params):
            node = nodes[param]
            name = graph._contents.names[node].replace("/", ".")
            with scope(name), graph._contents.placement.beside(node):
                olds = [node, *_state(graph, optimizer, rule, param, node)]
                value, *state = map(symbolic, olds)
                value, following = rule.update(upcast(value), upcast(grads[param]), tuple(state))
                for old, new in zip(olds, (value, *following), strict=True):
                    if (made := fitted(new, symbolic(old), old.shape)._node()) is not old:
                        updates.append(builder.update(old, made))
    return [*updates, builder.update(steps, (symbolic(steps) + 1)._node())]


def _settings_check(optimizer: Optimizer) -> Callable[[], None]:
    """The function that raises if a setting has changed in a way that the graph cannot follow."""
    groups, kind = list(optimizer.param_groups), type(optimizer).__name__
    takes_zero = optimizer._built_in  # another rule may have branched on a float
    holders = [vars(optimizer), *groups]

    def settings() -> list[dict[str, Any]]:
        return [optimizer._settings(), *(group.own for group in groups)]

    def follows(name: str, built_in: Any, now: Any) -> bool:
        if built_in is float:
            return isinstance(now, Real) and (bool(now) or takes_zero or name == "lr")
        if type(built_in) is tuple and isinstance(now, tuple | list) and len(now) == len(built_in):
            return all(follows(name, *pair) for pair in zip(built_in, now, strict=True))
        return now is built_in or (isinstance(now, Real | str) and now == built_in)

    first = settings()
    passed = [list(holder.values()) for holder in holders]

    def check() -> None:
        present = [list(holder.values()) for holder in holders]
        if all(map(_identical, present, passed)):
            return
        for then, now in zip(first, settings(), strict=True):
            fixed = fixed_settings(then)
            for name in sorted(then.keys() | (now.keys() & first[0].keys())):
                if name not in then or not follows(name, fixed[name], now.get(name)):
                    old = then.get(name, first[0].get(name))
                    raise GraphError(
                        f"{kind}: {name} was {old!r} when minimize() built the step, and the graph "
                        f"cannot follow its change to {now.get(name)!r}. Call minimize() again "
                        "and run the new step, which carries on with the same state."
                    )
        passed[:] = present

    return check


def _identical(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _state(
    graph: Graph, optimizer: Optimizer, rule: Optimizer, param: Tensor, node: Node
) -> list[Node]:
    """It carries on from where eager steps left it, and a second `minimize` shares it."""
    key = optimizer._steps._storage, node
    if key not in graph._optimizer_state:
        parts = optimizer._states.get(param) or rule.initial_state(upcast(symbolic(node)))
        graph._optimizer_state[key] = [
            graph._builder.variable(
                scoped(SCOPE.get(), f"state{place}"),
                part._node() if part._data is None else part._data,
                node.device if part.device is CPU else part.device,
                False,
                "state",
            )
            for place, part in enumerate(parts)
        ]
    return graph._optimizer_state[key]
