"""Runs a traced graph one node at a time, to compare tracing with eager code."""

import numpy as np

from nbtensor.capture.tracing import Trace
from nbtensor.core.base import seen_now
from nbtensor.core.modes import Switch
from nbtensor.graph.walk import ancestry


def run_nodes(roots, feed):
    values = dict(feed)
    for node in ancestry(roots):
        if node not in values:
            result = node.op.compute(np, *(values[n] for n in node.inputs), **node.attrs)
            values[node] = result if node.parts else np.asarray(result)
            assert node.parts or (result.shape, result.dtype) == (node.shape, node.dtype), node
    return [values[root] for root in roots]


def run_traced(function):
    """Trace `function`, which returns a list of tensors, and compute them as arrays."""
    trace = Trace()
    with Switch(trace=trace):
        roots = [seen_now(y)._node() for y in function()]
    return run_nodes(roots, {node: cell.buffer for node, cell in trace.captured.items()})
