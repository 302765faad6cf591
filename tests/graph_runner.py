"""Runs a traced graph one node at a time, to compare tracing with eager code."""

from nbtensor.capture.tracing import Trace
from nbtensor.core.base import traced_or_self
from nbtensor.core.modes import Switch
from nbtensor.graph.subgraph import Subgraph, compute


def compute_checked(node, inputs):
    """`compute`, held to the shape and the dtype that the op's rule promised."""
    result = compute(node, inputs)
    assert node.parts or (result.shape, result.dtype) == (node.shape, node.dtype), node
    return result


def run_nodes(roots, feed):
    return Subgraph(feed, roots).evaluate(list(feed.values()), compute_checked)


def run_traced(function):
    """Trace `function`, which returns a list of tensors, and compute them as arrays."""
    trace = Trace()
    with Switch(trace=trace):
        roots = [traced_or_self(y)._node() for y in function()]
    return run_nodes(roots, {node: cell.buffer for node, cell in trace.captured.items()})
