"""Telling attention that is written by hand: softmax(queries @ keys) @ values."""

from collections.abc import Collection, Iterator

from nbtensor.graph.devices import Array, copied
from nbtensor.graph.node import Node
from nbtensor.graph.op import OUT, Kind

# Between the softmax and the product, the first input of these is still the weights.
_PASSING = frozenset({"astype", "broadcast_to", "copy", "dropout", "reshape", "transpose"})
_MASKING = frozenset({"masked", "masked_fill", "multiply", "where"})
_PRODUCTS = frozenset({"matmul", "einsum", "baddbmm"})  # PyTorch has the last two as single calls
_MOST_STEPS = 12  # on either side of the softmax


def handwritten(
    nodes: list[Node], known: Collection[Node], weights: Collection[Node | None]
) -> Iterator[tuple[Node, Node, Array]]:
    """Each attention among `nodes`: the product that mixes its values, its softmax, its weights.

    Args:
        nodes: A recorded graph that no backward pass has freed.
        known: Attention weights that are not to be found again.
        weights: The model's parameters. A softmax of `x @ weight` is a classifier or a gate.
    """
    seen = set(known)
    for product in nodes:
        for operand in product.inputs if product.op.name in _PRODUCTS else ():
            found = _softmax_behind(operand, seen, _MOST_STEPS)
            if found is None:
                continue
            softmax, holder = found
            kept = holder.saved[OUT].array if holder.saved and OUT in holder.saved else holder.value
            if kept is not None and _compares(holder.inputs[0], weights):
                seen.add(softmax)
                is_scaled = holder is softmax
                yield (
                    product,
                    softmax,
                    copied(kept) if is_scaled else kept / kept.sum(-1)[..., None],
                )


def _softmax_behind(node: Node, seen: set[Node], steps: int) -> tuple[Node, Node] | None:
    """A softmax along the last axis, and the node that saves its values: itself, or its `exp`."""
    name, last = node.op.name, node.ndim - 1
    if node in seen or not steps:
        return None
    if name == "softmax":
        return (node, node) if node.attrs["axis"] in (-1, last) else None
    if name == "divide" and node.inputs[0].op.name == "exp":
        powers, total = node.inputs
        if total.shape != (*powers.shape[:-1], 1):
            return None
        total = _behind_views(total)
        is_sum = total.op.name == "sum" and total.inputs[0] is powers
        return (node, powers) if is_sum and tuple(total.attrs.get("axes", ())) == (last,) else None
    sources = node.inputs[:1] if name in _PASSING else node.inputs if name in _MASKING else ()
    found = (_softmax_behind(source, seen, steps - 1) for source in sources)
    return next(filter(None, found), None)


def _compares(scores: Node, weights: Collection[Node | None]) -> bool:
    """Whether the scores are a product of two activations, scaled, masked or shifted."""
    level = {scores}
    for _ in range(_MOST_STEPS):
        for node in level:
            if node.op.name in _PRODUCTS and not any(
                _behind_views(x) in weights for x in node.inputs
            ):
                return True
        passed = (node for node in level if node.op.kind in (Kind.ELEMENTWISE, Kind.MOVEMENT))
        level = {source for node in passed for source in node.inputs}
    return False


def _behind_views(node: Node) -> Node:
    while node.op.is_view:
        node = node.inputs[0]
    return node
