"""Tracing a built-in update rule once, and copying its nodes for the other parameters.

Otherwise the optimiser would be two thirds of the trace of a deep network, half of that being the
same arithmetic on its settings, again and again.
"""

from collections.abc import Hashable, Sequence

from nbtensor.capture.tracing import Trace
from nbtensor.core.tensor import Tensor, symbolic
from nbtensor.graph.node import Node, make_node
from nbtensor.graph.subgraph import depending_on
from nbtensor.graph.walk import ancestry
from nbtensor.optim.updates import UpdateRule


def traced_once(rule: UpdateRule, trace: Trace) -> UpdateRule:
    """`rule`, which must treat all elements alike and never look at a shape."""
    # By the kind of operands: the first such, the nodes that the rule made of them, its results.
    known: dict[Hashable, tuple[list[Node], list[Node], list[Node]]] = {}

    def update(param: Tensor, grad: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        operands = [param, grad, *state]
        inputs = [trace.stand_in(x)._node() for x in operands]
        key = tuple((node.dtype, node.device, inputs.index(node)) for node in inputs)
        if key not in known:
            value, following = rule(param, grad, state)
            results = [trace.stand_in(x)._node() for x in (value, *following)]
            newest = max(node.number for node in inputs)
            made = [n for n in ancestry(results, lambda n: n.number > newest) if n.number > newest]
            varying = depending_on(inputs, made)
            known[key] = inputs, [node for node in made if node in varying], results
            return value, list(following)
        firsts, made, results = known[key]
        new = dict(zip(firsts, inputs, strict=True))
        for old in made:
            sources = tuple(new.get(source, source) for source in old.inputs)
            new[old] = node = make_node(old.op, sources, old.attrs, device=old.device)
            node.calls = old.calls
            trace.made(node)
        unchanged = dict(zip(firsts, operands, strict=True))
        value, *following = (
            unchanged[old] if old in unchanged else symbolic(new.get(old, old)) for old in results
        )
        return value, following

    return update
