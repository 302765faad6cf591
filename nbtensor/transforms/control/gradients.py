"""The gradients of `scan` and `cond`. They are the same ops again, so they have gradients too.

The backward pass runs once over the body, on symbolic tensors. For a scan, one more forward scan
then collects the values that this pass reads, and a scan in the other direction runs it. The
compiler merges that forward scan with the first.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nbtensor.arrays.creation import zeros
from nbtensor.capture.tracing import Trace
from nbtensor.core.backward import backpropagate
from nbtensor.core.higher_order import OnTensors
from nbtensor.core.modes import MODE, Switch
from nbtensor.core.tensor import Tensor, symbolic
from nbtensor.graph.errors import refusal
from nbtensor.graph.node import Node
from nbtensor.graph.op import Value
from nbtensor.graph.sizes import Size
from nbtensor.graph.subgraph import Subgraph, cut_out, depending_on, input_like
from nbtensor.graph.walk import ancestry, upstream
from nbtensor.ops.arithmetic import add
from nbtensor.ops.control import apart, cond, scan, zeros_like
from nbtensor.ops.indexing import scatter_add
from nbtensor.ops.matmul import matmul
from nbtensor.ops.movement import reshape, transpose
from nbtensor.ops.slicing import index
from nbtensor.ops.sources import constant, input_, pick, variable
from nbtensor.transforms.grad import one_root


def _tracing() -> Switch:
    return Switch(trace=Trace(), recording=False, keep=False)


def _tracked_copy(body: Subgraph, wrts: Collection[int]) -> Subgraph:
    """The same body, in which the nodes that depend smoothly on the inputs `wrts` are tracked."""
    copies = {}
    for place, node in enumerate(body.inputs):
        copies[node] = Node(variable, (), {"owner": None}, node.shape, node.dtype, node.device)
        copies[node].tracked = place in wrts
    for node in body.nodes[len(body.inputs) :]:
        copy = copies[node] = node.with_inputs([copies[source] for source in node.inputs])
        passes = node.op.differentiable or node.op is pick
        smooth = bool(node.parts) or node.dtype.kind in "fc"
        copy.tracked = passes and smooth and any(source.tracked for source in copy.inputs)
    return Subgraph(map(copies.__getitem__, body.inputs), map(copies.__getitem__, body.outputs))


def _backward(body: Subgraph, heads: dict[int, Node]) -> dict[int, Node]:
    """From the gradients of some outputs of a tracked copy, those of the inputs that they reach."""
    if not heads:
        return {}
    root = one_root([body.outputs[place] for place in heads], list(map(symbolic, heads.values())))
    found = {x: g._node() for x, g, _ in backpropagate(root, symbolic(root), OnTensors())}
    if any(node.op is input_ for node in upstream(found.values(), {*heads.values()})):
        raise refusal(
            "a Function inside a loop or a branch uses a tensor in backward() that is not one of "
            "its arguments. Compute it there from g, out and the inputs"
        )
    return {place: found[x] for place, x in enumerate(body.inputs) if x in found}


def _is_zero(g: Value) -> bool:
    """Whether no gradient came for a result. Going on from it could meet 0 * inf, and give NaN."""
    if not isinstance(g, Tensor):
        return not g.any()
    if g._data is not None:  # a trace will be run on other values too
        return MODE.get().trace is None and not g.requires_grad and not g._data.any()
    node = g._node()
    return node.op is constant and not np.any(node.attrs["value"])


def _no_share(operand: Value) -> Value:
    """For an operand that no gradient reaches. As in eager code, its `.grad` is left alone."""
    return zeros_like(operand) if MODE.get().trace is None else None


def _or_zeros(share: Node | None, like: Node) -> Node:
    return share or zeros(like.shape, like.dtype, device=like.device)._node()


def cond_gradients(
    wrts: list[int], g: Sequence[Value], operands: Sequence[Value], bodies: tuple[Subgraph, ...]
) -> list[Value]:
    """The branch that was taken runs again, with its backward pass."""
    given, places = [i for i, part in enumerate(g) if not _is_zero(part)], [i - 1 for i in wrts]
    with _tracing():
        copies = [_tracked_copy(body, places) for body in bodies]
        heads = {i: input_like(bodies[0].outputs[i]) for i in given}
        sides = [(copy, _backward(copy, heads)) for copy in copies]
        reached = [i for i in places if any(i in shares for _, shares in sides)]
        backward = tuple(
            cut_out(
                [*copy.inputs, *heads.values()],
                [_or_zeros(shares.get(i), copy.inputs[i]) for i in reached],
            )
            for copy, shares in sides
        )
    results = cond(*operands, *(g[i] for i in given), bodies=backward) if reached else ()
    found = dict(zip(reached, results, strict=True))
    return [found[i] if i in found else _no_share(operands[i + 1]) for i in places]


def scan_gradients(
    wrts: list[int],
    g: Sequence[Value],
    operands: Sequence[Value],
    body: Subgraph,
    carries: int,
    scanned: int,
    length: Size,
    reverse: bool,
) -> list[Value]:
    """Backpropagation through the turns. A constant's gradient is the sum over all of them."""
    given = {place for place, part in enumerate(g) if not _is_zero(part)}
    with _tracing():
        copy, heads, shares = _one_turn_back(body, carries, set(wrts), given)
        carry, xs, constants = apart(copy.inputs, carries, scanned)
        first_constant = carries + scanned
        sums = {i: _Sum(shares[i]) for i in wrts if i >= first_constant and i in shares}
        totals = {i: input_like(shares[i]) for i, total in sums.items() if total.running}
        carried = [i for i in heads if i < carries]
        ends = [_or_zeros(shares.get(i), carry[i]) for i in carried]
        ends += [sum(sums[i].running, symbolic(total))._node() for i, total in totals.items()]
    rows = [shares[i] for i in wrts if carries <= i < first_constant and i in shares]
    rows += [node for total in sums.values() for term in total.deferred for node in term.rows]

    # The values that the backward turn reads, each with a row for every turn.
    read = _read_from_forward(copy, [*carry, *xs], [*ends, *rows], xs)
    stacks = dict(zip(xs, operands[carries:first_constant], strict=True))
    stacks |= {head: g[i] for i, head in heads.items() if i >= carries}
    if read:
        forward = cut_out(copy.inputs, [*copy.outputs[:carries], *read])
        settings = {"carries": carries, "scanned": scanned, "length": length, "reverse": reverse}
        stacks |= zip(read, scan(*operands, body=forward, **settings)[carries:], strict=True)

    rows = [node for node in dict.fromkeys(rows) if node not in stacks]
    inputs = [*(heads[i] for i in carried), *totals.values(), *stacks, *constants]
    results: Sequence[Value] = ()
    if ends or rows:
        results = scan(
            *(g[i] for i in carried),
            *(zeros_like(operands[i]) for i in totals),
            *stacks.values(),
            *operands[first_constant:],
            body=cut_out(inputs, [*ends, *rows]),
            carries=len(ends),
            scanned=len(stacks),
            length=length,
            reverse=not reverse,
        )
    stacks |= zip(rows, results[len(ends) :], strict=True)
    found = dict(zip([*carried, *totals], results, strict=False))
    found |= {i: stacks[shares[i]] for i in wrts if carries <= i < first_constant and i in shares}
    for i, total in sums.items():
        for term in total.deferred:
            share = term.total(*map(stacks.__getitem__, term.rows))
            found[i] = found[i] + share if i in found else share
    return [found[i] if i in found else _no_share(operands[i]) for i in wrts]


def _one_turn_back(
    body: Subgraph, carries: int, wrts: set[int], given: set[int]
) -> tuple[Subgraph, dict[int, Node], dict[int, Node]]:
    """A tracked copy of the body, a gradient for some outputs, and from those the inputs'.

    A part of the carry may come to depend on `wrts`, or to matter to the outputs `given`, only
    after some turns, so both sets grow until they stay the same.
    """
    while True:
        copy = _tracked_copy(body, wrts)
        if (more := {i for i in range(carries) if copy.outputs[i].tracked}) <= wrts:
            break
        wrts = wrts | more
    given = {i for i in given if (i in wrts if i < carries else copy.outputs[i].tracked)}
    while True:
        used = set(ancestry((copy.outputs[i] for i in given), lambda node: node.tracked))
        if (more := {i for i in wrts if i < carries and copy.inputs[i] in used}) <= given:
            break
        given = given | more
    heads = {i: input_like(copy.outputs[i]) for i in sorted(given)}
    return copy, heads, _backward(copy, heads)


def _read_from_forward(
    body: Subgraph, changing: list[Node], results: list[Node], xs: list[Node]
) -> list[Node]:
    """The values to keep from each turn. Views, and what never changes, are computed again."""
    varying = depending_on(changing, body.nodes)

    def is_kept(node: Node) -> bool:
        source = node.inputs[0] if node.op is pick else node  # a rule picks results for itself
        return source in varying and not node.op.is_view

    behind = ancestry(results, lambda node: not is_kept(node))
    return [node for node in behind if is_kept(node) and node not in xs]


class _Deferred(NamedTuple):
    """A term whose sum over the turns is `total` of the stacked `rows`."""

    rows: Sequence[Node]
    total: Callable[..., Value]


class _Sum:
    """One turn's share of a constant's gradient, as terms.

    Most are added to a `running` total. But a weight's gradient is a thin product that would cost
    a pass over all of that total in each turn, and so would the rows of a table. Those terms are
    `deferred`: the loop collects their operands, and one large op follows it.
    """

    def __init__(self, share: Node) -> None:
        self.running: list[Tensor] = []
        self.deferred: list[_Deferred] = []
        for node, flipped in _terms(share):
            if term := _as_product(node, flipped) or (not flipped and _as_scatter(node)):
                self.deferred.append(term)
            else:
                self.running.append(symbolic(node).T if flipped else symbolic(node))


def _terms(share: Node) -> Iterator[tuple[Node, bool]]:
    """The nodes that add up to `share`, and for each whether it is transposed first."""
    waiting, seen = [(share, False)], set()
    while waiting:
        node, flipped = waiting.pop()
        if node.op is add and node not in seen and all(x.shape == node.shape for x in node.inputs):
            seen.add(node)
            waiting += [(source, flipped) for source in node.inputs]
        elif _is_flip(node):
            waiting.append((node.inputs[0], not flipped))
        else:
            yield node, flipped


def _is_flip(node: Node) -> bool:
    return node.op is transpose and node.attrs["axes"] == (1, 0)


def _as_product(node: Node, flipped: bool) -> _Deferred | None:
    if node.op is not matmul or any(x.ndim != 2 for x in node.inputs):
        return None
    (left, right), (height, width) = node.inputs, node.shape
    depth = right.shape[0]
    is_fixed = all(isinstance(n, int) for n in (depth, height, width))
    if is_fixed and depth * (height + width) > height * width:  # the operands are the larger
        return None

    def total(a: Value, b: Value) -> Value:
        count = a.shape[0] * depth
        a, b = reshape(a, shape=(count, height)), reshape(b, shape=(count, width))
        return matmul(b.T, a) if flipped else matmul(a.T, b)

    upright = left.inputs[0] if _is_flip(left) else symbolic(left).T._node()
    return _Deferred([_unviewed(upright), _unviewed(right)], total)


def _unviewed(node: Node) -> Node:
    """The node behind any views that keep the elements in order. It may be stacked already."""
    while node.op is reshape or (
        (node.op is transpose and sum(size != 1 for size in node.shape) < 2)
        or (node.op is index and all(part in (None, slice(None)) for part in node.attrs["key"]))
    ):
        node = node.inputs[0]
    return node


def _as_scatter(node: Node) -> _Deferred | None:
    if node.op is not scatter_add:
        return None
    value, first, *others = node.inputs
    row = node.shape[1 + len(others) :]
    if any(x.shape != first.shape for x in others) or value.shape != (*first.shape, *row):
        return None
    return _Deferred(node.inputs, lambda *stacks: scatter_add(*stacks, **node.attrs))
